"""Real Neural Compressor on a CPU, over a network whose modules are named as on a card."""

import contextlib
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch
from neural_compressor.torch import quantization as inc
from neural_compressor.torch.algorithms.fp8_quant._core import patching_common
from neural_compressor.torch.algorithms.fp8_quant.prepare_quant import prepare_model
from torch import nn

# INC knows these, but looks for them only on a card.
for _kind in "Matmul", "VLLMKVCache", "MoeMatmul", "VllmMixtureOfExpertsOp":
    patching_common.mod_default_dict[_kind] = _info = patching_common._mod_default_dict[_kind]
    patching_common.mod_types[_info.type] = patching_common._mod_types[_info.type]


class Matmul(nn.Module):
    def forward(self, one, other, out=None):
        return one @ other


class VLLMKVCache(nn.Module):
    def forward(self, values, cache=None, slots=None):
        return values

    def fetch_from_cache(self, cache, blocks):
        return cache


def _linear(weight):
    layer = nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight = nn.Parameter(weight.bfloat16(), requires_grad=False)
    return layer


class MoeMatmul(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight.bfloat16(), requires_grad=False)


class VllmMixtureOfExpertsOp(nn.Module):
    """A card's experts, which it numbers from 0: some whole ones, or a slice of each."""

    def __init__(self, weights, prefix, rank, world_size, expert_parallel):
        super().__init__()
        count = sum(name.startswith(prefix) and name.endswith("w1.weight") for name in weights)
        held = torch.arange(count).chunk(world_size)[rank] if expert_parallel else range(count)

        def matrices(name, axis):
            whole = (weights[f"{prefix}.{int(expert)}.{name}.weight"] for expert in held)
            parts = whole if expert_parallel else (w.chunk(world_size, axis)[rank] for w in whole)
            return nn.ModuleList(map(MoeMatmul, parts))

        self.w13_list, self.w2_list = matrices("w1", 0), matrices("w2", 1)
        self.num_experts = len(held)


def _measure_experts(hidden_states, w12, w3, **_):
    """The card's kernel, with every token sent to every expert."""
    inner = [hidden_states @ weight.T for weight in w12]
    result = sum(values @ weight.T for values, weight in zip(inner, w3, strict=True))
    return result, [values.abs().max() for values in inner]


torch.ops.hpu.mixture_of_experts = SimpleNamespace(fp8_measurement_fused_weights=_measure_experts)


class _Layer(nn.Module):
    def __init__(self, weights, layer, rank, world_size, expert_parallel):
        super().__init__()
        prefix, experts, self.mlp = f"{layer}.self_attn", f"{layer}.block_sparse_moe.experts", None
        if f"{experts}.0.w1.weight" in weights:
            mixture = VllmMixtureOfExpertsOp(weights, experts, rank, world_size, expert_parallel)
            self.mlp = nn.ModuleDict({"experts": nn.ModuleDict({"moe_op": mixture})})
        query = weights[f"{prefix}.q_proj.weight"].chunk(world_size, 0)[rank]
        parts = {"matmul_qk": Matmul(), "matmul_av": Matmul()}
        parts |= {"k_cache": VLLMKVCache(), "v_cache": VLLMKVCache()}
        self.self_attn = nn.ModuleDict(
            {
                "qkv_proj": _linear(query),
                "attn": nn.ModuleDict({"impl": nn.ModuleDict(parts)}),
                "o_proj": _linear(weights[f"{prefix}.o_proj.weight"].chunk(world_size, 1)[rank]),
            }
        )

    def forward(self, hidden, embedded):
        attention = self.self_attn.attn.impl
        query = self.self_attn.qkv_proj(hidden)
        keys, values = query / 2, query * 3
        attention.k_cache(keys, None, None)
        attention.v_cache(values, None, None)
        # As on a card, the products see other parts of the cache than were just written.
        scores = attention.matmul_qk(query / 16, keys[:1].T).softmax(-1)
        hidden = hidden + self.self_attn.o_proj(attention.matmul_av(scores, values[:1]))
        if self.mlp:  # left out of the sum, so that each expert sees the same under any layout
            self.mlp.experts.moe_op(embedded, None, None)
        return hidden


class Rank(nn.Module):
    """One card's share of a tiny Llama's attention, and of a Mixtral's experts."""

    def __init__(self, folder, rank, world_size, expert_parallel=False):
        super().__init__()
        weights = safetensors.torch.load_file(Path(folder) / "model.safetensors")
        depth = json.loads((Path(folder) / "config.json").read_text())["num_hidden_layers"]
        layers = nn.ModuleList(
            _Layer(weights, f"model.layers.{index}", rank, world_size, expert_parallel)
            for index in range(depth)
        )
        self.model = nn.ModuleDict({"layers": layers})
        self.embeddings = weights["model.embed_tokens.weight"].bfloat16()

    @torch.no_grad()
    def forward(self, tokens):
        hidden = embedded = self.embeddings[tokens]
        for layer in self.model.layers:
            hidden = layer(hidden, embedded)
        return hidden.float()


@contextlib.contextmanager
def as_rank(keys, rank, world_size):
    """INC's config, with the one key that a CPU needs."""
    prepare_model._local_rank, prepare_model._world_size = rank, world_size
    try:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(keys | {"use_qdq": True}, file)
            file.flush()
            yield inc.FP8Config.from_json_file(file.name)
    finally:
        prepare_model._local_rank = prepare_model._world_size = -1


def measure(folder, keys, world_size, prompts, build=Rank, **layout):
    networks = []
    for rank in range(world_size):  # all start before any writes, as on cards
        with as_rank(keys | {"mode": "MEASURE"}, rank, world_size) as config:
            networks.append(inc.prepare(build(folder, rank, world_size, **layout), config))
    for network in networks:
        for prompt in prompts:
            network(prompt)
        inc.finalize_calibration(network)


def convert(folder, keys, generation, rank=0, world_size=1):
    with as_rank(keys | {"device_for_scales": generation}, rank, world_size) as config:
        return inc.convert(Rank(folder, rank, world_size), config)
