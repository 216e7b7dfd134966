"""Reading replies, holding them to a grammar, and the phases of a reply on a real server."""

import functools
import json
import subprocess
import sys

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.text.formats import Call
from support import models, reciter
from support.servers import events_of, flags_of
from support.templates import (
    is_allowed,
    make_chat,
    prompt_of,
    read_reply,
    served_model,
    trl_template,
    with_markers_as_tokens,
)
from test_control_tokens import sentencepiece

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"$ref": "#/$defs/City"},
        "days": {"type": "integer"},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}},
        "warm": {"type": "boolean"},
    },
    "required": ["city"],
    "$defs": {"City": {"type": "string"}},
}
OSLO, LIMA = '{"city": "Oslo"}', '{"city": "Lima}\\n"}'
THINK = {"reasoning_effort": "high"}
# Like Granite's, it asks for formats in words and never writes them.
GRANITE = (
    "{% if tools %}Respond with <|tool_call|> and a JSON list. {{ tools | tojson }}{% endif %}"
    "{% if thinking %}Use <think></think> and then <response></response>.{% endif %}"
) + models.TEMPLATE
# A format that is in no table.
INVENTED = """{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>
{%- if m.reasoning %}<ponder>{{ m.reasoning }}</ponder>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}<do>{{ c.function.name }}!
{%- for k, v in c.function.arguments.items() %}<set {{ k }}>{{ v }}</set>{% endfor %}</do>
{%- endfor %}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
OWN = {"granite": GRANITE, "invented": INVENTED, "toolless": models.TEMPLATE}


def tools(schema=SCHEMA, **fields):
    return [{"type": "function", "function": {"name": "weather", "parameters": schema, **fields}}]


def call(arguments, key="arguments", name="weather"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(**values):
    inner = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return tagged(f"<function=weather>\n{inner}</function>")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    @functools.cache
    def make(name, as_tokens=True):
        source = OWN.get(name) or trl_template(name)
        return with_markers_as_tokens(tmp_path_factory.mktemp(name), source, as_tokens)

    return make


def read(model, reply, is_cut=False, **fields):
    job = make_chat(model, **{"tools": tools()} | fields).jobs[0]
    reasoning, content, calls = read_reply(model, job, reply, is_cut)
    return reasoning, content, [arguments for _, arguments in calls]


ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
TO_WEATHER = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
UNKNOWN = tagged(call(OSLO, name="other"))
REPLIES = [
    (
        "qwen3",
        f"Looking.\n{tagged(call(OSLO))}\n{tagged(call(LIMA))}",
        ("", "Looking.", [OSLO, LIMA]),
    ),
    ("qwen3", "\n<think>a < b</think>\n\nSo <tool b\n", ("a < b", "So <tool b\n", [])),
    ("qwen3", "<think>Unfinished </thi", ("Unfinished </thi", "", [])),
    ("qwen3", UNKNOWN, ("", UNKNOWN, [])),
    ("qwen3", "Write <tool_call> first.", ("", "Write <tool_call> first.", [])),
    ("qwen3", tagged(call('{"city": "</tool_call>"}')), ("", "", ['{"city": "</tool_call>"}'])),
    ("qwen3", tagged(f'{{"arguments": {OSLO}, "name": "weather"}}') + "So", ("", "So", [OSLO])),
    ("qwen3", tagged(call(json.dumps(OSLO))), ("", "", [OSLO])),
    ("qwen3", tagged('{"name": "weather"}'), ("", "", ["{}"])),
    ("qwen3", tagged(call("{city: 'Lima}\n',}") + "}"), ("", "", [LIMA])),
    ("qwen3", tagged(call(OSLO)[:-2]), ("", "", [OSLO])),
    ("qwen3", tagged(call('{"city": Oslo}')), ("", "", ['{"city": Oslo}}\n'])),
    ("toolless", f"<tool_call>[{call(OSLO)}, {call(LIMA)}]", ("", "", [OSLO, LIMA])),
    ("granite", f"<|tool_call|>[{call(OSLO)}]", ("", "", [OSLO])),
    ("granite", f"<tool_call>[{call(OSLO)}]", ("", "", [OSLO])),
    ("granite", "<think>Hm</think><response>Yes</response>", ("Hm", "Yes", [])),
    ("granite", "<response>XML</response>", ("", "<response>XML</response>", [])),
    ("llama3_1", f"<|python_tag|>{call(OSLO, 'parameters')}; {call(LIMA)}", ("", "", [OSLO, LIMA])),
    ("llama3_1", ' {"name": "weather", "age": 42}', ("", ' {"name": "weather", "age": 42}', [])),
    (
        "qwen3_coder",
        xml(city=" 7\n</parameter> b\n", days=7),
        ("", "", ['{"city": " 7\\n</parameter> b\\n", "days": 7}']),
    ),
    (
        "qwen3_coder",
        xml(note="None", tags="['a']", warm="True"),
        ("", "", ['{"note": null, "tags": ["a"], "warm": true}']),
    ),
    ("qwen3_coder", xml(city="Oslo").replace("</parameter>\n", ""), ("", "", [OSLO])),
    ("qwen3_coder", xml(city="Oslo").removeprefix("<tool_call>\n"), ("", "", [OSLO])),
    (
        "lfm2",
        "<|tool_call_start|>[weather(city='a\\'b', tags=('a',))]<|tool_call_end|>Wait",
        ("", "Wait", ['{"city": "a\'b", "tags": ["a"]}']),
    ),
    ("gemma4", "<|channel>thought\nHm<channel|>Yes", ("Hm", "Yes", [])),
    ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>Yes", ("Hm", "Yes", [])),
    (
        "gptoss",
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait<|end|><|start|>assistant{TO_WEATHER}{OSLO}",
        ("Hm", "Wait", [OSLO]),
    ),
    ("invented", "<ponder>Hm</ponder><do>weather!<set city>Oslo</set></do>", ("Hm", "", [OSLO])),
]


@pytest.mark.parametrize(("name", "reply", "expected"), REPLIES)
def test_replies_are_read_as_models_write_them(served, name, reply, expected):
    assert read(served(name), reply) == read(served(name, False), reply) == expected


FAMILIES = ["qwen3", "qwen3_coder", "gemma4", "gptoss", "lfm2", "glm4_7", "llama3_1", "granite"]
TEXT = st.lists(st.sampled_from([*" \n\"'\\{}<,é7", "null", "</tool_call>"]), max_size=6).map(
    "".join
)
VALUES = st.recursive(
    TEXT | st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


def written(model, arguments, **fields):
    job = make_chat(model, reasoning_effort="none", **{"tools": tools()} | fields).jobs[0]
    return job, job.reply.format.calls.write([Call("weather", arguments)])


@given(st.sampled_from(FAMILIES), TEXT, VALUES)
def test_arguments_keep_their_types_and_white_space(served, name, text, value):
    arguments = {"city": text, "more": [value]}
    job, reply = written(served(name), arguments)
    _, content, [(_, got)] = read_reply(served(name), job, reply)
    assert (content, json.loads(got)) == ("", arguments)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_was_cut_off_is_never_completed(served, name):
    arguments = {"city": "Oslo", "days": 12, "tags": ["a"]}
    job, reply = written(model := served(name), arguments)
    whole, seen = json.dumps(arguments), set()
    tokens = model.vocabulary.encode(reply, add_special_tokens=False)
    for end in range(len(tokens)):
        for _, got in read_reply(model, job, model.vocabulary.decode(tokens[:end]), is_cut=True)[2]:
            seen.add(got)
            if got != whole:
                with pytest.raises(ValueError):
                    json.loads(got)
    assert '{"city": "Os' in seen


@given(st.sampled_from(REPLIES), st.data())
def test_damaged_replies_read_the_same_however_they_are_split(served, case, data):
    name, reply, _ = case
    start, end = (data.draw(st.integers(0, len(reply))) for _ in range(2))
    read(
        served(name, False), reply[:start] + data.draw(TEXT) + reply[end:], data.draw(st.booleans())
    )


def test_a_tool_keeps_the_arguments_that_its_schema_names_elsewhere(served):
    schema = {"properties": {"city": {}}, "allOf": [{"properties": {"days": {}}}]}
    for name in "days", "other":
        job, reply = written(served("qwen3"), {name: 1}, tools=tools(schema, strict=True))
        assert is_allowed(served("qwen3"), job, reply) == (name == "days")


def test_options_that_limit_calls(served):
    both = tagged(call(OSLO)) + tagged(call(LIMA))
    assert read(served("qwen3"), both, parallel_tool_calls=False) == ("", "", [OSLO])
    assert read(served("toolless"), both, tool_choice="none") == ("", both, [])


def test_stop_strings_count_only_in_the_answer(served):
    model, stop = served("qwen3"), {"stop": ["\n\n", "s"]}
    assert read(model, "<think>a\n\nb</think>\n\nc\n\nd", **stop) == ("a\n\nb", "c", [])
    assert read(model, tagged(call(OSLO)), **stop) == ("", "", [OSLO])


def test_content_does_not_begin_with_sentencepieces_space(tmp_path):
    model = served_model(tmp_path, models.TEMPLATE, sentencepiece("legacy"))
    assert model.vocabulary.decode(model.vocabulary.encode("a b", False)) == " a b"
    job = make_chat(model).jobs[0]
    assert read_reply(model, job, "a b") == ("", "a b", [])


CANDIDATES = [
    {"city": "a, b", "days": 2, "note": None, "tags": ["a", "b"], "warm": True},
    {"city": "", "note": "four"},
    {"city": "a", "note": "five!"},
    {"city": "a", "tags": ["c"]},
    {"city": "a", "days": 1.5},
    {"city": "a", "other": 1},
    {"days": 2},
]


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize("name", [*FAMILIES, "invented"])
def test_grammars_allow_just_the_valid_calls(served, name, as_tokens):
    model = served(name, as_tokens)
    validator = jsonschema.Draft202012Validator(SCHEMA | {"additionalProperties": False})
    for fields in {"tool_choice": "required"}, {"tools": tools(strict=True)}:
        for arguments in CANDIDATES:
            job, reply = written(model, arguments, **fields)
            reply = reply.replace("None", "null").replace("['a', 'b']", '["a", "b"]')
            assert is_allowed(model, job, reply) == validator.is_valid(arguments), reply
        thought = job.reply.format.thought
        wrapper = thought.answer_opener if thought and thought.always_wraps else ""
        assert is_allowed(model, job, wrapper + "Hello") == ("tools" in fields)


@pytest.mark.parametrize(
    ("name", "head", "tail"),
    [
        ("qwen3_coder", "<tool_call>\n<function=weather>\n", "</function>\n</tool_call>"),
        ("lfm2", "<|tool_call_start|>[weather(**", ")]<|tool_call_end|>"),
    ],
)
def test_json_stands_in_where_a_notation_cannot_enforce_a_schema(served, name, head, tail):
    schema = {"type": "object", "additionalProperties": {"type": "string", "pattern": "^O"}}
    job = make_chat(model := served(name), tools=tools(schema), tool_choice="required").jobs[0]
    assert is_allowed(model, job, head + OSLO + tail)
    assert not is_allowed(model, job, head + LIMA + tail)
    assert read_reply(model, job, head + OSLO + tail) == ("", "", [("weather", OSLO)])


@pytest.mark.parametrize(
    "fields",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"schema": {"type": "integer"}},
            }
        },
        {"structured_outputs": {"json": {"type": "integer"}}, "tools": tools()},
        {"structured_outputs": {"regex": "[0-9/]+"}},
        {"structured_outputs": {"choice": ["42", "7"]}},
        {"structured_outputs": {"grammar": 'root ::= "4" [0-9]'}},
    ],
)
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("qwen3_5_think", "Hm\n</think>\n\n", ""),
        ("qwen3", "<think>\nHm\n</think>\n\n", ""),
        ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>", ""),
        ("granite", "<think>Hm</think><response>", "</response>"),
    ],
)
def test_a_format_holds_only_after_the_thought(served, fields, name, before, after):
    job = make_chat(model := served(name), **THINK, **fields).jobs[0]
    assert is_allowed(model, job, f"{before}42{after}")
    assert not any(is_allowed(model, job, text) for text in (f"{before}Hello{after}", "Hm"))
    assert read_reply(model, job, f"{before}42{after}") == ("Hm", "42", [])


@pytest.mark.parametrize(
    ("name", "effort", "text"),
    [
        ("qwen3", "none", "assistant\n<think>\n\n</think>\n\n"),
        ("deepseek_r1_distill_v2", "none", "<think>\n\n</think>\n\n"),
        ("granite", "low", "Use <think></think>"),
        ("gptoss", "xhigh", "Reasoning: high"),
        ("gptoss", "none", "assistant<|channel|>analysis<|message|><|end|><|start|>assistant"),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"'),
    ],
)
def test_reasoning_effort_sets_the_templates_own_switch(served, name, effort, text):
    assert text in prompt_of(served(name), reasoning_effort=effort)
    assert text not in prompt_of(served(name))


def test_a_template_without_tools_still_sees_them_and_their_results(served):
    function = {"name": "weather", "arguments": OSLO}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Rain"}]},
    ]
    prompt = prompt_of(served("toolless"), messages=messages, tools=tools())
    listing = json.dumps(tools()[0]["function"])
    assert prompt.startswith(f"<s>system: Be brief.\n\nYou can use these tools:\n{listing}")
    assert f"assistant: {tagged(call(OSLO))}\nuser: <tool_response>\nRain\n" in prompt


def test_a_template_may_insist_on_a_thought_in_every_turn(tmp_path):
    insists = """{% for m in messages if m.role == 'assistant' %}
    {{ raise_exception('No thought') if m.reasoning_content is undefined }}{% endfor %}"""
    model = with_markers_as_tokens(tmp_path, insists + models.TEMPLATE)
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    assert prompt_of(model, messages=messages).count("Hi") == 3


def test_a_thought_sent_back_in_the_content_is_a_thought(served):
    messages = [
        {"role": role, "content": "<think>Hm</think>Yes"} for role in ("user", "assistant", "user")
    ]
    assert prompt_of(served("qwen3"), messages=messages).count("Hm") == 2


@pytest.mark.parametrize(
    ("content", "ending", "phase"),
    [
        ("It is", "<think>\n\n</think>\n\nIt is", "answer"),
        ("<think>\nIt is", "<think>\nIt is", "thought"),
        ("<think>\n\n</think>\n\n", "<think>\n\n</think>\n\n", "after_thought"),
        ("<think>Hm</think>It is", "<think>\nHm\n</think>\n\nIt is", "answer"),
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_prefill_may_spell_its_thought(served, name, content, ending, phase):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": content}]
    job = make_chat(served(name), messages=messages, continue_final_message=True).jobs[0]
    assert served(name).vocabulary.decode(job.prompt).endswith(f"assistant\n{ending}")
    assert job.reply.phase == phase


@pytest.mark.parametrize("depth", [150, 900])
@pytest.mark.parametrize("name", ["gemma4", "lfm2"])
def test_deep_arguments_can_be_sent_back(served, name, depth):
    function = {"name": "weather", "arguments": f'{{"a": {"[" * depth}777{"]" * depth}}}'}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "Rain"},
    ]
    assert "[777]" in prompt_of(served(name), messages=messages, tools=tools())


def test_a_schema_that_the_template_cannot_write_is_still_offered(served):
    schema = {
        "type": "object",
        "properties": {"when": {"type": "array", "items": 5, "description": 7}},
    }
    assert json.dumps(schema) in prompt_of(served("gptoss"), tools=tools(schema))


def test_check_names_the_formats(tiny, cache_dir, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(trl_template("qwen3_5_think"))
    command = [sys.executable, "-m", "octavo", "check", tiny(), f"--cache-dir={cache_dir}"]
    text = subprocess.check_output([*command, f"--chat-template={template}"], text=True)
    assert "Tool calls: Qwen's XML format Reasoning: <think> format" in " ".join(text.split())


@pytest.mark.parametrize("backend", ["cpu", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_a_thinking_agent_on_a_real_server(serve, tmp_path, backend):
    thought = "First one thing.\n\nThen I consider quite another."
    replies = {
        "": f"{thought}\n</think>\n\n{xml(city='Oslo', days=3)}",
        "SUNNY": "Good.\n</think>\n\nSun all day.\n\nBye now",
    }
    markers = ["</think>", "<think>", "<tool_call>", "</tool_call>"]
    folder = reciter.save(tmp_path / "model", replies, trl_template("qwen3_5_think"), markers, 8192)
    server = serve(*flags_of(models.ON_VLLM if backend == "vllm" else {}), model=folder)
    ask = functools.partial(server.chat, tools=tools(), stop="\n\n", max_tokens=100)

    (choice,) = ask().json()["choices"]
    (made,) = (message := choice["message"])["tool_calls"]
    assert (message["reasoning"], message["content"]) == (thought, None)
    assert made["function"]["arguments"] == '{"city": "Oslo", "days": 3}'
    assert choice["finish_reason"] == "tool_calls"
    deltas = [event["choices"][0]["delta"] for event in events_of(ask(stream=True))[:-1]]
    parts = [
        part["function"]["arguments"] for delta in deltas for part in delta.get("tool_calls", ())
    ]
    assert "".join(parts) == made["function"]["arguments"]

    result = {"role": "tool", "tool_call_id": made["id"], "content": "SUNNY"}
    (choice,) = ask(messages=[{"role": "user", "content": "Hi"}, message, result]).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Sun all day.", "stop")

    assert server.chat(max_tokens=32000).status_code == 200  # a ceiling, beyond the context
    usage = server.complete(prompt=[5] * 8190, max_tokens=100).json()["usage"]
    assert usage["total_tokens"] == 8192

    # The closer's last token is a line break, after which this model starts again.
    reply = server.chat(thinking_token_budget=3, max_tokens=10).json()
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (thought[:9], thought[:9])
    assert reply["usage"]["completion_tokens"] == 10
    reply = server.chat(thinking_token_budget=3, structured_outputs={"choice": ["Yes"]}).json()
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (thought[:9], "Yes")
