"""`pytest -m gaudi`: calibrate, serve in FP8, compare with bf16 and stop, on a real card.

GAUDI_TEST_MODEL and GAUDI_TEST_CARDS choose the model and the tensor parallel size.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from octavo.quality.texts import sample_text
from support import models, plugin
from support.servers import is_gone, wait_for

MODEL = os.environ.get("GAUDI_TEST_MODEL", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
FLAGS = f"--tensor-parallel-size={os.environ.get('GAUDI_TEST_CARDS', 1)}", "--max-model-len=2048"

pytestmark = [*plugin.ON_A_CARD, pytest.mark.timeout(3 * 3600)]


def predictions_of(serve, *flags):
    """The likeliest next token, with its log-probability, at points of a text. Then it stops."""
    server = serve("--backend=hpu", "--gaudi-skip-warmup", *FLAGS, *flags, model=MODEL, wait=False)
    wait_for(lambda: server.status() == 200, 3600)
    server.http.timeout = 1800  # early requests compile
    answer = server.chat("What is the capital of France?", max_tokens=32).json()
    assert "Paris" in answer["choices"][0]["message"]["content"]
    words = sample_text().split(" ")
    prompts = [" ".join(words[:count]) for count in range(20, len(words), 4)]
    replies = (server.complete(prompt=text, max_tokens=1, logprobs=1).json() for text in prompts)
    scores = [reply["choices"][0]["logprobs"] for reply in replies]

    processes = [server.worker, *server.worker.children(recursive=True)]
    server.process.terminate()
    assert server.process.wait(120) == 0
    assert all(map(is_gone, processes))
    assert server.log.count("The executor has shut down") == 1
    tokens = np.array([score["tokens"][0] for score in scores])
    return tokens, np.array([score["token_logprobs"][0] for score in scores]), server.log


def test_calibrated_fp8_serving_stays_close_to_bf16(serve, cache_dir, tmp_path, monkeypatch):
    monkeypatch.delenv("QUANT_CONFIG", raising=False)
    text = models.PROSE
    records = [{"text": text[start : start + 600]} for start in range(0, len(text), 600)]
    records += [{"question": f"Explain this: {record['text']}"} for record in records]
    (data := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    command = [sys.executable, "-m", "octavo", "calibrate", MODEL, f"--data={data}", *FLAGS]
    command += [f"--output={tmp_path / 'calibration'}", f"--cache-dir={cache_dir}"]
    config = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    config = Path(config.splitlines()[-1])

    expected, expected_scores, bf16_log = predictions_of(serve)
    tokens, scores, fp8_log = predictions_of(serve, f"--quant-config={config}")
    assert "Weights: bf16" in bf16_log
    assert "KV cache: fp8_inc" in fp8_log
    assert list(config.parent.glob("*/*_MAXABS_HW_*.npz")), "INC saved no scales"
    same = tokens == expected
    drift = np.abs(scores - expected_scores)[same].mean()
    print(f"Top token agrees at {same.mean():.1%} of {len(same)} points; drift {drift:.4f} nats")
    assert same.mean() > 0.75
    assert 0 < drift < 0.25
