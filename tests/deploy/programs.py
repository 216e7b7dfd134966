"""Other projects' programs, found on PATH and run on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import psutil
import yaml

from support.servers import wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "chart"


def find(program):
    path = shutil.which(program)
    assert path, f"{program} is not on PATH. `make test-deploy` installs it."
    return path


def run(program, *arguments, check=True, **options):
    command = [find(program), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextlib.contextmanager
def daemon(log_file, program, *arguments, ready_url, **client_options):
    """Yields a client of the program, once `ready_url` answers 200."""
    with log_file.open("w") as log:
        process = subprocess.Popen([find(program), *map(str, arguments)], stdout=log, stderr=log)
    base_url = httpx.URL(ready_url).join("/")
    client = httpx.Client(base_url=base_url, timeout=120, trust_env=False, **client_options)

    def is_ready():
        assert process.poll() is None, log_file.read_text()[-3000:]
        with contextlib.suppress(httpx.TransportError):
            return client.get(ready_url).status_code == 200

    try:
        wait_for(is_ready, 120)
        sockets = psutil.Process(process.pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        yield client
    finally:
        client.close()
        process.kill()
        process.wait()


def router(log_file, *flags, **options):
    find("vllm-router")
    port, metrics_port = free_ports(2)
    ports = f"--port={port}", f"--prometheus-port={metrics_port}"
    ready_url = f"http://127.0.0.1:{port}/health"
    return daemon(log_file, DEPLOY / "router.sh", *flags, *ports, ready_url=ready_url, **options)


def helm(*arguments, files=(), values=None, **options):
    """Helm on the chart, with the named values files and then `values`."""
    flags = [f"--values={CHART}/values-{name}.yaml" for name in files]
    text = json.dumps(values or {}, ensure_ascii=False)
    return run("helm", *arguments, CHART, *flags, "--values=-", input=text, **options)


def render(*files, release="octavo", namespace="default", **values):
    """The chart's objects, by kind."""
    text = helm("template", release, f"--namespace={namespace}", files=files, values=values).stdout
    return {item["kind"]: item for item in yaml.safe_load_all(text) if item}
