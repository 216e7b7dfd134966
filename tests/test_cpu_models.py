"""The `cpu` back end on each family and kind of checkpoint."""

import json
import shutil

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from octavo.diagnostics.errors import OctavoError, UnsupportedModel
from octavo.models.families import FAMILIES
from support import models
from support.executors import CPU_FORMATS, error_bound, logits_of
from support.models import TOKENS, expected_logits, relative_error, row_errors

EXACT = {"backend": "cpu", "weights": "bf16", "kv_cache_dtype": "bf16"}


def edit_config(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_every_family_has_a_tiny_config():
    assert {models.TINY[name][0] for name in models.CPU_FAMILIES} == set(FAMILIES) - {
        "qwen3_vl_text"
    }


@pytest.mark.parametrize("family", models.CPU_FAMILIES)
def test_each_family_matches_transformers(family, tiny, backend_for):
    got = logits_of(backend_for(tiny(family), **EXACT).executor, TOKENS)
    assert relative_error(got, expected_logits(tiny(family), TOKENS)) < error_bound("bf16", "bf16")


@pytest.mark.slow
@pytest.mark.parametrize("family", models.CPU_FAMILIES)
def test_each_family_matches_transformers_in_every_format_past_1000_tokens(
    family, tiny, backend_for
):
    tokens = np.random.default_rng(1).integers(0, 256, 1200).tolist()
    expected = expected_logits(tiny(family), tokens)
    for weights, cache in CPU_FORMATS:
        options = {"weights": weights, "kv_cache_dtype": cache, "kv_cache_size": "32MiB"}
        got = logits_of(backend_for(tiny(family), backend="cpu", **options).executor, tokens)
        for part in slice(150), slice(1000, None):
            error = relative_error(got[part], expected[part])
            assert error < error_bound(weights, cache), (weights, cache, part)


def test_a_short_context_gets_longropes_short_factors(tiny, backend_for):
    folder, tokens = tiny("phi3_longrope"), TOKENS[:128]
    short, long = (
        logits_of(backend_for(folder, max_model_len=length, **EXACT).executor, tokens)
        for length in (128, 129)
    )
    expected = expected_logits(folder, tokens)
    assert (
        relative_error(short, expected)
        < error_bound("bf16", "bf16")
        < relative_error(long, expected)
    )


@pytest.mark.parametrize("family", models.MOE_FAMILIES)
def test_random_routers_match_transformers_apart_from_near_ties(family, tmp_path, backend_for):
    models.save(models.build(family, has_ties=True), tmp_path)
    got = logits_of(backend_for(tmp_path, **EXACT).executor, TOKENS)
    errors = row_errors(got, expected_logits(tmp_path, TOKENS))
    assert np.median(errors) < error_bound("bf16", "bf16")


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_that_were_saved_stacked_give_the_same_bits(family, tiny, tmp_path, backend_for):
    models.save(family, tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(tmp_path / "model.safetensors")
    published, stacked = (
        logits_of(backend_for(folder, **EXACT).executor, TOKENS)
        for folder in (tiny(family), tmp_path)
    )
    assert np.array_equal(published, stacked)


def test_an_expert_that_no_row_chooses_is_never_read(tmp_path, backend_for):
    """Its weights are NaN, and a large first channel keeps every token away from it."""
    model = models.build("mixtral", has_ties=True, num_hidden_layers=1)
    model.model.embed_tokens.weight[:, 0] = 8
    moe = model.model.layers[0].mlp
    moe.gate.weight[2, 0] = -64
    expected = expected_logits(models.save(model, tmp_path / "whole"), TOKENS)
    moe.experts.gate_up_proj[2] = moe.experts.down_proj[2] = np.nan
    got = logits_of(backend_for(models.save(model, tmp_path / "nan"), **EXACT).executor, TOKENS)
    assert np.median(row_errors(got, expected)) < error_bound("bf16", "bf16")


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3"])
@pytest.mark.parametrize(("threads", "chunk"), [(1, 190), (5, 7)], ids=["whole", "split"])
def test_attention_past_512_tokens_matches_transformers(family, threads, chunk, tiny, backend_for):
    """There its softmax has several segments, which few rows and many threads take apart."""
    tokens = np.random.default_rng(1).integers(0, 256, 1600).tolist()
    expected = expected_logits(tiny(family), tokens)[512:]
    for cache in "bf16", "fp8_e4m3", "fp8_e5m2", "int8":
        options = {"kv_cache_dtype": cache, "threads": threads, "kv_cache_size": "32MiB"}
        got = logits_of(
            backend_for(tiny(family), weights="bf16", **options).executor, tokens, chunk
        )
        assert relative_error(got[512:], expected) < error_bound("bf16", cache), cache


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("model."),
        lambda name: name.replace("model.embed_tokens", "lm_head"),
    ],
    ids=["saved without its head", "tied, and stored as the head"],
)
def test_other_names_that_transformers_loads(rename, tiny, tmp_path, backend_for):
    tensors = load_file(edit_config(tiny(), tmp_path) / "model.safetensors")
    tensors = {rename(name): tensor for name, tensor in tensors.items()}
    save_file(
        tensors | {"v_head.summary.weight": torch.ones(1, 128)}, tmp_path / "model.safetensors"
    )
    got, expected = (
        logits_of(backend_for(x, **EXACT).executor, TOKENS) for x in (tmp_path, tiny())
    )
    assert np.array_equal(got, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_sharded_checkpoints_of_each_type(dtype, tmp_path, backend_for):
    models.save(models.build("llama").to(dtype), tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    for weights, cache in CPU_FORMATS:
        got = logits_of(
            backend_for(tmp_path, weights=weights, kv_cache_dtype=cache).executor, TOKENS
        )
        assert relative_error(got, expected_logits(tmp_path, TOKENS)) < error_bound(weights, cache)


@pytest.mark.parametrize("cache", ["fp8_e5m2", "fp8_e4m3", "int8", "bf16"])
def test_values_past_a_formats_range_stay_finite(cache, tmp_path, backend_for):
    model = models.build("llama")
    model.model.layers[0].self_attn.v_proj.weight *= 2**20
    model.model.layers[0].self_attn.o_proj.weight /= 2**20
    models.save(model, tmp_path)
    got = logits_of(backend_for(tmp_path, weights="bf16", kv_cache_dtype=cache).executor, TOKENS)
    assert np.isfinite(got).all()
    if cache != "fp8_e5m2":  # which saturates; the others have the range
        assert relative_error(got, expected_logits(tmp_path, TOKENS)) < error_bound("bf16", cache)


def test_e4m3_holds_nearly_twice_the_tokens(tiny, backend_for):
    fp8, bf16 = (
        backend_for(tiny(), kv_cache_dtype=cache, kv_cache_size="8MiB").executor.block_count
        for cache in ("fp8", "bf16")
    )
    assert fp8 / bf16 >= 1.85


@pytest.mark.parametrize(
    ("bias", "remedy"), [(400, "the int8 cache: KL"), (4000, "the int8 cache (layers [1] in bf16)")]
)
def test_key_outliers_ruin_an_fp8_cache_but_not_the_default(
    bias, remedy, tmp_path, backend_for, caplog
):
    """As in Qwen2: one layer's keys have a huge bias in their slowest channels."""
    model = models.build(
        "qwen2", num_hidden_layers=4, hidden_size=256, rope_parameters={"rope_theta": 1e6}
    )
    model.model.layers[1].self_attn.k_proj.bias[[31, 63, 95, 127]] = bias
    models.save(model, tmp_path)
    expected = expected_logits(tmp_path, TOKENS)

    def cost(cache):
        caplog.set_level("INFO", "octavo")
        executor = backend_for(tmp_path, weights="bf16", kv_cache_dtype=cache).executor
        return models.kl(logits_of(executor, TOKENS), expected)

    assert cost("fp8_e4m3") > 0.015
    assert "Measured cost of bf16 weights and the fp8_e4m3 cache: KL 0." in caplog.text
    assert cost("auto") < 0.005
    assert remedy in caplog.text


def test_weights_that_int8_would_harm_stay_in_bf16(tmp_path, backend_for, caplog):
    """One layer's output is the small difference of large, nearly equal terms."""
    model = models.build("llama", num_hidden_layers=4)
    mlp = model.model.layers[2].mlp
    for matrix in mlp.gate_proj, mlp.up_proj:
        matrix.weight[100:] = matrix.weight[:100]
    mlp.down_proj.weight[:, :100] *= 64
    mlp.down_proj.weight[:, 100:] = -mlp.down_proj.weight[:, :100]
    models.save(model, tmp_path)
    caplog.set_level("INFO", "octavo")
    forced, checked = (
        logits_of(backend_for(tmp_path, weights=weights, kv_cache_dtype="bf16").executor, TOKENS)
        for weights in ("int8", "auto")
    )
    expected = expected_logits(tmp_path, TOKENS)
    assert models.kl(forced, expected) > 0.015
    assert models.kl(checked, expected) < 0.005
    assert "int8 weights (layers [2] in bf16)" in caplog.text


@pytest.mark.parametrize("strategy", ["tensor", "channel", "block"])
def test_fp8_checkpoints(strategy, tmp_path, backend_for):
    model = models.build("llama", intermediate_size=256)
    block = {"block_structure": [32, 64]} if strategy == "block" else {}
    arguments = ct.QuantizationArgs(num_bits=8, type="float", strategy=strategy, **block)
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=arguments)
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            tall, wide = layer.weight_scale.shape if strategy != "tensor" else (1, 1)
            peaks = (
                layer.weight.abs().unflatten(1, (wide, -1)).unflatten(0, (tall, -1)).amax((1, 3))
            )
            scales = calculate_qparams(-peaks, peaks, arguments)[0].reshape(
                layer.weight_scale.shape
            )
            layer.weight_scale.data = scales * (1 + 3 * torch.rand_like(scales))  # all distinct
    expected = (
        model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    )  # as the library simulates it
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="float-quantized")
    compressor.compress_model(model)
    compressor.update_config(models.save(model, tmp_path / "compressed"))

    tensors = load_file(tmp_path / "compressed/model.safetensors")
    assert tensors["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    native = {"quant_method": "fp8", "weight_block_size": block.get("block_structure")}
    edit_config(tmp_path / "compressed", tmp_path / "native", quantization_config=native)
    renamed = {
        name.replace("_scale", "_scale_inv" if block else "_scale"): t
        for name, t in tensors.items()
    }
    save_file(renamed, tmp_path / "native/model.safetensors")
    for name in "compressed", "native":
        got = logits_of(backend_for(tmp_path / name, **EXACT).executor, TOKENS)
        assert relative_error(got, expected) < error_bound("bf16", "bf16")


FP4_GROUPS = {"config_groups": {"all": {"weights": {"type": "float", "num_bits": 4}}}}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": {"quant_method": "compressed-tensors"} | FP4_GROUPS}, "float4"),
        ({"hidden_act": "relu"}, "relu"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "dynamic",
        ),
        ({"architectures": ["LlamaForTokenClassification"]}, "not a causal"),
        ({"num_hidden_layers": 1}, "no use for the tensor model.layers.1"),
    ],
)
def test_what_would_not_be_honoured_is_refused(changes, named, tiny, tmp_path, backend_for):
    with pytest.raises(UnsupportedModel, match=named):
        backend_for(edit_config(tiny(), tmp_path, **changes), **EXACT)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 64}, "its config implies"),
        ({"tie_word_embeddings": False}, "no tensor lm_head"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_an_error(
    changes, named, tiny, tmp_path, backend_for
):
    with pytest.raises(OctavoError, match=named):
        backend_for(edit_config(tiny(), tmp_path, **changes), **EXACT)


def test_auto_falls_to_openvino(tiny, backend_for):
    assert backend_for(tiny(), load=False).name == "cpu"
    backend = backend_for(tiny("opt"), load=False)
    assert backend.name == "openvino"
    assert "but not opt" in backend.plan.reasons["Back end"]
