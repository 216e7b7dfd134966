"""Checkpoints and adapters, written by the code that writes people's.

Run as a script, so that the tests' own transformers never sees these packages. Each folder gets
`logits.npy`, from its maker's own arithmetic.
"""

import copy
import json
import sys
import types
from pathlib import Path

MAKERS = Path(__file__).parents[2] / ".venv/makers"
sys.path += str(MAKERS), str(Path(__file__).parents[1])
for package in "awq", "awq.modules.linear", "auto_gptq":  # whose __init__ needs older libraries
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [str(MAKERS.joinpath(*package.split(".")))]
sys.modules["awq.modules.triton.gemm"] = None  # so that it computes on the CPU

import numpy as np  # noqa: E402
import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear  # noqa: E402
from awq.modules.linear.gemm import WQLinear_GEMM  # noqa: E402
from awq.utils.packing_utils import dequantize_gemm  # noqa: E402

from support import models  # noqa: E402


def record(model, folder):
    np.save(folder / "logits.npy", model(torch.tensor([models.TOKENS])).logits[0].numpy())


def ranges(weight, bits, groups, is_symmetric):
    """Scales and zeros, as [outputs, groups]."""
    runs = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([f(run, 1) for run in runs], 1) for f in (torch.amin, torch.amax))
    if is_symmetric:
        scales = (torch.maximum(-low, high) / (2 ** (bits - 1) - 1)).half().float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    scales = ((high - low) / (2**bits - 2)).half().float()
    return scales, (-low / scales).ceil()


def pack_awq(linear, bits, group_size):
    scales, zeros = ranges(
        linear.weight, bits, torch.arange(linear.in_features) // group_size, False
    )
    packed = WQLinear_GEMM.from_linear(
        linear, bits, group_size, False, scales.T.contiguous(), zeros.T
    )
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), bits, group_size)
    return packed, weight.T


def pack_gptq(linear, bits, group_size, sym, desc_act=False):
    inputs, outputs = linear.in_features, linear.out_features
    packed = QuantLinear(bits, group_size, inputs, outputs, linear.bias is not None)
    groups = packed.g_idx[torch.randperm(inputs)] if desc_act else packed.g_idx
    packed.pack(linear, *ranges(linear.weight, bits, groups, sym), groups)
    return packed, (packed(torch.eye(inputs)) - packed(torch.zeros(1, inputs))).T


def quantize(folder, family, method, **options):
    model = models.build(family, intermediate_size=192)
    stored = copy.deepcopy(model)
    for name, linear in model.named_modules():
        if isinstance(linear, torch.nn.Linear) and name != "lm_head":
            packed, weight = {"awq": pack_awq, "gptq": pack_gptq}[method](linear, **options)
            stored.set_submodule(name, packed)
            linear.weight.copy_(weight)
    config = json.loads((models.save(stored, folder) / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method} | options
    (folder / "config.json").write_text(json.dumps(config))
    record(model, folder)
    model.name_or_path = str(folder)
    return model


def adapt(folder, model, more_tokens=(), **options):
    """`model` is a family's name, or a model that knows where it is saved."""
    if isinstance(model, str):
        base = models.save(model, folder.with_name(f"{folder.name}-base"))
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if more_tokens:
        model.resize_token_embeddings(models.VOCAB + 20, mean_resizing=False)
        (tokenizer := models.byte_tokenizer()).add_tokens(more_tokens)
        tokenizer.chat_template = "its own"
        tokenizer.save_pretrained(folder)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    record(model, folder)


@torch.no_grad()
def main(root):
    quantize(root / "awq", "qwen2", "awq", bits=4, group_size=64)
    gptq = {"family": "llama", "method": "gptq"}
    quantize(root / "gptq", **gptq, bits=4, group_size=128, sym=True)  # the last group is short
    quantize(root / "gptq-act-order", **gptq, bits=4, group_size=32, sym=False, desc_act=True)
    quantize(root / "gptq-3-bits", **gptq, bits=3, group_size=64, sym=False)
    base = quantize(root / "gptq-8-bits", **gptq, bits=8, group_size=-1, sym=True)
    adapt(root / "lora-on-gptq", base, target_modules=["q_proj", "down_proj"])
    patterns = {"rank_pattern": {"up_proj": 4}, "alpha_pattern": {r"1\.mlp\.up_proj": 40}}
    adapt(
        root / "lora", "qwen2", target_modules="all-linear", bias="all", lora_alpha=16, **patterns
    )
    adapt(root / "dora", "phi3", target_modules="all-linear", use_dora=True, use_rslora=True)
    adapt(root / "lora-tied", "llama", target_modules=["embed_tokens", "v_proj"])
    whole = {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]}
    adapt(root / "lora-new-tokens", "llama", ["<new>"], target_modules=["q_proj"], **whole)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
