"""AWQ and GPTQ checkpoints and LoRA adapters, from AutoAWQ's, AutoGPTQ's and PEFT's own code."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from support.executors import error_bound, logits_of
from support.models import FLOAT32_OPENVINO, TOKENS, relative_error

pytestmark = pytest.mark.slow

QUANTIZED = ["awq", "gptq", "gptq-act-order", "gptq-3-bits", "gptq-8-bits", "lora-on-gptq"]
ADAPTERS = ["lora", "dora", "lora-tied", "lora-new-tokens"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root, script = tmp_path_factory.mktemp("made"), Path(__file__).parent / "support/makers.py"
    done = subprocess.run([sys.executable, "-P", script, root], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return root


@pytest.mark.parametrize("name", QUANTIZED + ADAPTERS)
def test_each_scores_as_it_does_for_its_maker(name, made, backend_for):
    for weights, rounding in [("bf16", "bf16"), ("auto", "int8")][: 1 if name in ADAPTERS else 2]:
        loaded = backend_for(made / name, backend="cpu", weights=weights, kv_cache_dtype="bf16")
        error = relative_error(
            logits_of(loaded.executor, TOKENS), np.load(made / name / "logits.npy")
        )
        assert error < error_bound(rounding, "bf16"), weights


def test_an_adapter_is_merged_for_openvino_too(made, backend_for):
    got = logits_of(backend_for(made / "lora-tied", **FLOAT32_OPENVINO).executor, TOKENS)
    assert relative_error(got, np.load(made / "lora-tied/logits.npy")) < 1e-3


def test_an_adapter_brings_its_tokens_and_template(made, open_model):
    model = open_model(made / "lora-new-tokens")
    assert model.description.chat_templates == {"default": "its own"}
    assert Tokenizer.from_file(str(model.tokenizer_file)).token_to_id("<new>") == 258
