"""Tool calls and reasoning, in each model family's format."""

import json

import llguidance
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.diagnostics.errors import BadRequest
from octavo.gateway.api.chat import Chat, ChatRequest
from octavo.gateway.generation import Piece
from octavo.gateway.served_model import ServedModel
from octavo.models.description import Description
from octavo.protocol.constraints import grammar_source
from octavo.protocol.messages import Capacity, Ready
from octavo.text.detokenizer import Detokenizer
from support import models

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
    "$defs": {"City": {"type": "string"}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
OSLO, LIMA = '{"city": "Oslo"}', '{"city": "Lima}\\n"}'
BOTH = [("weather", OSLO), ("weather", LIMA)]
# What marks each family's template, and which of its markers are special tokens.
FAMILIES = {
    "hermes": ("{{ tools }}<tool_call>", ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "llama": ("{{ tools }}ipython", ["<|python_tag|>"]),
    "mistral": ("{{ tools }}[TOOL_CALLS]", ["[TOOL_CALLS]", "[ARGS]"]),
    "toolless": ("", []),
    "thinker": ("</think><think>\n", []),
    "unknown": ("{{ tools }}<tool_call><function=", []),
}


def call(arguments, key="arguments", name="weather"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    def make(ending, special):
        folder, tokenizer = (
            tmp_path_factory.mktemp("tools"),
            models.byte_tokenizer().backend_tokenizer,
        )
        tokenizer.add_special_tokens(special)
        tokenizer.save(str(folder / "tokenizer.json"))
        description = Description(
            {}, 4096, 300, [models.EOS], {}, {"default": models.TEMPLATE + ending}, {}
        )
        (folder / "description.json").write_bytes(msgspec.json.encode(description))
        return ServedModel(Ready(str(folder), Capacity(4096, 16, 256), "", "", "", 1), None)

    return {name: make(*family) for name, family in FAMILIES.items()}


def make_chat(model, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS} | fields
    return Chat(ChatRequest.model_validate(body), model)


def parse(model, reply, cuts=(), **fields):
    chat = make_chat(model, **fields)
    detokenizer = Detokenizer(model.vocabulary, chat.jobs[0].text)
    text = "".join(map(detokenizer.add, model.vocabulary.encode(reply, add_special_tokens=False)))
    bounds = [0, *sorted(cuts), len(text) + 200]
    reasoning, content, calls = "", "", []
    for n in range(len(cuts) + 1):
        piece = Piece(
            0, text[bounds[n] : bounds[n + 1]], finish_reason="stop" if n == len(cuts) else None
        )
        parts, reason = chat.parse(piece)
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for part in parts.calls:
            assert bool(part.id) == (part.index == len(calls))
            calls += [(part.name, "")] * bool(part.id)
            calls[part.index] = calls[part.index][0], calls[part.index][1] + part.arguments
    assert reason == ("tool_calls" if calls else "stop")
    return reasoning, content, calls


FAULTY = tagged('{"name": "weather", "arguments": {')
CASES = [
    ("hermes", {}, f"Looking.\n{tagged(call(OSLO))}\n{tagged(call(LIMA))}", ("", "Looking.", BOTH)),
    ("hermes", {}, f"<think>Hm</think>\n\n{tagged(call(OSLO))}", ("Hm", "", BOTH[:1])),
    ("hermes", {}, "\n<think>a < b</think>\n\nSo <tool b\n", ("a < b", "So <tool b\n", [])),
    ("hermes", {}, "<think>Unfinished </thi", ("Unfinished </thi", "", [])),
    ("hermes", {}, FAULTY, ("", FAULTY, [])),
    ("hermes", {}, tagged(call(OSLO, name="other")), ("", tagged(call(OSLO, name="other")), [])),
    (
        "hermes",
        {"parallel_tool_calls": False},
        tagged(call(OSLO)) + tagged(call(LIMA)),
        ("", "", BOTH[:1]),
    ),
    ("toolless", {}, f"<tool_call>[{call(OSLO)}, {call(LIMA)}]", ("", "", BOTH)),
    ("toolless", {"tool_choice": "none"}, tagged(call(OSLO)), ("", tagged(call(OSLO)), [])),
    ("thinker", {"tools": []}, "Hm.</think> Yes", ("Hm.", "Yes", [])),
    (
        "llama",
        {},
        f"<|python_tag|>{call(OSLO, 'parameters')}; {call(LIMA, 'parameters')}",
        ("", "", BOTH),
    ),
    ("llama", {}, call(OSLO, "parameters"), ("", "", BOTH[:1])),
    ("llama", {}, ' {"answer": 42}', ("", ' {"answer": 42}', [])),
    ("mistral", {}, f"[TOOL_CALLS] [{call(OSLO)}, {call(LIMA)}]", ("", "", BOTH)),
    (
        "mistral",
        {},
        f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]weather[ARGS]{LIMA}",
        ("", "", BOTH),
    ),
    ("unknown", {"tool_choice": "required"}, f"{call(OSLO)}\n{call(LIMA)}", ("", "", BOTH)),
]


@given(cuts=st.lists(st.integers(0, 150), max_size=30) | st.just(list(range(150))))
def test_replies_parse_the_same_however_they_are_split(served, cuts):
    for family, fields, reply, expected in CASES:
        assert parse(served[family], reply, cuts, **fields) == expected


def test_an_unknown_format_is_refused_not_ignored(served):
    with pytest.raises(BadRequest, match="Set tool_choice"):
        make_chat(served["unknown"])


JSON_ANSWER = {
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
}


@pytest.mark.parametrize(
    ("family", "fields", "allowed", "forbidden"),
    [
        (
            "hermes",
            {"tools": STRICT},
            ["Hello", f"So:{tagged(call(OSLO))}\n{tagged(call(LIMA))}"],
            [tagged(call("{}"))],
        ),
        (
            "toolless",
            {"tools": STRICT},
            ["Hello", f"So:{tagged(call(OSLO))}"],
            [tagged(call("{}"))],
        ),
        (
            "llama",
            {"tools": STRICT},
            ["Hello", call(OSLO, "parameters")],
            [call("{}", "parameters"), " " + call("{}")],
        ),
        (
            "mistral",
            {"tools": STRICT},
            ["Hello", f"[TOOL_CALLS][{call(OSLO)}]"],
            [f"[TOOL_CALLS][{call('{}')}]"],
        ),
        ("hermes", JSON_ANSWER, ["42", tagged(call(OSLO))], ["Hello"]),
        (
            "toolless",
            {"tool_choice": "required"},
            [f"{call(OSLO)}\n{call(LIMA)}"],
            ["", call('{"city": "a", "b": 1}')],
        ),
    ],
)
def test_grammars_allow_only_valid_calls(served, family, fields, allowed, forbidden):
    model = served[family]
    source = grammar_source(make_chat(model, **fields).jobs[0].sampling.constraint)
    tokenizer = llguidance.LLTokenizer(
        f"{model.ready.description_dir}/tokenizer.json", eos_token=models.EOS
    )

    def accepts(text):
        matcher = llguidance.LLMatcher(tokenizer, source, log_level=0)
        return (
            matcher.consume_tokens(model.vocabulary.encode(text, False)) and matcher.is_accepting()
        )

    assert [text for text in allowed + forbidden if accepts(text)] == allowed


def test_a_template_without_tools_still_sees_them_and_their_results(served):
    function = {"name": "weather", "arguments": OSLO}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Rain"}]},
    ]
    model = served["toolless"]
    prompt = model.vocabulary.decode(make_chat(model, messages=messages).jobs[0].prompt)
    assert prompt.startswith(
        "system: Be brief.\n\nYou can use these tools:\n" + json.dumps(TOOLS[0]["function"])
    )
    assert f"assistant: {tagged(call(OSLO))}\nuser: <tool_response>\nRain\n" in prompt
