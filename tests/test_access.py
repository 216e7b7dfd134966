"""Who may call the server, and what it writes down."""

import json
import shutil

import psutil
import pytest

from octavo.diagnostics.errors import OctavoError
from support import models

KEY, SECRET = "sesame-4711", "my private words"


def test_the_key_guards_everything_but_the_probes_and_stays_out_of_the_log(serve):
    server = serve("--log-format=json", environment={"OCTAVO_API_KEY": KEY})
    assert {
        c.laddr.ip
        for c in psutil.Process(server.process.pid).net_connections()
        if c.status == "LISTEN"
    } == {"127.0.0.1"}
    paths = server.http.get("/openapi.json").json()["paths"]
    for header in (
        {},
        {"authorization": "Bearer wrong"},
        {"authorization": KEY},
        {b"authorization": b"Bearer \xff"},
    ):
        replies = {
            path: server.http.request(next(iter(paths[path])), path, headers=header)
            for path in paths
        }
        assert {path for path in paths if replies[path].status_code != 401} == {
            "/health",
            "/livez",
            "/metrics",
        }

    server.http.headers["authorization"] = f"Bearer {KEY}"
    server.http.headers["x-request-id"] = "trace-1"
    assert (
        server.complete(prompt=SECRET, max_tokens=3, ignore_eos=True).headers["x-request-id"]
        == "trace-1"
    )
    server.http.headers["x-request-id"] = f'"{SECRET}"'
    assert SECRET not in server.complete(prompt=[SECRET, 1]).text
    assert server.complete(model=SECRET).status_code == 404
    assert server.complete(prompt=SECRET).status_code == 200
    assert SECRET not in server.log + server.http.get("/metrics").text
    assert KEY not in server.log
    (line,) = [
        line for line in map(json.loads, server.log.splitlines()) if line.get("id") == "trace-1"
    ]
    assert (line["outcome"], line["prompt_tokens"], line["completion_tokens"]) == ("length", 17, 3)
    assert 0 <= line["first_token_s"] <= line["total_s"]


def test_cors_is_opt_in_and_a_template_file_is_used(serve, tmp_path):
    source = "{% for m in messages %}\r\n{{ m.content }}{{ mark }}{% endfor %}\r\n"
    (tmp_path / "chat.jinja").write_bytes(source.encode("utf-8-sig"))
    flags = (
        "--allowed-origins=http://a.test, http://b.test/",
        f"--chat-template={tmp_path / 'chat.jinja'}",
    )
    server = serve(*flags, f"--api-key={KEY}")

    def allowed(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return server.http.options("/v1/completions", headers=headers).headers.get(
            "access-control-allow-origin"
        )

    assert (allowed("http://b.test"), allowed("http://c.test")) == ("http://b.test", None)
    server.http.headers["authorization"] = f"Bearer {KEY}"
    reply = server.chat("ab", chat_template_kwargs={"mark": "!"}, max_tokens=1)
    assert reply.json()["usage"]["prompt_tokens"] == 3


def test_a_base_model_has_its_own_defaults_and_no_chat(serve, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    defaults = {"do_sample": True, "top_k": 1, "eos_token_id": [models.EOS, 7]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    server = serve(model=folder)
    assert "--chat-template" in server.chat().json()["error"]["message"]
    assert (
        server.complete(temperature=None).json()["choices"] == server.complete().json()["choices"]
    )
    assert server.complete(logit_bias={"7": 100}).json()["choices"][0]["finish_reason"] == "stop"
    assert (
        "access-control-allow-origin"
        not in server.http.get("/health", headers={"origin": "http://a.test"}).headers
    )


def test_a_models_own_code_is_never_run(tiny, tmp_path, backend_for):
    folder = shutil.copytree(tiny(), tmp_path / "custom")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}})
    )
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(OctavoError, match="its own code"):
        backend_for(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_pickled_weights_are_never_loaded(backend, tiny, tmp_path, backend_for):
    folder = shutil.copytree(tiny(), tmp_path / "pickled")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(OctavoError, match="safetensors weights only"):
        backend_for(folder, backend=backend)
