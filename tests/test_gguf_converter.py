"""GGUF files from llama.cpp's own converter, and its tests of tokenizers."""

import json

import numpy as np
import pytest
import torch

from octavo.models.formats.gguf.file import GgufFile
from octavo.models.formats.gguf.tensors import original_tensors
from octavo.models.formats.gguf.vocabulary import Vocabulary
from octavo.models.locate import locate
from support import llama_cpp, models
from support.executors import error_bound, logits_of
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


def assert_scores_as(model, file, backend_for):
    model.set_attn_implementation("eager")  # the others have no soft cap
    expected = model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    got = logits_of(backend_for(file, **EXACT).executor, TOKENS)
    assert models.relative_error(got, expected) < error_bound("bf16", "bf16")


@pytest.mark.parametrize("family", models.CPU_FAMILIES)
def test_each_family_scores_as_its_source(family, convert, tmp_path, backend_for, open_model):
    source, target = tmp_path / "source", tmp_path / "gguf"
    models.save(model := models.build(family, **AS_PUBLISHED.get(family, {})), source)
    sampling = {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    (source / "generation_config.json").write_text(json.dumps(sampling))
    if family == "granite4":  # as published, since the converter knows no other names
        config = source / "config.json"
        config.write_text(config.read_text().replace("full_attention", "attention"))
    target.mkdir()
    convert(source, "--outtype=f32", f"--outfile={target}/a.gguf", *FLAGS.get(family, []))

    assert_scores_as(model, target, backend_for)
    description = open_model(target).description
    assert description.chat_templates == {"default": TEMPLATE}
    assert description.sampling_defaults == sampling
    assert (description.context_tokens, description.eos_token_ids[0]) == (512, models.EOS)


@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss"])
def test_codes_are_rearranged_as_floats_are(family, convert, tiny, tmp_path, backend_for):
    convert(tiny(family), "--outtype=q8_0", f"--outfile={tmp_path}/a.gguf", *FLAGS.get(family, []))
    tensors = original_tensors(GgufFile(locate(str(tmp_path), None)))
    module = {"qwen3_5": "linear_attn.out_proj", "gpt_oss": "mlp.experts.1.gate_up_proj"}[family]
    assert tensors.read(f"model.layers.0.{module}.weight").bits == 8
    got = logits_of(backend_for(tmp_path, kv_cache_dtype="bf16").executor, TOKENS)
    errors = models.row_errors(got, models.expected_logits(tiny(family), TOKENS))
    assert np.median(errors) < error_bound("int8", "bf16")


def test_qwen3_vl_scores_as_its_source(convert, tmp_path, backend_for):
    source = models.save(model := build_wrapped("qwen3_vl"), tmp_path / "source")
    convert(source, "--outtype=f32", f"--outfile={tmp_path}/a.gguf")
    assert_scores_as(model, tmp_path / "a.gguf", backend_for)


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
