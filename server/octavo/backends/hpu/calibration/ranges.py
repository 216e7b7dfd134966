"""The changes that measurements need between measuring and serving."""

import copy

import numpy as np

from octavo.backends.hpu.measurements import (
    CACHES_READ_BY,
    EXPERT,
    Node,
    Nodes,
    Tensor,
    mixtures_in,
)


def fix_cache_ranges(nodes: Nodes) -> None:
    """Attention multiplies the cache's FP8 values as they are, so both need the same scale."""
    for name, node in nodes.items():
        attention, _, operation = name.rpartition(".")
        for cache_name in CACHES_READ_BY.get(operation, ()):
            if cache := nodes.get(f"{attention}.{cache_name}"):
                node.inputs[1] = cache.inputs[0]


def unify(ranks: list[Nodes], world_size: int) -> list[Nodes]:
    """Under tensor parallelism: for fewer cards, each of which takes over successive ranks."""
    size = len(ranks) // world_size
    return [_merge(ranks[start : start + size], set()) for start in range(0, len(ranks), size)]


def redistribute(ranks: list[Nodes], world_size: int) -> list[Nodes]:
    """Under expert parallelism, where each rank numbers its own experts from 0.

    As Intel prescribes, they are unified for one card, and then expanded: every rank gets the whole
    model's ranges, and its share of the experts.
    """
    held = _experts_in(ranks[0])
    numbered = [_shift_experts(nodes, rank * held) for rank, nodes in enumerate(ranks)]
    whole = _merge(numbered, mixtures := mixtures_in(ranks[0]))
    share = held * len(ranks) // world_size
    expanded = []
    for first in (rank * share for rank in range(world_size)):
        nodes = _shift_experts(whole, -first, keep=range(first, first + share))
        for name in mixtures:
            result, *experts = nodes[name].outputs
            nodes[name].outputs = [result, *experts[first : first + share]]
        expanded.append(nodes)
    return expanded


def _experts_in(nodes: Nodes) -> int:
    numbers = (int(found["number"]) for name in nodes if (found := EXPERT.fullmatch(name)))
    return 1 + max(numbers, default=-1)


def _shift_experts(nodes: Nodes, shift: int, keep: range | None = None) -> Nodes:
    shifted = {}
    for name, node in nodes.items():
        if found := EXPERT.fullmatch(name):
            if keep is not None and int(found["number"]) not in keep:
                continue
            name = f"{name[: found.start('number')]}{int(found['number']) + shift}"
        shifted[name] = copy.copy(node)
    return shifted


def _merge(group: list[Nodes], split_mixtures: set[str]) -> Nodes:
    merged: Nodes = {}
    for nodes in group:
        for name, node in nodes.items():
            if name in merged:
                _widen(merged[name], node, is_mixture=name in split_mixtures)
            else:
                merged[name] = copy.copy(node)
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
