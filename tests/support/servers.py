"""Real server processes on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

FAULTS = Path(__file__).parent / "faults"
VLLM_VENV = Path(__file__).parents[2] / ".venv-vllm"  # made by `make test-vllm`
PYTHON = os.environ.get("TEST_SERVER_PYTHON", sys.executable)  # set by `make test-newest`


def flags_of(settings):
    return [
        f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in settings.items()
    ]


def wait_for(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def events_of(response):
    """A stream's payloads. The last is "[DONE]", if that came."""
    data = [line[6:] for line in response.iter_lines() if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


class Server:
    def __init__(
        self,
        model,
        cache_dir,
        log_file,
        *flags,
        faults=None,
        environment=(),
        port=None,
        python=PYTHON,
    ):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = port or probe.getsockname()[1]
        self.name, self.url, self._log_file = str(model), f"http://127.0.0.1:{self.port}", log_file
        environment = os.environ | dict(environment)
        if faults is not None:
            environment |= {"PYTHONPATH": str(FAULTS), "FAULTS": json.dumps(faults)}
        needs_vllm = "--backend=vllm" in flags or "VLLM_USE_FAKE_HPU" in environment
        python = VLLM_VENV / "bin/python" if needs_vllm else python
        command = [python, "-m", "octavo", "serve", self.name, f"--port={self.port}"]
        with log_file.open("w") as log:
            self.process = subprocess.Popen(
                [*command, f"--cache-dir={cache_dir}", *flags],
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    @property
    def log(self):
        return self._log_file.read_text()

    @property
    def worker(self):
        return wait_for(psutil.Process(self.process.pid).children)[0]

    def status(self, path="/health"):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(path).status_code

    def wait_ready(self):
        wait_for(lambda: self.status() == 200, 600)
        return self

    def as_fixture(self):
        """For a fixture to `yield from`. Afterwards, fails if the server has logged a bug."""
        try:
            yield self.wait_ready()
        finally:
            self.close()
        assert "Traceback" not in self.log

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        (value,) = [
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        ]
        return value

    def wait_running(self, count):
        wait_for(lambda: self.metric("vllm:num_requests_running") == count)

    def complete(self, **body):
        return self.http.post(
            "/v1/completions", json={"prompt": "Once upon a time", "temperature": 0} | body
        )

    def chat(self, text="Tell me about rivers.", **body):
        defaults = {"messages": [{"role": "user", "content": text}], "temperature": 0}
        return self.http.post("/v1/chat/completions", json=defaults | body)

    def connect(self, receive_buffer=None, **body):
        """A raw connection that has asked for a completion, and reads only if told to."""
        payload = json.dumps({"prompt": "Once", "ignore_eos": True} | body).encode()
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
            b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(payload), payload)
        )
        return connection

    def close(self):
        self.http.close()
        self.openai.close()
        self.process.kill()  # the worker follows
        self.process.wait()
