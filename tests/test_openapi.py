"""The OpenAPI document is true of a real server, and the page's Markdown is bounded."""

import jsonschema
import pytest

from octavo.gateway import limits
from octavo.gateway.api.page.markdown import to_html
from support import reciter, servers
from support.templates import trl_template

CALL = (
    "<tool_call>\n<function=look>\n<parameter=input>\nup\n</parameter>\n</function>\n</tool_call>"
)
LOOK = {"name": "look", "parameters": {"type": "object"}}
# Added to each route's example, to bring out the optional parts of its reply.
EXTRAS = {
    "/v1/chat/completions": [
        {"tools": [{"type": "function", "function": LOOK}], "prompt_logprobs": 1},
        {"logprobs": True, "top_logprobs": 1},
    ],
    "/v1/completions": [{"logprobs": 1, "echo": True, "prompt_logprobs": 1}],
    "/v1/responses": [
        {"tools": [{"type": "function"} | LOOK], "top_logprobs": 1},
        {"tools": [{"type": "custom", "name": "look"}], "reasoning": {"summary": "auto"}},
        {"max_output_tokens": 2},
    ],
    "/v1/messages": [
        {"tools": [{"name": "look", "input_schema": {}}], "thinking": {"type": "adaptive"}}
    ],
    "/tokenize": [{"return_token_strs": True}],
}


@pytest.fixture(scope="module")
def server(cache_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("openapi")
    replies = {"": f"Hmm, well.\n</think>\n\nLet me see.\n\n{CALL}"}
    markers = ["</think>", "<think>", "<tool_call>", "</tool_call>"]
    model = reciter.save(folder / "model", replies, trl_template("qwen3_5_think"), markers, 4096)
    yield from servers.Server(model, cache_dir, folder / "log").as_fixture()


def test_each_example_works_and_each_reply_has_its_schema(server):
    document = server.http.get("/openapi.json").json()
    for schema in document["components"]["schemas"].values():
        schema["additionalProperties"] = False  # so that a field left out of a schema fails

    def check(operation, reply, status):
        assert reply.status_code == status, reply.text
        media_type = reply.headers["content-type"].partition(";")[0]
        schema = operation["responses"][str(status)]["content"][media_type]["schema"]
        value = reply.json() if media_type == "application/json" else reply.text
        jsonschema.Draft202012Validator(schema | document).validate(value)

    for path, operations in document["paths"].items():
        ((method, operation),) = operations.items()
        assert "422" not in operation["responses"]
        if operation["tags"] == ["Retrieval"]:  # test_pooling_api.py has the models for these
            continue
        if method == "get":
            check(operation, server.http.get(path.format(name=server.name)), 200)
            continue
        example = operation["requestBody"]["content"]["application/json"]["example"]
        for extra in {}, *EXTRAS.get(path, []):
            check(operation, server.http.post(path, json=example | extra), 200)
        check(operation, server.http.post(path, json=example | {"model": 1}), 400)
        check(operation, server.http.post(path, json=example | {"model": "other"}), 404)


def test_an_unknown_route_names_the_real_ones(server):
    reply = server.http.post("/chat/completions")
    message = reply.json()["error"]["message"]
    assert reply.status_code == 404
    for path, operations in server.http.get("/openapi.json").json()["paths"].items():
        assert f"{next(iter(operations)).upper()} {path}," in message
    assert "Use POST." in server.http.get("/v1/chat/completions").json()["error"]["message"]
    assert server.status("/static/..%2Fmarkdown.py") == server.status("/static/other.js") == 404


def test_markdown_that_would_take_long_is_left_as_it_is():
    assert to_html("a" * limits.MARKDOWN_CHARACTERS)
    assert to_html("a" * limits.MARKDOWN_CHARACTERS + "a") is None
    assert to_html("|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200) is None
    references = f"[a]: /{'x' * 1000}\n\n" + "[a] " * 1000
    assert len(to_html(references)) < 2 * len(references)
