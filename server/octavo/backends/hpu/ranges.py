"""The two changes that measurements need between measuring and serving."""

import copy
import re

import numpy as np

from octavo.backends.hpu.measurements import Node, Nodes, Tensor

# Latent attention has one cache for both keys and values.
_CACHES_READ_BY = {
    "matmul_qk": ("k_cache", "latent_cache_k"),
    "matmul_av": ("v_cache", "latent_cache_k"),
}
_EXPERT = re.compile(r"(.+\.w(?:13|2)_list)\.(\d+)")


def has_cache_ranges(nodes: Nodes) -> bool:
    return any(name.endswith(_CACHES_READ_BY["matmul_qk"]) for name in nodes)


def fix_cache_ranges(nodes: Nodes) -> None:
    """Attention multiplies the cache's FP8 values as they are, so both need the same scale."""
    for name, node in nodes.items():
        attention, _, operation = name.rpartition(".")
        for cache_name in _CACHES_READ_BY.get(operation, ()):
            if cache := nodes.get(f"{attention}.{cache_name}"):
                node.inputs[1] = cache.inputs[0]


def unify(ranks: list[Nodes], world_size: int, expert_parallel: bool) -> list[Nodes]:
    """Measurements for fewer cards, each of which takes over a run of successive ranks."""
    size = len(ranks) // world_size
    return [
        _merge(ranks[start : start + size], expert_parallel) for start in range(0, len(ranks), size)
    ]


def _merge(group: list[Nodes], expert_parallel: bool) -> Nodes:
    """With expert parallelism, ranks hold different experts, and each numbers its own from 0."""
    experts = [found for nodes in group for name in nodes if (found := _EXPERT.fullmatch(name))]
    experts_per_rank = 1 + max((int(found[2]) for found in experts), default=0)
    mixtures = {found[1].rpartition(".")[0] for found in experts} if expert_parallel else set()
    merged: Nodes = {}
    for position, nodes in enumerate(group):
        for name, node in nodes.items():
            if expert_parallel and (found := _EXPERT.fullmatch(name)):
                name = f"{found[1]}.{position * experts_per_rank + int(found[2])}"
            if name in merged:
                _widen(merged[name], node, is_mixture=name in mixtures)
            else:
                merged[name] = copy.deepcopy(node)
    return merged


def _widen(node: Node, other: Node, is_mixture: bool) -> None:
    node.inputs = list(map(_maximum, node.inputs, other.inputs))
    node.params = {key: _maximum(tensor, other.params[key]) for key, tensor in node.params.items()}
    if node.outputs and is_mixture:  # its result, then a range for each expert
        first = _maximum(node.outputs[0], other.outputs[0])
        node.outputs = [first, *node.outputs[1:], *other.outputs[1:]]
    elif node.outputs:
        node.outputs = list(map(_maximum, node.outputs, other.outputs))


def _maximum(one: Tensor, other: Tensor) -> Tensor:
    return np.maximum(one, other).tolist()
