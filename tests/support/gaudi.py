"""Real Neural Compressor on a CPU, over a network whose modules are named as on a card."""

import contextlib
import json
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from neural_compressor.torch import quantization as inc
from neural_compressor.torch.algorithms.fp8_quant._core import patching_common
from neural_compressor.torch.algorithms.fp8_quant.prepare_quant import prepare_model
from torch import nn

# INC knows these two, but looks for them only on a card.
for _kind in "Matmul", "VLLMKVCache":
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


class _Layer(nn.Module):
    def __init__(self, weights, prefix, rank, world_size):
        super().__init__()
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

    def forward(self, hidden):
        attention = self.self_attn.attn.impl
        query = self.self_attn.qkv_proj(hidden)
        keys, values = query / 2, query * 3
        attention.k_cache(keys, None, None)
        attention.v_cache(values, None, None)
        # As on a card, the products see other parts of the cache than were just written.
        scores = attention.matmul_qk(query / 16, keys[:1].T).softmax(-1)
        return hidden + self.self_attn.o_proj(attention.matmul_av(scores, values[:1]))


class Rank(nn.Module):
    """One card's share of a tiny Llama's attention."""

    def __init__(self, folder, rank, world_size):
        super().__init__()
        weights = safetensors.torch.load_file(Path(folder) / "model.safetensors")
        depth = json.loads((Path(folder) / "config.json").read_text())["num_hidden_layers"]
        prefixes = (f"model.layers.{index}.self_attn" for index in range(depth))
        layers = nn.ModuleList(_Layer(weights, prefix, rank, world_size) for prefix in prefixes)
        self.model = nn.ModuleDict({"layers": layers})
        self.embeddings = weights["model.embed_tokens.weight"].bfloat16()

    @torch.no_grad()
    def forward(self, tokens):
        hidden = self.embeddings[tokens]
        for layer in self.model.layers:
            hidden = layer(hidden)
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


def measure(folder, keys, world_size, prompts, build=Rank):
    networks = []
    for rank in range(world_size):  # all start before any writes, as on cards
        with as_rank(keys | {"mode": "MEASURE"}, rank, world_size) as config:
            networks.append(inc.prepare(build(folder, rank, world_size), config))
    for network in networks:
        for prompt in prompts:
            network(prompt)
        inc.finalize_calibration(network)


def convert(folder, keys, generation, rank=0, world_size=1):
    with as_rank(keys | {"device_for_scales": generation}, rank, world_size) as config:
        return inc.convert(Rank(folder, rank, world_size), config)
