"""The retrieval pipelines of docs/clients.md, with the real embedder and reranker."""

import subprocess

import pytest
import yaml
from test_agents import CLIENTS, example

from support import agents
from support.servers import Server

ANSWER = "Take a warm coat."
# The last cue that is in the prompt wins, so any other note spoils the answer.
REPLIES = {
    "": "No notes came.",
    "sleet": ANSWER,
    "opera": "Music!",
    "Lima": "Sunny?",
    "Tea": "Drink up",
}
RETRIEVERS = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def server(cache_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    chat = {
        "model": str(agents.save_reciter(folder / "model", REPLIES)),
        "served_model_name": "HuggingFaceTB/SmolLM2-360M-Instruct",
    }
    (config := folder / "octavo.yaml").write_text(yaml.dump({"models": [chat, *RETRIEVERS]}))
    yield from Server(f"--config={config}", cache_dir, folder / "log", port=8000).as_fixture()


def run(code, home):
    environment = {"HOME": str(home), "DO_NOT_TRACK": "1", "LANGSMITH_TRACING": "false"}
    command = [CLIENTS / "bin/python", "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("heading", ["LangChain pipeline", "LlamaIndex pipeline"])
def test_a_pipeline_embeds_reranks_and_answers(server, tmp_path, heading):
    done = run(example(heading), tmp_path)
    assert (done.returncode, done.stdout.strip()) == (0, ANSWER), done.stderr[-3000:]
