"""The official client's helpers, against every back end."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.models import SMOL
from support.servers import events_of

QUESTION = "What is the weather in Oslo?"
ASK = {"model": SMOL, "temperature": 0, "messages": [{"role": "user", "content": QUESTION}]}
RESPOND = {"model": SMOL, "temperature": 0, "input": QUESTION}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Trip(pydantic.BaseModel):
    to: Weather
    by_air: bool


TOOL = openai.pydantic_function_tool(Weather, name="weather")
FLAT_TOOL = {"type": "function", **TOOL["function"]}


def test_the_stream_accumulator_gives_the_plain_reply(live):
    options = {"max_tokens": 12, "n": 2, "logprobs": True}
    plain = live.openai.chat.completions.create(**ASK, **options)
    with live.openai.chat.completions.stream(**ASK, **options) as stream:
        snapshot = stream.until_done().current_completion_snapshot
    assert plain._request_id
    for whole, gathered in zip(plain.choices, snapshot.choices, strict=True):
        assert gathered.message.content == whole.message.content
        assert "".join(entry.token for entry in gathered.logprobs.content) == whole.message.content


def test_parse(live):
    reply = live.openai.chat.completions.parse(**ASK, response_format=Trip)
    assert isinstance(reply.choices[0].message.parsed, Trip)


def test_a_tool_round_trip(live):
    options = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    with live.openai.chat.completions.stream(**ASK, **options) as stream:
        fragments = [
            event for event in stream if event.type == "tool_calls.function.arguments.delta"
        ]
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert len(fragments) > 1
    assert (call.type, call.function.parsed_arguments) == ("function", Weather(city="Oslo"))

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees and snowing."}
    messages = [*ASK["messages"], message, result]
    answer = live.openai.chat.completions.create(
        **ASK | {"messages": messages}, tools=[TOOL], tool_choice="none", max_tokens=60
    )
    assert "17" in answer.choices[0].message.content


def test_errors_become_the_clients_exceptions(live):
    with pytest.raises(openai.NotFoundError):
        live.openai.chat.completions.create(**ASK | {"model": "gpt-4"})
    with pytest.raises(openai.BadRequestError) as caught:
        live.openai.completions.create(model=SMOL, prompt="a", top_p=2)
    assert caught.value.param == "top_p"


def test_responses_give_the_chat_reply(live):
    expected = live.openai.chat.completions.create(**ASK, max_tokens=10).choices[0].message.content
    plain = live.openai.responses.create(**RESPOND, max_output_tokens=10)
    assert (plain.output_text, plain.status, plain.usage.output_tokens) == (
        expected,
        "incomplete",
        10,
    )
    events = list(live.openai.responses.create(**RESPOND, max_output_tokens=10, stream=True))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == expected
    assert [event.sequence_number for event in events] == list(range(len(events)))


@pytest.mark.parametrize(
    "extra", [{"top_logprobs": 1}, {"tools": [FLAT_TOOL], "tool_choice": "required"}]
)
def test_responses_have_every_required_field(live, extra):
    body = RESPOND | {"max_output_tokens": 20} | extra
    Response.model_validate(live.http.post("/v1/responses", json=body).json())
    for event in events_of(live.http.post("/v1/responses", json=body | {"stream": True})):
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)


def test_responses_stream_structured_text(live):
    with live.openai.responses.stream(
        **RESPOND, instructions="Be brief.", text_format=Trip
    ) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Trip)


def test_a_responses_tool_round_trip(live):
    forced = {"tools": [FLAT_TOOL], "tool_choice": {"type": "function", "name": "weather"}}
    with live.openai.responses.stream(**RESPOND, **forced) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": "It is 17 degrees and snowing.",
    }
    items = [{"role": "user", "content": QUESTION}, call, result]
    assert (
        "17"
        in live.openai.responses.create(
            **RESPOND | {"input": items}, max_output_tokens=60
        ).output_text
    )


@pytest.mark.parametrize(
    "state", [{"store": True}, {"previous_response_id": "resp_1"}, {"conversation": "c"}]
)
def test_stored_state_is_refused(live, state):
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        live.openai.responses.create(**RESPOND, **state)
