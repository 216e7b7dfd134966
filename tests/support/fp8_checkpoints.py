"""FP8 checkpoints, written by compressed-tensors itself."""

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config


@torch.no_grad()
def compress(network, tokens, scheme, **more):
    """Scales are each range over 448. Returns the compressor, which then updates config.json."""
    layers = [
        module
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    ]
    ranges = {}
    for layer in layers:
        layer.register_forward_pre_hook(lambda it, given: ranges.update({it: given[0].abs().max()}))
    network(torch.tensor([tokens]))
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"], **more)
    apply_quantization_config(network, config)
    for layer in layers:
        rows = layer.weight.abs().amax(1, keepdim=True)
        layer.weight_scale.copy_((rows if layer.weight_scale.ndim == 2 else rows.max()) / 448)
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(ranges[layer] / 448)
    compressor = ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    return compressor
