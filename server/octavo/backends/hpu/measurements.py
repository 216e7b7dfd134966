"""INC's measurement and scale files.

Each is a pair: a pickle inside an `.npz`, which INC reads, and the same as `.json`. Only the JSON
is read here, because unpickling a file runs whatever code it holds.
"""

import json
import math
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from octavo.backends.hpu.inc_config import IncConfig
from octavo.diagnostics.errors import OctavoError

Tensor = Any  # a number, or nested lists of numbers
EXPERT = re.compile(r"(?P<mixture>.+)\.(?P<matrix>w13|w2)_list\.(?P<number>\d+)")
# Latent attention has one cache for both keys and values.
CACHES_READ_BY = {
    "matmul_qk": ("k_cache", "latent_cache_k"),
    "matmul_av": ("v_cache", "latent_cache_k"),
}


class Node(msgspec.Struct, omit_defaults=True):
    """One module's largest magnitudes, or its scales."""

    inputs: list[Tensor]
    outputs: Tensor = None
    params: dict[str, Tensor] = {}


Nodes = dict[str, Node]


class _Content(msgspec.Struct):
    nodes: Nodes = msgspec.field(name="Nodes")


@dataclass(frozen=True)
class FilePair:
    stem: Path

    @property
    def json(self) -> Path:
        return Path(f"{self.stem}.json")

    @property
    def npz(self) -> Path:
        return Path(f"{self.stem}.npz")

    def read(self, remedy: str) -> Nodes:
        """Checks both files, since INC swallows the errors that it meets while writing them."""
        path = self.npz
        try:
            with zipfile.ZipFile(path) as archive:
                archive.read("arr_0.npy")  # for its checksum
            path = self.json
            # Python's parser, because INC writes NaN and Infinity as they are.
            return msgspec.convert(json.loads(path.read_bytes()), _Content).nodes
        except OSError as error:
            raise OctavoError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError) as error:
            raise OctavoError(f"{path} is cut short or damaged. {remedy}") from error

    def write_ranges(self, nodes: Nodes, rank: int) -> None:
        def content(modules: object) -> Any:
            return {"GlobalRank": None, "LocalRank": rank, "Mode": "DynamicRange", "Nodes": modules}

        self.json.write_text(json.dumps(content(msgspec.to_builtins(nodes))))
        np.savez(self.npz, content({name: _as_arrays(node) for name, node in nodes.items()}))


def _as_arrays(node: Node) -> dict[str, object]:
    fields: dict[str, object] = {
        "inputs": [np.array(tensor, np.float32) for tensor in node.inputs],
        "params": {name: np.array(tensor, np.float32) for name, tensor in node.params.items()},
    }
    if node.outputs:
        fields["outputs"] = [np.array(tensor, np.float32) for tensor in node.outputs]
    return fields


def measurement_files(config: IncConfig, world_size: int) -> list[FilePair]:
    """One for each rank, unless the ranks share one."""
    return _files(config, "", world_size)


def scale_files(config: IncConfig, world_size: int) -> list[FilePair]:
    return _files(config, f"_{config.method_name}", world_size)


def _files(config: IncConfig, method: str, world_size: int) -> list[FilePair]:
    stem = f"{config.dump_stats_path}_hooks_{config.observer}{method}"
    if not config.seperate_measure_files:
        return [FilePair(Path(stem))]
    return [FilePair(Path(f"{stem}_{rank}_{world_size}")) for rank in range(world_size)]


def mixtures_in(nodes: Nodes) -> set[str]:
    """Their `outputs` are the range of the result, then one for each expert on the card."""
    names = {found["mixture"] for name in nodes if (found := EXPERT.fullmatch(name))}
    return {name for name in names if name in nodes and nodes[name].outputs}


def has_cache_ranges(nodes: Nodes) -> bool:
    return any(name.endswith(CACHES_READ_BY["matmul_qk"]) for name in nodes)


def largest(tensor: Tensor) -> float:
    return float(np.max(tensor))


def read_ranges(files: FilePair, remedy: str) -> Nodes:
    nodes = files.read(remedy)
    if not nodes:
        raise OctavoError(f"{files.json} is empty: no module was measured. {remedy}")
    for name, node in nodes.items():
        # A softmax's input has the mask's infinities, and INC scales only its output.
        scaled = (node.outputs or []) if name.endswith("softmax") else node.inputs
        try:
            usable = all(math.isfinite(largest(tensor)) for tensor in scaled)
        except (TypeError, ValueError):
            usable = False
        if not usable:
            raise OctavoError(f"{files.json} has no finite range for {name}. {remedy}")
    return nodes
