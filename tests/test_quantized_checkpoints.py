"""compressed-tensors' integers and MXFP4, and what can be wrong with any packed checkpoint."""

import json

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.quantization.utils import calculate_qparams
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import numpy as safetensors_numpy
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.mx_tensor import to_mx
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from octavo.diagnostics.errors import OctavoError, UnsupportedModel
from octavo.models.formats.packed import unpacked
from octavo.models.formats.quantization import Packing, check_readable, read_quantization
from octavo.models.formats.quantized import Quantized
from octavo.models.formats.safetensors import Safetensors
from octavo.models.source import SHARD_INDEX, WHOLE_WEIGHTS
from support import models
from support.executors import error_bound, logits_of
from support.models import TOKENS, relative_error

EXACT = {"backend": "cpu", "weights": "bf16", "kv_cache_dtype": "bf16"}


def announce(folder, **quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def logits(model):
    return model(torch.tensor([TOKENS])).logits[0].detach().numpy()


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("pack-quantized", {"num_bits": 4, "group_size": 128}),
        ("pack-quantized", {"num_bits": 4, "group_size": 32, "symmetric": False}),
        ("pack-quantized", {"num_bits": 5, "strategy": "channel", "symmetric": False}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
    ],
    ids=["W4A16", "W4A16 with zeros", "W5A16", "W8A8", "W8A8 with zeros"],
)
def test_compressed_tensors(layout, options, tmp_path, backend_for):
    model, weights = models.build("llama", intermediate_size=256), ct.QuantizationArgs(**options)
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=weights, format=layout)
    config = ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
            scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), weights)
            layer.weight_scale.data, layer.weight_zero_point.data = scales, zeros
    expected = logits(model)  # as the library simulates it
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    compressor.update_config(models.save(model, tmp_path))

    packing = read_quantization(json.loads((tmp_path / "config.json").read_text())).packing
    tensors = unpacked(Safetensors([tmp_path / WHOLE_WEIGHTS]), packing)
    matrix = tensors.read("model.layers.0.mlp.up_proj.weight")
    assert (matrix.bits, matrix.offsets is None) == (weights.num_bits, weights.symmetric)
    got = logits_of(backend_for(tmp_path, **EXACT).executor, TOKENS)
    assert relative_error(got, expected) < error_bound("bf16", "bf16")


@pytest.mark.slow
def test_mxfp4(tmp_path, backend_for):
    """torchao packs it, and transformers decodes it for comparison."""
    model = models.build("gpt_oss", intermediate_size=96)
    tensors = load_file(models.save(model, tmp_path) / WHOLE_WEIGHTS)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj"):
            scales, codes = to_mx(tensors.pop(name).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
            blocks = codes.view(torch.uint8).unflatten(2, (-1, 16))
            scales = scales.view(torch.uint8).reshape(blocks.shape[:3])
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, tmp_path / WHOLE_WEIGHTS)
    announce(tmp_path, quant_method="mxfp4")
    for weights, rounding in ("bf16", "bf16"), ("auto", "int8"):
        got = logits_of(backend_for(tmp_path, **EXACT | {"weights": weights}).executor, TOKENS)
        assert relative_error(got, logits(model)) < error_bound(rounding, "bf16"), weights


def test_fp8_as_ministral_3_has_it_and_without_its_image_encoder(tmp_path, backend_for):
    model = models.build("llama")
    tensors = load_file(models.save(model, tmp_path) / WHOLE_WEIGHTS)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            tensors[f"{name}_scale_inv"] = scale = (weight.abs().max() / 400).bfloat16()
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[name.replace("weight", "activation_scale")] = torch.tensor(0.1)
            weight.copy_(tensors[name].float() * scale)
    (tmp_path / WHOLE_WEIGHTS).unlink()
    save_file(tensors, tmp_path / "text.safetensors")
    shards = dict.fromkeys(tensors, "text.safetensors") | {"vision_tower.a": "absent.safetensors"}
    (tmp_path / SHARD_INDEX).write_text(json.dumps({"weight_map": shards}))
    announce(tmp_path, quant_method="fp8", activation_scheme="static", weight_block_size=None)
    got = logits_of(backend_for(tmp_path, **EXACT).executor, TOKENS)
    assert relative_error(got, logits(model)) < error_bound("bf16", "bf16")


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "awq", "version": "GEMV"}, r"4-bit awq \(gemv\)"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ],
)
def test_other_layouts_are_refused_before_any_download(quantization, named):
    for config in (
        {"quantization_config": quantization},
        {"text_config": {"quantization_config": quantization}},
    ):
        with pytest.raises(UnsupportedModel, match=named):
            check_readable(config)


SOUND = {
    "awq": {".qweight": (64, 2), ".qzeros": (2, 2), ".scales": (2, 16)},
    "gptq": {".qweight": (8, 16), ".qzeros": (2, 2), ".scales": (2, 16), ".g_idx": (64,)},
    "compressed-tensors": {
        ".weight_packed": (16, 8),
        ".weight_scale": (16, 2),
        ".weight_zero_point": (2, 2),
        ".weight_shape": (2,),
    },
    "mxfp4": {"_blocks": (2, 16, 2, 16), "_scales": (2, 16, 2), "_bias": (2, 16)},
}


@settings(max_examples=200)
@given(st.sampled_from(sorted(SOUND)), st.data())
def test_a_module_that_does_not_add_up_is_named_or_read_whole(tmp_path_factory, layout, data):
    integers = np.uint8 if layout == "mxfp4" else np.int32
    tensors = {
        name: np.ones(shape, np.float16 if name.startswith((".scales", ".weight_sc")) else integers)
        for name, shape in SOUND[layout].items()
    }
    if ".weight_shape" in tensors:
        tensors[".weight_shape"][:] = 16, 64
    name = data.draw(st.sampled_from(sorted(tensors)))
    shapes = st.just(tensors[name].shape) | st.lists(st.sampled_from([0, 1, 2, 3, 16]), max_size=3)
    dtypes = st.sampled_from([tensors[name].dtype, np.int8, np.int64, np.float32])
    value = data.draw(st.sampled_from([-1, 0, 2, 100, 2**31 - 1]))
    with np.errstate(over="ignore"):
        tensors[name] = np.full(data.draw(shapes), value).astype(data.draw(dtypes))
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    safetensors_numpy.save_file({f"a.b{name}": x for name, x in tensors.items()}, path)
    try:
        views = unpacked(Safetensors([path]), Packing(layout, (32,)))
    except OctavoError as error:
        assert f"{path} is damaged" in str(error)
        return
    for name in views.names:
        values = views.read(name)
        assert (values.decode() if isinstance(values, Quantized) else values).shape == views.shape(
            name
        )
