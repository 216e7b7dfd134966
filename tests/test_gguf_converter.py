"""GGUF files from llama.cpp's own converter, and its tests of tokenizers."""

import json

import numpy as np
import pytest

from octavo.models.formats.gguf.file import GgufFile
from octavo.models.formats.gguf.vocabulary import Vocabulary
from octavo.models.locate import locate
from support import llama_cpp, models
from support.executors import logits_of
from support.models import TEMPLATE, TOKENS
from test_wrappers import build_wrapped

pytestmark = pytest.mark.slow

SEPARATOR = "\n__ggml_vocab_test__\n"
EXACT = {"backend": "cpu", "weights": "bf16", "kv_cache_dtype": "bf16"}
MINISTRAL_ROPE = models.TINY["ministral3"][1]["rope_parameters"]
# The converter keeps only such values as published models have. It cuts Gemma's spare tokens.
AS_PUBLISHED = {
    "mistral": {"sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 256},
    "gemma3": {"vocab_size": 258, "num_hidden_layers": 7, "layer_types": None},
    "ministral3": {"rope_parameters": MINISTRAL_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "gemma4": {"vocab_size": 258, "vocab_size_per_layer_input": 258},
    "gemma4_moe": {"vocab_size": 258},
    "gemma4_unified": {"vocab_size": 258},
    "lfm2": {"conv_bias": False},
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "qwen3_moe": {"num_experts": 10},
    "qwen2_moe": {"mlp_only_layers": []},
}
FLAGS = {
    "llama2": ["--fuse-qkv"],
    "qwen3_5_moe": ["--no-mtp", "--fuse-gate-up-exps", "--fuse-qkv"],
    "qwen3_5": ["--no-mtp"],
    "qwen3_next": ["--no-mtp"],
    "qwen3": ["--split-max-tensors=10"],
}


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    with llama_cpp.converter(tmp_path_factory.mktemp("converter") / "log") as function:
        yield function


@pytest.mark.parametrize("family", models.CPU_FAMILIES)
def test_each_family_scores_as_its_source(family, convert, tmp_path, backend_for, open_model):
    folders = source, target = tmp_path / "source", tmp_path / "gguf"
    models.save(models.build(family, **AS_PUBLISHED.get(family, {})), source)
    sampling = {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    (source / "generation_config.json").write_text(json.dumps(sampling))
    if family == "granite4":  # as published, since the converter knows no other names
        config = source / "config.json"
        config.write_text(config.read_text().replace("full_attention", "attention"))
    target.mkdir()
    convert(source, "--outtype=f32", f"--outfile={target}/a.gguf", *FLAGS.get(family, []))

    expected, got = (logits_of(backend_for(x, **EXACT).executor, TOKENS) for x in folders)
    # Frequencies and norms' weights differ in their last bit, which can tip a rounding.
    assert np.median(models.row_errors(got, expected)) < 0.003
    expected, got = (open_model(folder).description for folder in folders)
    assert got.chat_templates == {"default": TEMPLATE}
    assert got.eos_token_ids[0] == models.EOS
    for field in "context_tokens", "sampling_defaults", "special_tokens":
        assert getattr(got, field) == getattr(expected, field), field


def test_qwen3_vl_scores_as_its_source(convert, tmp_path, backend_for):
    names = source, file = (
        models.save(build_wrapped("qwen3_vl"), tmp_path / "source"),
        tmp_path / "a.gguf",
    )
    convert(source, "--outtype=f32", f"--outfile={file}")
    expected, got = (logits_of(backend_for(x, **EXACT).executor, TOKENS) for x in names)
    assert np.median(models.row_errors(got, expected)) < 0.003


@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gemma-4"),
        *("gpt-2", "refact", "starcoder", "command-r", "mpt", "deepseek-coder"),
    ],
)
def test_token_ids_equal_those_of_llama_cpp(name):
    path = llama_cpp.SOURCE / f"models/ggml-vocab-{name}.gguf"
    tokenizer, _ = Vocabulary(GgufFile(locate(str(path), None))).tokenizer()
    cases = path.with_suffix(".gguf.inp").read_bytes().decode()
    texts = cases.removesuffix(SEPARATOR).split(SEPARATOR)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert ids == [*map(int, line.split())], text
        assert tokenizer.decode(ids, skip_special_tokens=False) == text
