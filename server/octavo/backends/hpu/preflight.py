"""Finds what would fail after a long load, or would serve wrong numbers and never fail."""

import glob
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from octavo.backends.hpu import scales
from octavo.backends.hpu.checkpoint import digest_of, largest_in, shape_of, weights_on_disk
from octavo.backends.hpu.device import GENERATIONS
from octavo.backends.hpu.inc_config import IncConfig, Modules, read_config
from octavo.backends.hpu.layout import Layout, check_layout, expert_count
from octavo.backends.hpu.manifest import Manifest, manifest_path, read_manifest
from octavo.backends.hpu.measurements import (
    FilePair,
    Nodes,
    has_cache_ranges,
    largest,
    measurement_files,
    read_ranges,
    scale_files,
)
from octavo.diagnostics.errors import OctavoError
from octavo.models.description import Model
from octavo.models.formats.safetensors import Safetensors

_RECALIBRATE = "Run `octavo calibrate` for this model on this card."
_INTEL_FOLDERS = {"g2": "gaudi2", "g3": "gaudi3"}
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def check_method(config: IncConfig, generation: str) -> None:
    name = f"scale_method {config.method_name.lower()}"
    activations = [method.activation for method in config.methods]
    if config.dynamic_quantization:
        for key in "use_qdq", "fake_quant", "row_parallel_linear_allreduce_quantization":
            if getattr(config, key):
                raise OctavoError(f"dynamic_quantization cannot be used with {key}. Remove one.")
        if any(
            rule.rounding_method == "HW_ALIGNED" or rule.scale_value_type == "FIXED_VALUE"
            for rule in activations
        ):
            raise OctavoError(f"dynamic_quantization cannot use {name}. Use maxabs_pcs_pow2.")
    elif any(rule.granularity == "PCS" for rule in activations):
        raise OctavoError(f'{name} is for dynamic scales. Add "dynamic_quantization": true.')

    wanted = config.device_for_scales.lower() or generation
    only_hw = set(config.methods) == {scales.METHODS["MAXABS_HW"]}
    if wanted != generation and not (wanted == "gaudi2" and only_hw):
        raise OctavoError(
            f"device_for_scales {wanted.upper()} cannot be used on {generation} with {name}: the "
            "only borrowing that INC allows is GAUDI2 on gaudi3 with maxabs_hw. Remove the key."
        )


def check_environment(config: IncConfig, environment: Mapping[str, str]) -> None:
    dynamic_cache = config.dynamic_quantization and config.quantizes_cache
    if dynamic_cache and "VLLM_DYNAMIC_KV_QUANT" not in environment:
        raise OctavoError(
            "dynamic_quantization of the KV cache needs VLLM_DYNAMIC_KV_QUANT=1. Set that, or add "
            "VLLMKVCache to the blocklist's types."
        )
    usual = "0" if environment.get("PT_HPU_LAZY_MODE") == "1" else "1"  # as the plugin sets it
    patching = environment.get("RUNTIME_SCALE_PATCHING", usual).lower() in ("1", "true")
    if patching and "PCS" in config.method_name and not config.dynamic_quantization:
        raise OctavoError(
            f"scale_method {config.method_name.lower()} has per-channel scales, which runtime "
            "scale patching cannot use. Set RUNTIME_SCALE_PATCHING=0, or use maxabs_hw."
        )


