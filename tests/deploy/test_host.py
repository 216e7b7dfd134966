"""Octavo by itself on a host: under systemd, with TLS, and when its terminal closes."""

import re
import shlex
import signal
import socket
import ssl
import sys
from pathlib import Path

import httpx
import pytest
from programs import DEPLOY, daemon, free_ports, run

from octavo.diagnostics.errors import OctavoError
from octavo.gateway.tls import check_certificate
from support.servers import events_of, wait_for


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Two pairs of files: ours.crt, ours.key, other.crt and other.key. The last has a password."""
    folder = tmp_path_factory.mktemp("pem")
    for name, secrecy in {"ours": ["-nodes"], "other": ["-passout", "pass:sesame"]}.items():
        run(
            *("openssl", "req", "-x509", "-newkey", "ed25519", *secrecy, "-subj", "/CN=test"),
            *("-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt"),
        )
    return folder


def test_the_systemd_unit_is_valid_and_its_command_serves(tiny, cache_dir, tmp_path):
    (port,) = free_ports(1)
    (tmp_path / "octavo.yaml").write_text(f"model: {tiny()}\nport: {port}\n")
    (tmp_path / "octavo").mkdir()
    (tmp_path / "octavo/models").symlink_to(cache_dir)
    text = (DEPLOY / "octavo.service").read_text()
    text = text.replace("/opt/octavo/bin", str(Path(sys.executable).parent))
    (unit := tmp_path / "octavo.service").write_text(text.replace("/etc/octavo", str(tmp_path)))
    assert "octavo" not in run("systemd-analyze", "verify", unit).stderr  # a warning exits with 0

    values = dict(re.findall(r"^(\w+)=(.*)$", unit.read_text(), re.MULTILINE))
    command = shlex.split(
        f"{values['Environment']} {values['ExecStart']}".replace("%C", str(tmp_path))
    )
    ready_url = f"http://127.0.0.1:{port}/health"
    with daemon(tmp_path / "log", "env", "-i", *command, ready_url=ready_url) as client:
        assert client.post("/v1/completions", json={"prompt": "Once"}).status_code == 200


def test_tls_and_a_quiet_log(serve, pem, tmp_path):
    saved_on_windows = (pem / "ours.crt").read_text().replace("\n", "\r\n").encode("utf-8-sig")
    (tmp_path / "ours.crt").write_bytes(saved_on_windows)
    flags = f"--ssl-certfile={tmp_path}/ours.crt", f"--ssl-keyfile={pem}/ours.key"
    server = serve(*flags, "--log-level=WARNING", wait=False)
    plain, trust = server.http, ssl.create_default_context(cafile=pem / "ours.crt")
    url = server.url.replace("http", "https")
    server.http = httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=120)
    server.wait_ready()
    assert events_of(server.complete(stream=True))[-1] == "[DONE]"
    with plain, pytest.raises(httpx.TransportError):
        plain.get("/health")
    raw = socket.create_connection(("127.0.0.1", server.port))
    with trust.wrap_socket(raw, server_hostname="127.0.0.1") as connection:
        connection.sendall(b"Hello there\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 400")
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert "WARNING Refused" in server.log
    assert "INFO" not in server.log and "Traceback" not in server.log


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        (None, "ours.key", "needs --ssl-certfile"),
        ("ours.crt", None, "same file or in --ssl-keyfile"),
        ("ours.crt", "absent.key", "absent.key: No such file"),
        ("ours.key", "ours.crt", "must be a PEM certificate"),
        ("other.crt", "ours.key", "MISMATCH"),
        ("other.crt", "other.key", "has a password"),
    ],
)
def test_a_bad_certificate_is_explained(pem, certificate, key, cause):
    with pytest.raises(OctavoError, match=cause):
        check_certificate(certificate and pem / certificate, key and pem / key)


def test_a_hangup_drains_and_says_so(serve):
    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup
    server = serve("--speculation=none", faults={"step_s": 0.05}, wait=False)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    under_nohup = serve(wait=False)
    signal.signal(signal.SIGHUP, usual)

    under_nohup.wait_ready().process.send_signal(signal.SIGHUP)
    body = {"prompt": "Once", "max_tokens": 40, "ignore_eos": True, "stream": True}
    with server.wait_ready().http.stream("POST", "/v1/completions", json=body) as reply:
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "Stopping on SIGHUP" in server.log)
        server.process.send_signal(signal.SIGHUP)  # a closing terminal sends two
        assert events_of(reply)[-1] == "[DONE]"
    assert server.process.wait(60) == 0
    assert under_nohup.status() == 200
