"""Octavo works when it is installed as users install it, away from the checkout."""

import re
import shutil
import sys
import venv
from pathlib import Path

import pytest
from programs import daemon, free_ports, run

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(900)


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments)


def built_wheel(folder):
    pip("wheel", "--no-deps", f"--wheel-dir={folder}", ROOT)
    (wheel,) = folder.glob("octavo-*.whl")
    return wheel


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Shared, so that the dependencies are installed once."""
    venv.create(folder := tmp_path_factory.mktemp("environment"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(params=[built_wheel, git_url])
def installed(request, environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    there = f"--python={environment}"
    source = request.param(tmp_path)
    pip(there, "install", "--no-compile", f"--constraint={ROOT}/constraints.txt", source)
    yield environment
    pip(there, "uninstall", "--yes", "octavo")


def test_it_serves_with_all_its_files_and_no_torch(installed, tiny, tmp_path):
    (packages,) = installed.glob("lib/*/site-packages")
    committed = run("git", "-C", ROOT / "server", "ls-tree", "-r", "--name-only", "HEAD").stdout
    assert "octavo/cli/commands.py" in committed
    assert not [name for name in committed.splitlines() if not (packages / name).is_file()]
    assert not (packages / "torch").exists()

    (port,) = free_ports(1)
    command = installed / "bin/octavo", "serve", tiny(), f"--port={port}", "--cache-dir=cache"
    with daemon(tmp_path / "log", *command, ready_url=f"http://127.0.0.1:{port}/health") as client:
        body = {"prompt": "Once", "max_tokens": 5, "ignore_eos": True}
        assert client.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 5
        for page in "/", "/docs":
            files = re.findall(r'"(static/.+?)"', client.get(page).text)
            assert {client.get(f"/{name}").status_code for name in files} == {200}
        assert "/v1/chat/completions" in client.get("/openapi.json").json()["paths"]
        assert "<em>" in client.post("/page/markdown", json={"text": "*a*"}).json()["html"]
