"""A real model that was trained for tools calls one by itself, and uses its result."""

import json

import anthropic
import pytest

from support.agents import CITY
from support.servers import Server

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
NAME = {"name": "get_weather", "description": "Get the current weather in a city."}
RESULT = json.dumps({"weather": "sleet", "celsius": 17})
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture(scope="module")
def server(cache_dir, tmp_path_factory):
    server = Server(GRANITE, cache_dir, tmp_path_factory.mktemp("granite") / "log")
    yield from server.as_fixture()


def check_answer(text):
    assert "17" in text
    assert "sleet" in text.lower()


@both_ways
def test_chat(server, stream):
    def ask(*messages):
        tools = [{"type": "function", "function": NAME | {"parameters": CITY}}]
        fields = {"model": GRANITE, "messages": messages, "tools": tools, "temperature": 0}
        if not stream:
            return server.openai.chat.completions.create(**fields).choices[0]
        with server.openai.chat.completions.stream(**fields) as events:
            return events.get_final_completion().choices[0]

    first = ask(QUESTION)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    check_answer(ask(QUESTION, first.message, result).message.content)


@both_ways
def test_responses(server, stream):
    def ask(*items):
        tools = [{"type": "function", "parameters": CITY} | NAME]
        fields = {"model": GRANITE, "input": items, "tools": tools, "temperature": 0}
        if not stream:
            return server.openai.responses.create(**fields)
        with server.openai.responses.stream(**fields) as events:
            return events.get_final_response()

    (call,) = ask(QUESTION).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    check_answer(ask(QUESTION, call, result).output_text)


@both_ways
def test_messages(server, stream):
    def ask(*messages):
        fields = {"model": GRANITE, "messages": messages, "tools": [NAME | {"input_schema": CITY}]}
        fields |= {"max_tokens": 200, "extra_body": {"temperature": 0}}
        with anthropic.Anthropic(base_url=server.url, api_key="unused") as client:
            if not stream:
                return client.messages.create(**fields)
            with client.messages.stream(**fields) as events:
                return events.get_final_message()

    first = ask(QUESTION)
    (use,) = first.content
    assert (first.stop_reason, use.name, use.input) == ("tool_use", "get_weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": RESULT}
    turns = {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}
    check_answer(ask(QUESTION, *turns).content[0].text)
