"""Real chat templates: each reads back what it writes, and takes any valid history."""

import json
import re

import pytest

from octavo.text.formats import MARKER, Call
from support.templates import (
    is_allowed,
    make_chat,
    prompt_of,
    read_reply,
    trl_template,
    with_markers_as_tokens,
)

OWN = "the template's own"
# A template, and its formats for calls and for thoughts.
FORMATS = {
    "qwen2_5": ("Hermes", None),
    "qwen3": ("Hermes", "<think>"),
    "qwen3_coder": ("Qwen's XML", None),
    "qwen3_5_think": ("Qwen's XML", "<think>"),
    "llama3_1": ("Llama 3", None),
    "mistral_7b_v0_3": ("Mistral's list", None),
    "mistral_nemo": ("Mistral's list", None),
    "mistral_medium_3_5": ("Mistral", "Mistral"),
    "gemma4": ("Gemma 4", "Gemma 4"),
    "gptoss": ("Harmony", "Harmony"),
    "glm4moe": ("GLM", "<think>"),
    "glm4_7": ("GLM", "<think>"),
    "lfm2": ("LFM2", None),
    "lfm2_2_5": ("LFM2", "<think>"),
    "nemotron_3_nano": ("Qwen's XML", "<think>"),
    "smollm3": ("Hermes", "<think>"),
    "gemma": ("Hermes", None),
    "phi4_mini": ("Hermes", None),
    "olmo3_instruct": (OWN, None),
    "deepseekv4_1_flash": (OWN, "<think>"),
    "muse_glimmer": (OWN, OWN),
}
PROPERTIES = {
    "count": {"type": "integer", "description": "How many"},
    "options": {"type": "object", "description": "More"},
    "text": {"type": "string", "description": "What to write"},
    "zip": {"type": "string", "description": "Where"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["text"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does", "parameters": SCHEMA}}
    for name in ("write_file", "write")
]
ARGUMENTS = {"count": 3, "options": {"a": [1.5, "b"]}, "text": "  é < 1, {x}: y ", "zip": "0150"}
USER = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module", params=FORMATS)
def model(request, tmp_path_factory):
    model = with_markers_as_tokens(tmp_path_factory.mktemp("template"), trl_template(request.param))
    model.expected = FORMATS[request.param]
    return model


def call(number, arguments, name="write_file"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": f"call_{number}abcdefghijkl", "function": {"name": name, "arguments": text}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def result(number, content):
    return say("tool", content, tool_call_id=call(number, "")["id"])


def shared(first, second):
    pairs = list(zip(first, second, strict=False))
    return next((n for n, (a, b) in enumerate(pairs) if a != b), len(pairs))


def written(model, message):
    """What the template writes for this message after its prompt, less the end of the turn."""

    def after_question(*messages, **fields):
        text = prompt_of(
            model, messages=[USER, *messages], tools=TOOLS, reasoning_effort="high", **fields
        )
        return re.findall(rf"(?s){MARKER.pattern}|.", text.rpartition("Hi")[2])

    prompt, turn = after_question(), after_question(message, add_generation_prompt=False)
    plain = after_question(say("assistant", "§"), add_generation_prompt=False)
    end = shared(turn[::-1], plain[::-1])
    text = "".join(turn[shared(prompt, turn) : len(turn) - end])
    return re.sub(r"(<\|(call|calls|eom_id|tool_response)\|?>|<.hy_eos.*)$", "", text)  # end tokens


def drops_thoughts(model):
    """Whether the template cuts every thought out of the history, as its model was trained."""
    source = model.templates["default"].source
    return "split('</think>')" in source and "reasoning_content" not in source


def test_the_formats_are_recognized(model):
    form = model.prompter(True).format
    assert (form.calls.name, form.thought and form.thought.name) == model.expected


def test_a_template_reads_back_its_own_reply(model):
    job = make_chat(model, tools=TOOLS, reasoning_effort="high").jobs[0]
    thought = "Hm, a < b." if job.reply.format.thought else ""
    count = 1 if job.reply.format.calls.separator is None else 2
    calls = [call(0, ARGUMENTS), call(1, {"text": "true"}, "write")][:count]
    for content, its_calls in ("", calls), ("Done <b>.", []):
        given = "" if drops_thoughts(model) else thought
        message = say("assistant", content, reasoning_content=given, tool_calls=its_calls)
        reply = written(model, message)
        if thought not in reply:  # many templates drop a thought once it has led to an answer
            form = job.reply.format.thought
            reply = form.write(thought) + reply.rpartition(form.closer.strip())[2].removeprefix(
                form.opener
            )
            reply = reply.removeprefix(form.opener if job.reply.phase == "thought" else "")
        reasoning, text, read = read_reply(model, job, reply)
        assert (reasoning, text.strip()) == (thought, content), reply
        assert [(name, json.loads(arguments)) for name, arguments in read] == [
            (made["function"]["name"], json.loads(made["function"]["arguments"]))
            for made in its_calls
        ]


def test_forced_and_strict_calls_are_in_the_templates_format(model):
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    for fields in {"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}:
        job = make_chat(model, reasoning_effort="high", **fields).jobs[0]
        thought, calls = job.reply.format.thought, job.reply.format.calls
        start = thought.write("Hm") if thought else ""
        start = start.removeprefix(thought.opener) if job.reply.phase == "thought" else start
        for arguments in {"count": 3, "text": "a b"}, {"count": 3}, {"count": "x", "text": ""}:
            reply = start + calls.write([Call("write", arguments, "a" * 9)])
            assert is_allowed(model, job, reply) == (arguments.get("text") == "a b"), reply


HISTORIES = {
    "several systems": [
        say("system", "S1"),
        say("developer", "S2"),
        say("user", "U1"),
        say("assistant", "A1"),
        say("system", "S3"),
        say("user", "U2"),
    ],
    "two users": [say("user", "U1"), say("user", "U2")],
    "the assistant first": [say("assistant", "A1"), say("assistant", "A2"), say("user", "U1")],
    "parallel calls": [
        say("system", "S1"),
        say("user", "U1"),
        say(
            "assistant",
            "A1",
            reasoning_content="Hm",
            tool_calls=[call(0, {"text": "C1"}), call(1, {"text": "C2"})],
        ),
        result(1, "R2"),
        result(0, "R1"),
    ],
    "a second round": [
        say("user", "U1"),
        say("assistant", None, tool_calls=[call(0, {"text": "C1"})]),
        result(0, "R1"),
        say("assistant", None, tool_calls=[call(1, {"text": "C2"})]),
        result(1, "R2"),
        say("user", "U2"),
        say("assistant", "A1"),
        say("user", "U3"),
    ],
    "cut off": [
        say("user", "U1"),
        say("assistant", "", reasoning="Hm"),
        say("user", "U2"),
        say("assistant", None, tool_calls=[call(0, '{"text": "C1')]),
        say("user", "U3"),
    ],
    "a result whose call is gone": [result(0, "R1"), say("user", "U1")],
}


@pytest.mark.parametrize("history", HISTORIES)
def test_any_history_reaches_the_model(model, history):
    messages = HISTORIES[history]
    bare = {"type": "function", "function": {"name": "bare_tool"}}
    prompt = prompt_of(model, messages=messages, tools=[*TOOLS, bare])
    assert not [word for word in re.findall(r"\b[SUACR]\d\b", str(messages)) if word not in prompt]
    assert "bare_tool" in prompt
    assert "R2" not in prompt or prompt.index("R1") < prompt.index("R2")
    # Not by the last resort, which would cost the model its own way of listing tools.
    own_way = "You can use these tools" not in prompt_of(model, tools=TOOLS)
    assert own_way == ("You can use these tools" not in prompt)


def test_the_thought_behind_a_call_is_kept(model):
    thinking = say("assistant", None, reasoning="Because", tool_calls=[call(0, {})])
    prompt = prompt_of(
        model, messages=[USER, thinking, result(0, "R")], tools=TOOLS, reasoning_effort="high"
    )
    assert ("Because" in prompt) == bool(
        model.prompter(True).format.thought and not drops_thoughts(model)
    )


def test_thinking_can_be_turned_off_and_on(model):
    off, on = (make_chat(model, reasoning_effort=level).jobs[0] for level in ("none", "medium"))
    assert off.reply.phase != "thought" and on.reply.phase != "after_thought"
    assert off.reply.format.thought or off.prompt == on.prompt


def test_a_prefill_continues_in_its_own_phase(model):
    def continued(message, reply):
        job = make_chat(model, messages=[USER, message], continue_final_message=True).jobs[0]
        return model.vocabulary.decode(job.prompt), read_reply(model, job, reply)[:2]

    prompt, parts = continued(say("assistant", "It is"), " so")
    assert prompt.endswith("It is") and parts == ("", " so")
    if thought := model.prompter(False).format.thought:
        opener, closer = thought.opener.strip(), thought.closer.strip()
        assert prompt.rfind(opener) <= max(prompt.rfind(closer), prompt.rfind("Hi"))
        ending = f" so{thought.closer}{thought.answer_opener}Yes"
        prompt, parts = continued(say("assistant", "", reasoning_content="It is"), ending)
        assert prompt.removesuffix("It is").rstrip().endswith(opener) and parts == (" so", "Yes")
