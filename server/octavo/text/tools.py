"""How models write tool calls, and grammars that make them write valid ones."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from octavo.protocol.constraints import JSON_LAYOUT
from octavo.protocol.messages import Constraint
from octavo.text.template import ChatTemplate, Message

Schema = dict[str, Any]


@dataclass(frozen=True)
class ToolFormat:
    opener: str  # announces a call
    closer: str = ""  # if empty, calls run to the end of the reply
    before: str = ""  # around the call's JSON object
    after: str = ""
    arguments_key: str = "arguments"
    inner_markers: tuple[str, ...] = ()
    bare: bool = False  # a reply that starts with a JSON object is a call too


HERMES = ToolFormat("<tool_call>", "</tool_call>", before="\n", after="\n")
LLAMA_3 = ToolFormat("<|python_tag|>", arguments_key="parameters", bare=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", before="[", after="]", inner_markers=("[ARGS]", "[CALL_ID]"))


def detect_format(template: ChatTemplate) -> ToolFormat | None:
    """`None` if the template asks the model for a format that is not known."""
    source = template.source
    if "tools" not in template.variables:
        return HERMES  # which `describe_tools` teaches
    if HERMES.opener in source and "<function=" not in source and "<arg_key>" not in source:
        return HERMES
    if MISTRAL.opener in source:
        return MISTRAL
    return LLAMA_3 if "ipython" in source else None


def describe_tools(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For templates that know nothing of tools: tools, calls and results as plain messages."""
    plain: list[Message] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        for call in message.get("tool_calls", ()):
            body = json.dumps(call["function"], ensure_ascii=False)
            parts.append(f"{HERMES.opener}\n{body}\n{HERMES.closer}")
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        if plain and plain[-1]["role"] == role:  # some templates insist that roles alternate
            parts.insert(0, plain.pop()["content"])
        plain.append({"role": role, "content": "\n".join(filter(None, parts))})
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        instructions = (
            f"You can use these tools:\n{listing}\n\nTo use one, write a JSON object of its "
            f'"name" and "arguments" between {HERMES.opener} and {HERMES.closer}.'
        )
        # Not in a system message of their own, which some templates refuse.
        parts = [instructions, plain[0]["content"]]
        plain[0]["content"] = "\n\n".join(parts[::-1] if plain[0]["role"] == "system" else parts)
    return plain


def call_head(name: str, arguments_key: str = "arguments") -> str:
    return f'{{"name": "{name}", "{arguments_key}": '


def _embedded(schema: Schema) -> str:
    """A schema as part of a Lark grammar, where it keeps its own `$defs`."""
    return "%json " + json.dumps(schema | {"x-guidance": JSON_LAYOUT})


def _call_rules(schemas: Mapping[str, Schema], arguments_key: str) -> list[str]:
    heads = [json.dumps(call_head(name, arguments_key)) for name in schemas]
    choices = " | ".join(f'{head} arguments_{n} "}}"' for n, head in enumerate(heads))
    rules = [f"arguments_{n}: {_embedded(schema)}" for n, schema in enumerate(schemas.values())]
    return [f"call: {choices}", *rules]


def forced_calls(schemas: Mapping[str, Schema], parallel: bool) -> Constraint:
    """One call on each line, whatever the model's own format."""
    start = 'start: call ("\\n" call)*' if parallel else "start: call"
    return Constraint("grammar", "\n".join([start, *_call_rules(schemas, "arguments")]))


def calls_or_answer(
    schemas: Mapping[str, Schema],
    form: ToolFormat,
    answer: Schema | None,
    added_ids: Mapping[str, int],
) -> Constraint:
    """The model chooses: valid calls in its own format, or an answer (free text, or JSON)."""

    def literal(text: str) -> str:
        return f"<[{added_ids[text]}]>" if text in added_ids else json.dumps(text) if text else ""

    opener = literal(form.opener)
    body = " ".join([literal(form.before), "call", literal(form.after), literal(form.closer)])
    if form.bare:
        first, text = f"({opener})?", r"/[^{\s](?s:.*)/"
    elif answer is not None:
        first, text = opener, ""
    else:
        first, text = f"TEXT {opener}" if form.opener in added_ids else "preamble", "TEXT"
    rules = [
        f'start: answer | {first} {body} ("\\n"? {opener} {body})*',
        f"answer: {text if answer is None else _embedded(answer)}",
        "TEXT: /(?s:.*)/",
        f"preamble[lazy]: TEXT {json.dumps(form.opener)}",
    ]
    return Constraint("grammar", "\n".join([*rules, *_call_rules(schemas, form.arguments_key)]))
