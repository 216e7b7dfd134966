"""How models write thoughts and tool calls. Parser, grammar and history all follow from these.

Formats are written as a model writes them, with `$name`, `$key`, `$id` and `$index` for what
varies. A parser takes any white space between their parts, and `$any` for the rest of a header.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

MARKER = re.compile(r"<[^<>\s$]+(?: \w+)?>|\[/?[A-Z_]+\]")
GEMMA_QUOTE = '<|"|>'

# Where a prompt leaves the model.
Phase = Literal["start", "thought", "after_thought", "answer"]


@dataclass(frozen=True)
class ThoughtFormat:
    name: str
    opener: str
    closer: str
    answer_opener: str = ""
    answer_closer: str = ""
    always_wraps: bool = False  # or only an answer that follows a thought
    other_openers: tuple[str, ...] = ()
    other_answer_openers: tuple[str, ...] = ()
    hint: str = ""  # in the source of a template that asks for it, if not the closer

    @property
    def sign(self) -> str:
        return self.hint or self.closer.strip()

    @property
    def is_message(self) -> bool:
        """Whether a reply is several messages, so that what ends a thought ends any of them."""
        return len(MARKER.findall(self.closer)) > 1

    def write(self, reasoning: str) -> str:
        return self.opener + reasoning + self.closer


@dataclass(frozen=True)
class Tags:
    """Each argument is `key`, its value, and `end`. A string is written bare."""

    key: str
    end: str
    other_key: str = ""  # for a value that is no string, if the format tells them apart


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class CallFormat:
    """`opener`, then calls of `head`, arguments and `tail` between separators, then `closer`."""

    name: str
    opener: str
    head: str
    tail: str = ""
    separator: str | None = None  # `None` if a turn has only one call
    closer: str = ""
    arguments: Literal["json", "python", "gemma"] | Tags = "json"
    other_openers: tuple[str, ...] = ()
    other_heads: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()  # in the source of a template that asks for it but never writes it

    @property
    def is_object(self) -> bool:
        """Whether a call is a JSON object, whose keys may then come in any order."""
        return self.head.startswith("{") and '"$name",' in self.head

    def is_unmistakable(self, opener: str) -> bool:
        """Whether a call that begins so can follow text, or can only begin a message."""
        return bool(re.match(r"\s*(<|\[[A-Z])", opener + self.head))

    def write(self, calls: Sequence[Call]) -> str:
        if self.separator is None and len(calls) > 1:
            return "\n".join(self.write([call]) for call in calls)

        def one(index: int, call: Call) -> str:
            head, tail = (
                fill(text, name=call.name, id=call.id, index=str(index))
                for text in (self.head, self.tail)
            )
            return head + self._write_arguments(call.arguments) + tail

        written = (one(index, call) for index, call in enumerate(calls))
        return self.opener + (self.separator or "").join(written) + self.closer

    def _write_arguments(self, arguments: dict[str, Any]) -> str:
        match self.arguments:
            case Tags(key=key, end=end, other_key=other_key):
                return "".join(
                    fill(key, key=name) + value + end
                    if isinstance(value, str)
                    else fill(other_key or key, key=name) + to_json(value) + end
                    for name, value in arguments.items()
                )
            case "python":
                items = (
                    f"{name}={to_json(value) if isinstance(value, str) else repr(value)}"
                    for name, value in arguments.items()
                )
                return f"({', '.join(items)})"
            case "gemma":
                return _to_gemma(arguments)
        return to_json(arguments)


@dataclass(frozen=True)
class ReplyFormat:
    thought: ThoughtFormat | None = None
    calls: CallFormat | None = None

    @property
    def texts(self) -> list[str]:
        """All that a parser looks for."""
        texts: list[str] = []
        if thought := self.thought:
            texts += thought.opener, thought.closer, thought.answer_opener, thought.answer_closer
        if calls := self.calls:
            texts += calls.opener, calls.head, calls.tail, calls.separator or "", calls.closer
            texts += *calls.other_openers, *calls.other_heads
            if isinstance(tags := calls.arguments, Tags):
                texts += tags.key, tags.end
            elif calls.arguments == "gemma":
                texts.append(GEMMA_QUOTE)
        return texts


def fill(text: str, **values: str) -> str:
    return re.sub(r"\$(name|key|id|index)", lambda found: values.get(found[1], found[0]), text)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _to_gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_to_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_to_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else to_json(value)


THOUGHT_FORMATS = (
    ThoughtFormat(
        "Harmony",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer_opener="<|channel|>final<|message|>",
        always_wraps=True,
        other_openers=("<|channel|>analysis$any<|message|>",),
        other_answer_openers=("<|channel|>$any<|message|>",),
        hint="<|channel|>analysis",
    ),
    ThoughtFormat("Gemma 4", "<|channel>thought\n", "\n<channel|>"),
    ThoughtFormat("Apertus", "<|inner_prefix|>", "<|inner_suffix|>"),
    ThoughtFormat("Mistral", "[THINK]", "[/THINK]"),
    ThoughtFormat(
        "Granite 3.2",
        "Here is my thought process:\n",
        "\n\nHere is my response:\n",
    ),
    ThoughtFormat(
        "Granite 3.3",
        "<think>",
        "</think>",
        answer_opener="<response>",
        answer_closer="</response>",
        hint="<response></response>",
    ),
    ThoughtFormat("<think>", "<think>\n", "\n</think>\n\n"),
)

_OBJECT_HEAD = '{"name": "$name", "arguments": '

HERMES = CallFormat(
    "Hermes",
    "<tool_call>\n",
    _OBJECT_HEAD,
    tail="}",
    separator="\n</tool_call>\n<tool_call>\n",
    closer="\n</tool_call>",
    hints=("<tool_call>",),
)
CALL_FORMATS = (
    HERMES,
    CallFormat(
        "Granite 3",
        "<|tool_call|>[",
        _OBJECT_HEAD,
        tail="}",
        separator=", ",
        closer="]",
        other_openers=("<tool_call>[",),  # what 3.1 writes, whatever it is told
        hints=("<|tool_call|>",),
    ),
    CallFormat(
        "Llama 3",
        "",
        '{"name": "$name", "parameters": ',
        tail="}",
        other_openers=("<|python_tag|>",),
    ),
    CallFormat("Mistral's list", "[TOOL_CALLS][", _OBJECT_HEAD, "}", separator=", ", closer="]"),
    CallFormat(
        "Mistral",
        "[TOOL_CALLS]",
        "$name[ARGS]",
        separator="[TOOL_CALLS]",
        other_heads=("$name[CALL_ID]$id[ARGS]",),
    ),
    CallFormat("Nemotron", "<TOOLCALL>[", _OBJECT_HEAD, "}", ", ", closer="]</TOOLCALL>"),
    CallFormat(
        "Qwen's XML",
        "<tool_call>\n",
        "<function=$name>\n",
        tail="</function>",
        separator="\n</tool_call>\n<tool_call>\n",
        closer="\n</tool_call>",
        arguments=Tags("<parameter=$key>\n", "\n</parameter>\n"),
        other_openers=("",),
    ),
    CallFormat(
        "GLM",
        "<tool_call>",
        "$name",
        separator="</tool_call><tool_call>",
        closer="</tool_call>",
        arguments=Tags("<arg_key>$key</arg_key><arg_value>", "</arg_value>"),
    ),
    CallFormat(
        "Gemma 4",
        "<|tool_call>",
        "call:$name",
        separator="<tool_call|><|tool_call>",
        closer="<tool_call|>",
        arguments="gemma",
    ),
    CallFormat(
        "Harmony",
        "<|channel|>commentary",
        " to=functions.$name <|constrain|>json<|message|>",
        other_openers=("", "<|channel|>analysis"),
        other_heads=("to=functions.$name$any<|message|>",),
    ),
    CallFormat(
        "LFM2",
        "<|tool_call_start|>[",
        "$name",
        separator=", ",
        closer="]<|tool_call_end|>",
        arguments="python",
        hints=("<|tool_list_start|>", "List of tools: ["),
    ),
)
