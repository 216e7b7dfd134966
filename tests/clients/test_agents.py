"""Real agents, set up as docs/clients.md says, each call a tool and hand its result back.

`make test-clients` installs them, and runs this in a network namespace that has only loopback.
"""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from support import agents
from support.agents import call
from support.servers import Server

ROOT = Path(__file__).parents[2]
CLIENTS = ROOT / ".clients"
ANSWER = "Take a warm coat."
REPLIES = {
    "": call("weather", city="Oslo"),
    "ASK_CODEX": "<think>The file says.</think>" + call("exec_command", cmd="cat weather.txt"),
    "ASK_OPENCODE": call("read", filePath="weather.txt"),
    "Sleet": ANSWER,  # only a tool's result has this word
}


def example(heading):
    manual = (ROOT / "docs/clients.md").read_text()
    return re.search(rf"### {heading}\n.*?```\w+\n(.*?)```", manual, re.DOTALL)[1]


@pytest.fixture(scope="module")
def server(cache_dir, tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Use `make test-clients`."
    folder = tmp_path_factory.mktemp("clients")
    model = agents.save_reciter(folder / "model", REPLIES)
    server = Server(model, cache_dir, folder / "log", "--served-model-name=local", port=8000)
    yield from server.as_fixture()


@pytest.fixture
def run(server, tmp_path):
    """Runs a client in a new home, and checks that it prints the answer after two turns."""
    (tmp_path / "weather.txt").write_text("Sleet, 2 degrees\n")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "DO_NOT_TRACK": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
    }

    def run(path, program, *arguments):
        before = server.log.count(f" {path} ")
        done = subprocess.run(
            [CLIENTS / program, *arguments],
            cwd=tmp_path,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (done.returncode, done.stdout.strip()) == (0, ANSWER), done.stderr[-3000:]
        assert server.log.count(f" {path} ") - before == 2

    return run


def test_codex(run, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(example("Codex CLI"))
    run("/v1/responses", "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "ASK_CODEX")


def test_opencode(run, tmp_path):
    (tmp_path / "opencode.json").write_text(example("opencode"))
    program = "node_modules/opencode-linux-x64/bin/opencode"
    run("/v1/chat/completions", program, "run", "--title=Weather", "ASK_OPENCODE")


def test_the_anthropic_sdk(run):
    run("/v1/messages", "bin/python", "-c", example("Anthropic's SDK"))


@pytest.mark.parametrize(
    ("model", "path"),
    [("OpenAIChatModel", "/v1/chat/completions"), ("OpenAIResponsesModel", "/v1/responses")],
)
def test_pydantic_ai(run, model, path):
    run(path, "bin/python", "-c", example("Pydantic AI").replace("OpenAIChatModel", model))
