"""Anthropic's Messages, and Responses as Codex uses it, through the real SDKs and a real server."""

import json

import anthropic
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from octavo.gateway.api.responses_tools import CustomInput
from support import agents
from support.agents import CITY, call
from support.servers import Server, events_of

PATCH = '*** Begin Patch\n+print("\\n \U0001f600")\n\t*** End Patch\n'
THOUGHT, ANSWER = "A tool would know.", "It is sunny. HALT And mild."
REPLIES = {
    "": "Hello from the model.",
    "WEATHER": f"<think>{THOUGHT}</think>Let me look.{call('weather', city='Tromsø')}",
    "EDIT": call("apply_patch", input=PATCH) + call("maps__route", city="Oslo"),
    "SUNNY": ANSWER,
}
WEATHER = {"name": "weather", "description": "The weather now.", "input_schema": CITY}
CHAT_WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "The weather now.", "parameters": CITY},
}
THINKING = {"type": "enabled", "budget_tokens": 1024}
CODEX = {
    "tools": [
        {"type": "function", "name": "weather", "strict": False, "parameters": CITY},
        {
            "type": "custom",
            "name": "apply_patch",
            "description": "Edits files.",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /(?s:.+)/"},
        },
        {
            "type": "namespace",
            "name": "maps",
            "description": "Finds the way.",
            "tools": [{"type": "function", "name": "route", "parameters": CITY}],
        },
        {"type": "web_search", "external_web_access": False},
    ],
    "reasoning": {"effort": "medium", "summary": "auto"},
    "text": {"verbosity": "low"},
    "include": ["reasoning.encrypted_content"],
    "client_metadata": {"turn_id": "1"},
    "store": False,
}


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def server(cache_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    model = agents.save_reciter(folder / "model", REPLIES)
    flags = "--served-model-name=m", "--api-key=unused", "--max-model-len=4096"
    server = Server(model, cache_dir, folder / "log", *flags, faults={"step_s": 0.002})
    server.http.headers["x-api-key"] = "unused"
    yield from server.as_fixture()


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client.messages


@pytest.fixture(params=["plain", "streamed"])
def ask(request, claude):
    def create(*messages, **fields):
        fields = {"model": "m", "max_tokens": 200, "messages": messages} | fields
        if request.param == "plain":
            return claude.create(**fields)
        with claude.stream(**fields) as stream:
            return stream.get_final_message()

    return create


def chat_tokens(server, messages, **fields):
    return server.http.post("/tokenize", json={"messages": messages} | fields).json()["count"]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_messages_think_call_a_tool_and_use_its_result(ask):
    question = user("What is the WEATHER?")
    first = ask(question, tools=[WEATHER], thinking=THINKING)
    thought, text, use = first.content
    assert (thought.thinking, text.text) == (THOUGHT, "Let me look.")
    assert (use.name, use.input, first.stop_reason) == ("weather", {"city": "Tromsø"}, "tool_use")
    assert thought.signature

    result = user([{"type": "tool_result", "tool_use_id": use.id, "content": "SUNNY"}])
    history = question, {"role": "assistant", "content": first.content}, result
    second = ask(*history, tools=[WEATHER], thinking=THINKING)
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    assert second.usage.cache_read_input_tokens > prompt_tokens(first) - 64


def test_the_sdks_tool_runner_goes_on_without_a_stored_thread(server):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather now."""
        return "SUNNY"

    with anthropic.Anthropic(base_url=server.url, api_key="unused") as client:
        first, second = client.beta.messages.tool_runner(
            model="m",
            max_tokens=200,
            messages=[user("WEATHER")],
            tools=[weather],
            thinking=THINKING,
        )
    assert second.content[0].text == ANSWER
    assert prompt_tokens(second) > prompt_tokens(first)


def test_messages_say_why_they_stopped(ask):
    stopped = ask(user("SUNNY"), stop_sequences=["never", " HALT"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " HALT")
    assert stopped.content[0].text == "It is sunny."
    cut = ask(user("SUNNY"), max_tokens=2)
    assert (cut.stop_reason, cut.stop_sequence, cut.usage.output_tokens) == ("max_tokens", None, 2)


def test_a_call_that_was_cut_is_not_completed_and_can_be_sent_back(claude):
    fields = {"model": "m", "tools": [WEATHER], "thinking": THINKING}
    question = user("WEATHER")
    whole = claude.create(messages=[question], max_tokens=200, **fields).usage.output_tokens
    cut = claude.create(messages=[question], max_tokens=whole - 5, **fields)
    assert (cut.stop_reason, list(cut.content[-1].input)) == ("max_tokens", ["INVALID_JSON"])
    history = [question, {"role": "assistant", "content": cut.content}, user("SUNNY")]
    assert claude.create(messages=history, max_tokens=200, **fields).content[0].text == ANSWER


def test_messages_make_the_same_prompt_as_chat(server, claude, ask):
    def text(words, **extra):
        return {"type": "text", "text": words} | extra

    document = {"type": "document", "source": {"type": "text", "data": "Notes"}}
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
    failure = {"tool_use_id": "toolu_1", "content": [text("no city")], "is_error": True}
    messages = [
        user([document, text("Go on")]),
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, use]},
        user([{"type": "tool_result"} | failure, text("Again")]),
    ]
    fields = {
        "system": [
            text("x-anthropic-billing-header: cch=12345"),
            text("Be brief.", cache_control={"type": "ephemeral"}),
        ],
        "tools": [WEATHER, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": THINKING,
    }
    called = {"id": "toolu_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    as_chat = [
        {"role": "system", "content": "Be brief."},
        user("Notes\nGo on"),
        {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Error: no city"},
        user("Again"),
    ]
    expected = chat_tokens(server, as_chat, tools=[CHAT_WEATHER])
    assert claude.count_tokens(model="m", messages=messages, **fields).input_tokens == expected
    assert prompt_tokens(ask(*messages, **fields)) == expected


def test_messages_think_only_if_asked_and_continue_a_last_assistant_turn(server, claude):
    def count(*messages, **fields):
        return claude.count_tokens(model="m", messages=messages, **fields).input_tokens

    hello, begun = user("Hello"), {"role": "assistant", "content": "Well"}
    switch_off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert count(hello) == chat_tokens(server, [hello], **switch_off)
    assert (
        count(hello, thinking={"type": "adaptive"}) == chat_tokens(server, [hello]) < count(hello)
    )
    continued = chat_tokens(server, [hello, begun], continue_final_message=True, **switch_off)
    assert count(hello, begun) == continued
    assert count(user("a" * 5000)) > 5000  # past the context


def test_messages_force_a_tool_or_a_schema(ask):
    schema = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    schema["additionalProperties"] = False
    tools = [WEATHER | {"name": "other"}, WEATHER | {"input_schema": schema}]
    forced = ask(user("a"), tools=tools, tool_choice={"type": "tool", "name": "weather"})
    assert [(use.name, use.input) for use in forced.content] == [("weather", {"city": "Oslo"})]
    only_one = {"type": "any", "disable_parallel_tool_use": True}
    assert [use.type for use in ask(user("a"), tools=tools[1:], tool_choice=only_one).content] == [
        "tool_use"
    ]
    shaped = ask(user("a"), output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(shaped.content[0].text) == {"city": "Oslo"}


def test_every_messages_event_is_well_formed(server):
    body = {"messages": [user("WEATHER")], "tools": [WEATHER], "thinking": THINKING}
    anthropic.types.Message.model_validate(server.http.post("/v1/messages", json=body).json())
    reply = server.http.post("/v1/messages", json=body | {"stream": True})
    events = events_of(reply)
    names = [line[7:] for line in reply.iter_lines() if line.startswith("event: ")]
    assert names == [event["type"] for event in events]
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    assert [name for name in names if name != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 3,
        "message_delta",
        "message_stop",
    ]


def test_messages_fail_in_anthropics_shape(server, ask):
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    image = {"type": "image", "source": {"type": "base64", "data": ""}}
    any_json = {"type": "json_schema", "schema": {}}
    for content, fields, status, kind, cause in [
        (
            "a",
            {"extra_headers": {"authorization": "no", "x-api-key": "no"}},
            401,
            "authentication_error",
            "API key",
        ),
        ("a", {"model": "other"}, 404, "not_found_error", "not served"),
        ("a" * 5000, {}, 400, "invalid_request_error", "prompt is too long"),
        (
            "a",
            {"stop_sequences": ["a"], "output_config": {"format": any_json}},
            400,
            "invalid_request_error",
            "stop_sequences cannot go with output_config.format",
        ),
        ([image], {}, 400, "invalid_request_error", "text only"),
        (
            "a",
            {"tools": [hosted], "tool_choice": {"type": "tool", "name": "web_search"}},
            400,
            "invalid_request_error",
            "hosted tool",
        ),
    ]:
        with pytest.raises(anthropic.APIStatusError, match=cause) as caught:
            ask(user(content), **fields)
        error = caught.value
        assert (error.status_code, error.body["type"]) == (status, "error")
        assert (error.body["error"]["type"], bool(error.request_id)) == (kind, True)


def test_the_anthropic_sdk_raises_for_a_cut_stream(server, claude):
    fields = {"model": "m", "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
    stream = claude.create(messages=[user("a")], stream=True, **fields)
    server.worker.kill()
    with pytest.raises(anthropic.APIStatusError, match="worker failed"):
        list(stream)
    server.wait_ready()


def respond(server, stream, items, **fields):
    body = CODEX | {"input": items, "stream": stream} | fields
    reply = server.http.post("/v1/responses", json=body)
    assert reply.status_code == 200, reply.text
    events = events_of(reply)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    response = events[-1]["response"] if stream else reply.json()
    Response.model_validate(response)
    if stream:
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == response["output"]
    return response, events


def deltas(events, name):
    return [event["delta"] for event in events if event["type"] == f"response.{name}.delta"]


@pytest.mark.parametrize("stream", [False, True])
def test_responses_call_custom_and_namespaced_tools(server, stream):
    first, events = respond(server, stream, [user("EDIT")])
    patch, route = first["output"]
    assert (patch["type"], patch["name"], patch["input"]) == (
        "custom_tool_call",
        "apply_patch",
        PATCH,
    )
    assert (route["type"], route["namespace"], route["name"]) == ("function_call", "maps", "route")
    assert "".join(deltas(events, "custom_tool_call_input")) == PATCH * stream

    results = [
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done"},
        {"type": "function_call_output", "call_id": route["call_id"], "output": "SUNNY"},
    ]
    second, _ = respond(server, stream, [user("EDIT"), patch, route, *results])
    assert second["output"][0]["content"][0]["text"] == ANSWER
    calls = [
        {"function": {"name": "apply_patch", "arguments": json.dumps({"input": PATCH})}},
        {"function": {"name": "maps__route", "arguments": route["arguments"]}},
    ]
    answers = [{"role": "tool", "content": result["output"]} for result in results]
    history = [user("EDIT"), {"role": "assistant", "tool_calls": calls}, *answers]
    added, expected = (
        second["usage"]["input_tokens"] - first["usage"]["input_tokens"],
        chat_tokens(server, history) - chat_tokens(server, history[:1]),
    )
    assert added == expected


@pytest.mark.parametrize("summary", [None, "auto"])
def test_responses_give_the_thought_as_a_summary_if_asked(server, summary):
    response, events = respond(server, True, "WEATHER", reasoning={"summary": summary})
    thought = response["output"][0]
    assert [part["text"] for part in thought["content"]] == [THOUGHT]
    assert [part["text"] for part in thought["summary"]] == [THOUGHT] * bool(summary)
    streamed = deltas(events, "reasoning_summary_text" if summary else "reasoning_text")
    assert "".join(streamed) == THOUGHT
    usage = response["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]


def test_responses_offer_the_model_only_what_it_may_call(server):
    def prompt_size(items="a", **fields):
        return respond(server, False, items, **fields)[0]["usage"]["input_tokens"]

    weather, *_, hosted = CODEX["tools"]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [weather]}
    added = {"type": "additional_tools", "role": "developer", "tools": [weather]}
    assert prompt_size(tools=[hosted]) == prompt_size(tools=[])
    assert prompt_size(tool_choice=allowed) == prompt_size(tools=[weather]) < prompt_size()
    assert prompt_size([added, user("a")], tools=[]) == prompt_size(tools=[weather])
    for choice, kind in [
        ({"type": "custom", "name": "apply_patch"}, "custom_tool_call"),
        ({"type": "function", "name": "route"}, "function_call"),
    ]:
        fields = {"tool_choice": choice, "max_output_tokens": 100, "reasoning": {"effort": "none"}}
        response, _ = respond(server, False, "a", **fields)
        assert [(item["type"], item["name"]) for item in response["output"]] == [
            (kind, choice["name"])
        ]


@given(st.text(), st.booleans(), st.sampled_from(["input", "patch"]), st.integers(1, 9))
def test_a_custom_tools_text_is_the_same_in_any_fragments(text, is_ascii, key, size):
    arguments, reader = json.dumps({key: text}, ensure_ascii=is_ascii), CustomInput()
    given = "".join(reader.feed(arguments[n : n + size]) for n in range(0, len(arguments), size))
    assert given == (text if key == "input" else "")
    assert reader.finish(arguments) == (text, text[len(given) :])