def check_files(
    config: IncConfig, config_path: Path, model: Model, generation: str, layout: Layout
) -> dict[str, str]:
    """What was found, for people."""
    world_size = layout.world_size
    if not os.path.dirname(config.dump_stats_path):
        raise OctavoError(
            f"{config_path}: dump_stats_path must be the measurements' folder and prefix, such as "
            "/data/g3/inc_output. `octavo calibrate` writes both them and a config."
        )
    files = measurement_files(config, world_size)
    if missing := [pair for pair in files if not os.path.exists(pair.npz)]:
        remedy = _remedy_for_missing(config, config_path, world_size)
        raise OctavoError(
            f"No measurements for rank {files.index(missing[0])} of {world_size}: "
            f"{missing[0].npz} is missing. {remedy}"
        )
    ranks = [read_ranges(pair, _RECALIBRATE) for pair in files]
    folder = files[0].stem.parent.absolute()
    _check_lists(config, config_path, folder)
    _check_measured_in_vllm(config, ranks[0], folder)
    manifest = read_manifest(manifest_path(config.dump_stats_path))
    _check_generation(manifest, folder, generation)
    compared = _check_model(config, manifest, ranks, model)
    check_layout(ranks, manifest.expert_parallel if manifest else None, layout, expert_count(model))
    found = f"{generation} by its {'manifest' if manifest else 'name'}; {compared}"
    return {
        "Measurements": f"{len(ranks[0])} modules in {folder} ({found})",
        "Scales": _check_scales(config, ranks, scale_files(config, world_size), generation),
    }


def _remedy_for_missing(config: IncConfig, config_path: Path, world_size: int) -> str:
    pattern = f"_hooks_{config.observer}_0_*.npz"
    firsts = glob.glob(glob.escape(config.dump_stats_path) + pattern)
    sizes = sorted(Path(path).stem.rpartition("_")[2] for path in firsts)
    if sizes and str(world_size) not in sizes:
        return (
            f"They were made for --tensor-parallel-size {' or '.join(sizes)}. "
            f"Use that, or run `octavo calibrate` for {world_size}."
        )
    moved = config_path.parent.joinpath(*Path(config.dump_stats_path).parts[-2:])
    if not sizes and glob.glob(glob.escape(str(moved)) + pattern):
        return f"They seem to have moved: set dump_stats_path to {moved}."
    return _RECALIBRATE


def _check_lists(config: IncConfig, config_path: Path, folder: Path) -> None:
    """INC converts a module that was not measured, and fails when it is first called."""
    kept = folder / "measure.json", folder.parent / f"maxabs_measure_{folder.name}.json"  # Intel's
    if config.ignore_modules_wo_measures or not (path := next(filter(Path.exists, kept), None)):
        return
    measured = read_config(path)
    if dropped := _entries(measured.blocklist) - _entries(config.blocklist):
        raise OctavoError(
            f"{config_path}: the blocklist lacks {', '.join(sorted(dropped))}, which {path} left "
            "unmeasured. Put that back, or calibrate again with this config."
        )
    allowed, wanted = _entries(measured.allowlist), _entries(config.allowlist)
    if allowed and not (wanted and wanted <= allowed):
        raise OctavoError(
            f"{config_path}: the allowlist must keep to {', '.join(sorted(allowed))}, which {path} "
            "measured. Narrow it, or calibrate again with this config."
        )


def _entries(modules: Modules) -> set[str]:
    names = {f"the name {json.dumps(pattern.pattern)}" for pattern in modules.names}
    return names | {f"the type {json.dumps(kind)}" for kind in modules.types}


def _check_measured_in_vllm(config: IncConfig, nodes: Nodes, folder: Path) -> None:
    """vLLM fuses projections and has modules for its cache. transformers does neither."""
    unfused = any(name.endswith((".k_proj", ".gate_proj")) for name in nodes)
    if not has_cache_ranges(nodes) and (config.quantizes_cache or unfused):
        raise OctavoError(
            f"The measurements in {folder} have no KV-cache ranges: they were made on a CPU, "
            f"outside vLLM or with another blocklist. {_RECALIBRATE}"
        )


def _check_generation(manifest: Manifest | None, folder: Path, generation: str) -> None:
    measured_on = manifest.device if manifest else _INTEL_FOLDERS.get(folder.name)
    if not measured_on:
        raise OctavoError(
            f"Nothing says which card the measurements in {folder} are from. Name that folder "
            "g2 or g3, as Intel's script does, or run `octavo calibrate`."
        )
    if measured_on != generation:
        raise OctavoError(
            f"The measurements in {folder} are from {measured_on}, not {generation}. {_RECALIBRATE}"
        )


