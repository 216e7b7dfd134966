"""Bad input gets a 4xx that names the field, and leaves the server well."""

import json
import os
import subprocess
import sys

import pytest

from octavo.gateway import limits
from support import models
from support.servers import Server

C, H, R = "/v1/completions", "/v1/chat/completions", "/v1/responses"
GOOD = {C: {"prompt": "a"}, H: {"messages": [{"role": "user", "content": "a"}]}, R: {"input": "a"}}
TOOL = {"type": "function", "function": {"name": "f"}}
JSON = {"content-type": "application/json"}


def schema(value, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value} | more}}


@pytest.fixture(scope="module")
def server(tiny, cache_dir, tmp_path_factory):
    server = Server(
        tiny(), cache_dir, tmp_path_factory.mktemp("bad") / "log", "--served-model-name=tiny"
    )
    try:
        yield server.wait_ready()
        assert server.complete().status_code == 200
    finally:
        server.close()
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (C, {"prompt": None}, "prompt"),
        (C, {"prompt": []}, "prompt"),
        (C, {"prompt": [[]]}, "prompt.0"),
        (C, {"prompt": [1, "a"]}, "prompt.1"),
        (C, {"prompt": [300]}, "prompt"),
        (C, {"prompt": [-1]}, "prompt"),
        (C, {"prompt": [2**70]}, "prompt"),
        (C, {"prompt": "", "add_special_tokens": False}, "prompt"),
        (C, {"prompt": "a" * 20_000}, "prompt"),
        (C, {"prompt": ["a"] * 200, "n": 2}, "n"),
        (C, {"temperature": -1}, "temperature"),
        (C, {"temperature": "hot"}, "temperature"),
        (C, {"max_tokens": 0}, "max_tokens"),
        (C, {"min_tokens": 17}, "min_tokens"),
        (C, {"n": limits.CHOICES + 1}, "n"),
        (C, {"seed": 2**64}, "seed"),
        (C, {"logprobs": 21}, "logprobs"),
        (C, {"stop": ["a"] * 65}, "stop"),
        (C, {"stop": "a" * 2000}, "stop"),
        (C, {"stop_token_ids": [300]}, "stop_token_ids"),
        (C, {"logit_bias": {"300": 1}}, "logit_bias"),
        (C, {"logit_bias": {"a": 1}}, "logit_bias.a"),
        (C, {"best_of": 2}, "best_of"),
        (C, {"suffix": "end"}, "suffix"),
        (C, {"use_beam_search": True}, "use_beam_search"),
        (C, {"structured_outputs": {"regex": "("}}, "structured_outputs"),
        (C, {"structured_outputs": {"grammar": "start: nothing"}}, "structured_outputs"),
        (C, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        (C, {"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        (C, {"structured_outputs": {"regex": "a"}, "stop": "a"}, "stop"),
        (C, {"structured_outputs": {"json": "[" * 5000}}, "structured_outputs"),
        (H, {"messages": []}, "messages"),
        (H, {"messages": [{"role": "king", "content": "a"}]}, "messages.0.role"),
        (
            H,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content.0.type",
        ),
        (H, {"top_logprobs": 2}, "top_logprobs"),
        (H, {"tool_choice": "required"}, "tool_choice"),
        (
            H,
            {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}},
            "tool_choice",
        ),
        (H, {"tools": [TOOL, TOOL]}, "tools"),
        (H, {"response_format": {"type": "json_schema"}}, "response_format"),
        (H, schema({"type": "array", "uniqueItems": True}, strict=True), "response_format"),
        (H, schema({"$ref": "#/$defs/missing"}), "response_format"),
        (H, schema({"const": "a" * limits.GRAMMAR_CHARACTERS}), "response_format"),
        (R, {"tools": [{"type": "functoin", "name": "f"}]}, "tools.0.type"),
        (
            R,
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice",
        ),
        (R, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        (R, {"input": "a" * 600}, "input"),
        (R, {"input": [{"type": "item_reference", "id": "a"}]}, "input.0.type"),
    ],
)
def test_the_field_is_named(server, path, fields, param):
    for stream in False, True:
        reply = server.http.post(path, json=GOOD[path] | fields | {"stream": stream})
        error = reply.json()["error"]
        assert (reply.status_code, error["type"], error["param"]) == (
            400,
            "invalid_request_error",
            param,
        )


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b"[]", 400, "The body"),
        (b"null", 400, "The body"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', 400, "not valid JSON"),
        (b"[" * 100 + b"]" * 100, 400, "nested"),
        (b"[" * 100_000, 400, "nested"),
        (b"[" + b"1," * limits.JSON_VALUES + b"1]", 413, "values"),
        (json.dumps(dict.fromkeys(range(limits.OBJECT_KEYS + 1))).encode(), 413, "in one object"),
        (json.dumps([{"a": 1}] * (limits.JSON_KEYS + 1)).encode(), 413, "keys"),
        (b" " * (limits.BODY_BYTES + 1), 413, "MiB"),
        ([b" " * limits.BODY_BYTES, b" "], 413, "MiB"),
    ],
    ids=range(13),
)
def test_bad_bodies(server, body, status, cause):
    reply = server.http.post(
        C, content=body if isinstance(body, bytes) else iter(body), headers=JSON
    )
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]


def test_a_body_saved_with_a_byte_order_mark_works_but_a_form_does_not(server):
    body = json.dumps(GOOD[C])
    assert server.http.post(C, content=body.encode("utf-8-sig"), headers=JSON).status_code == 200
    assert "Content-Type" in server.http.post(C, content=body).json()["error"]["message"]


def test_a_grammar_that_only_the_worker_can_fault_is_still_a_400(server):
    reply = server.complete(structured_outputs={"grammar": "start: <no_such_token>"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_token_that_the_model_lacks_is_refused(serve, tmp_path):
    """Gemma 3's tokenizer has one more token than its text models."""
    model = models.save(models.build("llama", vocab_size=258), tmp_path / "short", ["<image>"])
    (model / "chat_template.jinja").write_text("{{ '<image>' if picture }}" + models.TEMPLATE)
    server = serve(model=model)
    assert server.chat("<image>", max_tokens=1).status_code == 200  # a user's text is plain
    assert server.chat(chat_template_kwargs={"picture": 1}).json()["error"]["param"] == "messages"
    assert server.complete(prompt="<image>").json()["error"]["param"] == "prompt"
    assert (
        server.complete(structured_outputs={"choice": ["yes"]}).json()["choices"][0]["text"]
        == "yes"
    )


def test_bos_is_not_doubled(server):
    assert server.chat("a", max_tokens=1).json()["usage"]["prompt_tokens"] == 1 + len(
        "user: a\nassistant:"
    )
    assert server.complete(prompt="a").json()["usage"]["prompt_tokens"] == 2
    assert server.complete(prompt=[5]).json()["usage"]["prompt_tokens"] == 1


def test_the_usual_limit_is_cut_to_the_context(server):
    reply = server.complete(prompt=[5] * 510, ignore_eos=True).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server, tmp_path):
    options = ["--checks=not_a_server_error", "--max-examples=25", "--seed=1", "--phases=fuzzing"]
    command = [
        f"{os.path.dirname(sys.executable)}/schemathesis",
        "run",
        f"{server.url}/openapi.json",
    ]
    done = subprocess.run([*command, *options], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-3000:]
