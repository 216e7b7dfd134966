"""An error names its real cause, and only fields that would matter are refused."""

import logging

import pytest

from octavo.diagnostics.errors import BadRequest
from octavo.gateway.api.chat import ChatRequest
from octavo.gateway.api.completions import CompletionRequest
from octavo.gateway.api.messages_input import MessagesRequest
from octavo.gateway.api.responses_input import ResponsesRequest
from octavo.gateway.api.tokens import TokenizeChat, TokenizeText
from octavo.gateway.api.validation import validate

HELLO = {"role": "user", "content": "a"}
COMPLETE = [CompletionRequest], {"prompt": "a"}
CHAT = [ChatRequest], {"messages": [HELLO]}
RESPOND = [ResponsesRequest], {"input": "a"}
MESSAGE = [MessagesRequest], {"messages": [HELLO]}
TOKENIZE = [TokenizeText, TokenizeChat], {}


def refusal(route, fields):
    models, good = route
    with pytest.raises(BadRequest) as caught:
        validate(models, good | fields)
    return caught.value


@pytest.mark.parametrize(
    ("route", "fields", "param", "cause"),
    [
        (COMPLETE, {"stop": ["a"] * 65}, "stop", "at most 64 items, not 65"),
        (COMPLETE, {"stop": "a" * 2000}, "stop", "at most 1024 characters"),
        (COMPLETE, {"stop": 5}, "stop", "a valid string or a valid list"),
        (COMPLETE, {"prompt": []}, "prompt", "at least 1 item"),
        (COMPLETE, {"prompt": ["a", "b", 1]}, "prompt.2", "a valid string"),
        (COMPLETE, {"prompt": [[1], []]}, "prompt.1", "at least 1 item"),
        (TOKENIZE, {"messages": [HELLO] * 4097}, "messages", "at most 4096 items"),
        (TOKENIZE, {"messages": [{"content": "a"}]}, "messages.0.role", "required"),
        (TOKENIZE, {"prompt": 5}, "prompt", "a valid string"),
        (CHAT, {"tool_choice": "any"}, "tool_choice", "'auto', 'required' or 'none'"),
        (CHAT, {"tool_choice": {"type": "function"}}, "tool_choice.function", "required"),
        (CHAT, {"messages": ["a"]}, "messages.0", "an object"),
        (
            CHAT,
            {"messages": [HELLO | {"content": [{"type": "image_url", "image_url": {}}]}]},
            "messages.0.content.0.type",
            "text only",
        ),
        (RESPOND, {"input": [HELLO] * 4097}, "input", "at most 4095 items"),
        (
            RESPOND,
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
            "tools.0.name",
            "required",
        ),
        (RESPOND, {"input": [{"type": "private"}]}, "input.0.type", "one of 'message'"),
        (RESPOND, {"input": [{"role": "user", "message": "a"}]}, "input.0.content", "required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_real_cause_is_named(route, fields, param, cause):
    error = refusal(route, fields)
    assert (error.param, str(error).count(": ")) == (param, 1)
    assert cause in str(error)
    assert "private" not in str(error)


@pytest.mark.parametrize(
    ("route", "fields", "advice"),
    [
        (CHAT, {"temprature": 0}, "temprature: Did you mean `temperature`?"),
        (CHAT, {"maxTokens": 5}, "Did you mean `max_tokens`?"),
        (CHAT, {"topP": 1}, "Did you mean `top_p`?"),
        (CHAT, {"stpo": "a"}, "Did you mean `stop`?"),
        (CHAT, {"messages": None, "mesages": [HELLO]}, "Did you mean `messages`?"),
        (CHAT, {"messages": [{"role": "user", "contnet": "a"}]}, "messages.0.contnet: Did you"),
        (CHAT, {"stream_options": {"include_useage": True}}, "Did you mean `include_usage`?"),
        (CHAT, {"n_predict": 5}, "Use `max_tokens`"),
        (CHAT, {"repeat_penalty": 1.1}, "Use `repetition_penalty`"),
        (CHAT, {"n_probs": 3}, "Use `top_logprobs`"),
        (COMPLETE, {"n_probs": 3}, "Use `logprobs`"),
        (COMPLETE, {"grammar": 'root ::= "a"'}, "Use `structured_outputs.grammar`"),
        (COMPLETE, {"json_schema": {"type": "string"}}, "Use `response_format`"),
        (CHAT, {"enable_thinking": False}, "Use `reasoning_effort`"),
        (CHAT, {"functions": [{"name": "f"}]}, "Use `tools`"),
        (CHAT, {"system": "Be brief."}, "Use `messages`"),
        (CHAT, {"reasoning_budget_tokens": 9}, "Use `thinking_token_budget`"),
        (MESSAGE, {"reasoning_budget_tokens": 9}, "Use `thinking.budget_tokens`"),
        (CHAT, {"reasoning_format": "none"}, "not supported"),
        (CHAT, {"mirostat": 2}, "not supported"),
        (CHAT, {"bad_words": ["a"]}, "not supported"),
        (
            CHAT,
            {"response_format": {"type": "json_object", "schema": {"type": "object"}}},
            "response_format.schema: Use `json_schema`",
        ),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"properties": {"a": {}}}}},
            "Use `schema`",
        ),
        (COMPLETE, {"tools": [{}]}, "not supported"),
        (RESPOND, {"max_tokens": 5}, "Use `max_output_tokens`"),
        (RESPOND, {"response_format": {"type": "json_object"}}, "Use `text.format`"),
        (MESSAGE, {"stop": ["a"]}, "Use `stop_sequences`"),
        (MESSAGE, {"tools": [{"name": "f", "parameters": {"a": 1}}]}, "Use `input_schema`"),
        (TOKENIZE, {"content": "a"}, "Use `prompt`"),
        (TOKENIZE, {"prompt": "a", "messages": [HELLO]}, "messages: Use `prompt`"),
        (CHAT, dict.fromkeys(map(str, range(200)), 1), "over 128 unknown fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_would_matter_is_refused(route, fields, advice):
    assert advice in str(refusal(route, fields))


def test_all_faults_come_in_one_message():
    error = refusal(CHAT, {"temprature": 0, "typical_p": 0.5, "top_p": 2, "x_trace": 1})
    assert error.param == "temprature"
    assert str(error) == (
        "temprature: Did you mean `temperature`? typical_p: This field is not supported here. "
        "top_p: Input should be less than or equal to 1."
    )


def test_harmless_fields_are_dropped_and_logged_once(caplog):
    caplog.set_level(logging.INFO, "octavo")
    off = {"typical_p": 1.0, "mirostat": 0, "n_predict": -1, "bad_words": [], "grammar": ""}
    new = {"new\nfield": "private", "prompt_cache_retention": "24h", "cache_prompt": True}
    new |= {"promptCacheKey": "a", "speed": "fast", "reasoning_format": "auto"}
    tool = {"type": "function", "function": {"name": "f"}}
    plain = {"messages": [HELLO], "repetition_penalty": 1.1, "tools": [tool]}
    noisy = plain | off | new | {"repeat_penalty": 1.1, "tools": [tool | {"x_origin": "a"}]}
    for _ in range(2):
        assert validate([ChatRequest], noisy) == validate([ChatRequest], plain)
    logged = [record.fields["field"] for record in caplog.records]
    assert (logged.count("new\nfield"), logged.count("tools.x_origin")) == (1, 1)
    assert "private" not in str([vars(record) for record in caplog.records])


def test_no_api_ignores_a_field_that_another_honours():
    routes = COMPLETE, CHAT, RESPOND, MESSAGE
    harmless = {"store", "prediction", "modalities", "include", "truncation", "no_stop_trim"}
    harmless |= {"separate_reasoning", "stream_reasoning", "return_hidden_states"}
    harmless |= {"parallel_tool_calls"}  # where there are no tools
    names = {name for (model,), _ in routes for name in model.model_fields} - harmless
    for (model,), good in routes:
        for name in sorted(names - model.model_fields.keys()):
            assert refusal(([model], good), {name: 7}).param == name