def _check_model(
    config: IncConfig, manifest: Manifest | None, ranks: list[Nodes], model: Model
) -> str:
    def refuse(evidence: str) -> OctavoError:
        other = f"another model ({manifest.model})" if manifest else "another model"
        return OctavoError(
            f"The measurements at {config.dump_stats_path} are of {other}: {evidence}. "
            + _RECALIBRATE
        )

    shape = shape_of(model)
    measured = manifest.shape if manifest else _shape_from_names(config, ranks, shape)
    for key, value in measured.items():
        if shape.get(key) != value:
            raise refuse(f"its {key} is {value}, not {shape.get(key)}")
    if not (shards := weights_on_disk(model)):
        return "the weights are compared once downloaded"
    weights = Safetensors(shards)
    if manifest:
        if manifest.weights_digest != digest_of(weights):
            raise refuse("its weights differ")
        return "the weights match"
    # vLLM keeps this projection's name and values, and only splits it among the ranks.
    name = next((name for name in ranks[0] if name.endswith(".o_proj")), "")
    found_in = [nodes[name].params.get("weight") for nodes in ranks if name in nodes]
    actual = largest_in(weights, f"{name}.weight")
    if not found_in or None in found_in or actual is None:
        return "the weights could not be compared"
    if not math.isclose(recorded := max(map(largest, found_in)), actual, rel_tol=0.01):
        raise refuse(f"its largest weight in {name} is {recorded:.4g}, not {actual:.4g}")
    return "one weight's range matches"


def _shape_from_names(
    config: IncConfig, ranks: list[Nodes], shape: dict[str, Any]
) -> dict[str, Any]:
    """The depth, unless the config leaves the last layer out."""
    layers = [int(found[1]) for nodes in ranks for name in nodes if (found := _LAYER.match(name))]
    depth = shape["num_hidden_layers"] or 0
    last = f"model.layers.{depth - 1}.mlp.down_proj"
    if depth and layers and config.selects(last, "RowParallelLinear"):
        return {"num_hidden_layers": max(layers) + 1}
    return {}


def _check_scales(
    config: IncConfig, ranks: list[Nodes], files: list[FilePair], generation: str
) -> str:
    wanted = config.device_for_scales.lower() or generation
    cached = [pair for pair in files if config.reuses_scales and pair.npz.exists()]
    for pair in cached:
        remedy = f"Delete {pair.stem}.*, and INC will make them again."
        made_for = _generation_of(pair.read(remedy), ranks[files.index(pair)], config, wanted)
        if made_for != wanted:
            raise OctavoError(f"The cached scales are for {made_for}, not {wanted}. {remedy}")
    if cached == files:
        return "cached beside the measurements"
    if not os.access(folder := files[0].stem.parent, os.W_OK):
        raise OctavoError(
            f"INC must save its scales in {folder}, which is not writable. "
            "Make it writable; once they are cached, it can be read-only."
        )
    return "INC will compute them while loading"


def _generation_of(cached: Nodes, ranges: Nodes, config: IncConfig, wanted: str) -> str:
    """The files do not say, but the scales do: each generation derives others from the ranges."""
    pairs = [
        (largest(node.inputs[0]), largest(ranges[name].inputs[0]))
        for name, node in cached.items()
        if name in ranges and ranges[name].params and ranges[name].inputs and node.inputs
    ]
    rule = config.methods[0].activation

    def fit(generation: str) -> tuple[int, bool]:
        agreeing = (scales.follows_from(*pair, rule, generation) for pair in pairs if pair[1] > 0)
        return sum(agreeing), generation == wanted

    return max(GENERATIONS, key=fit) if config.fp8_config == "E4M3" else wanted
