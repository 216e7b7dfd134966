"""An error names its real cause."""

import pytest

from octavo.diagnostics.errors import BadRequest
from octavo.gateway.api.chat import ChatRequest
from octavo.gateway.api.completions import CompletionRequest
from octavo.gateway.api.responses_input import ResponsesRequest
from octavo.gateway.api.tokens import TokenizeChat, TokenizeText
from octavo.gateway.api.validation import validate

HELLO = {"role": "user", "content": "a"}
COMPLETE = [CompletionRequest], {"prompt": "a"}
CHAT = [ChatRequest], {"messages": [HELLO]}
RESPOND = [ResponsesRequest], {"input": "a"}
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
