"""The steps of a calibration.

Each run fills a new folder, and only its last step, one rename, points the serving config there.
"""

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from octavo.backends.hpu import preflight
from octavo.backends.hpu.backend import HpuBackend
from octavo.backends.hpu.calibration import ranges
from octavo.backends.hpu.calibration.prompts import Prompt, tokenize
from octavo.backends.hpu.checkpoint import digest_of, shape_of
from octavo.backends.hpu.inc_config import IncConfig, parse_config, read_keys
from octavo.backends.hpu.layout import Layout, expert_count
from octavo.backends.hpu.manifest import FORMAT, Manifest, manifest_path
from octavo.backends.hpu.measurements import measurement_files, read_ranges
from octavo.backends.hpu.options import MeasuringSettings, config_path_of, generation_of
from octavo.config.host import inspect_host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.models.description import Model, open_model
from octavo.models.formats.safetensors import Safetensors
from octavo.protocol.messages import Sampling

# Runs prompts on a worker with these settings, and says how many tokens it generated.
Generate = Callable[[Settings, list[list[int]], Sampling], int]

_USUAL_CONTEXT = 2048
_REPLY_TOKENS = 128  # decoding has kernels, and so ranges, of its own
# Saving after each forward pass too keeps the work if vLLM's shutdown hangs or runs out of time.
_MEASURE = {"mode": "MEASURE", "calibration_sample_interval": 1}
_MEASURING_KEYS = (
    "dump_stats_path",
    "allowlist",
    "blocklist",
    "whitelist",
    "blacklist",
    "measure_exclude",
    "measure_on_hpu",
    "row_parallel_linear_allreduce_quantization",
)
# What Intel leaves unquantized in these families, for accuracy.
_BLOCKED = {
    "mixtral": ["self_attn", "lm_head"],
    "deepseek_v2": ["lm_head", r"mlp\.gate\b"],
    "deepseek_v3": ["lm_head", r"mlp\.gate\b"],
    "granitemoehybrid": ["mamba", "self_attn"],
}


def calibrate(
    settings: Settings,
    prompts: dict[str, Prompt],
    output: Path,
    cards: int | None,
    generate: Generate,
) -> Path:
    """The config to serve with, on the cards that measure or on this other number of `cards`."""
    if settings.backend not in ("auto", "hpu"):
        raise OctavoError(f"Only Gaudi needs calibrating. Drop --backend {settings.backend}.")
    generation, model = generation_of(settings), open_model(settings)
    config_path = output.expanduser().absolute() / f"{generation}.json"
    run_name = f"{generation}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    folder = config_path.with_name(run_name)
    origin = config_path_of(settings) or (config_path if os.path.exists(config_path) else None)
    keys = (read_keys(origin) if origin else _usual_keys(model)) | {
        "mode": "QUANTIZE",
        "dump_stats_path": str(folder / "inc_output"),
    }
    _check_config(parse_config(keys, origin), origin, generation)
    try:
        folder.mkdir(parents=True)
        try:
            _fill(folder, settings, model, prompts, keys, cards, generate)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        (folder / "next.json").replace(config_path)
    except OSError as error:
        raise OctavoError(
            f"Cannot write to {config_path.parent}: {error.strerror}. Make room, or set --output."
        ) from error
    return config_path


def _usual_keys(model: Model) -> dict[str, Any]:
    family = shape_of(model)["model_type"]
    return {
        "mode": "QUANTIZE",
        "scale_method": "maxabs_hw",
        "blocklist": {"names": _BLOCKED.get(family, []), "types": []},
        **({"scale_format": "CONST"} if family == "mixtral" else {}),  # as Intel has it
    }


def _check_config(config: IncConfig, origin: Path | None, generation: str) -> None:
    preflight.check_method(config, generation)
    if not config.needs_measurements:
        raise OctavoError(f"{origin} has a scale method that needs no calibration. Serve with it.")
    if config.observer != "maxabs" or not config.seperate_measure_files:
        raise OctavoError(f"Remove observer and seperate_measure_files from {origin} to calibrate.")


def _fill(
    folder: Path,
    settings: Settings,
    model: Model,
    prompts: dict[str, Prompt],
    keys: dict[str, Any],
    cards: int | None,
    generate: Generate,
) -> None:
    kept = {key: value for key, value in keys.items() if key in _MEASURING_KEYS}
    (folder / "measure.json").write_text(json.dumps(_MEASURE | kept, indent=2))
    measuring = _measuring_settings(settings, model, folder / "measure.json")
    backend = HpuBackend(measuring, model, inspect_host())  # for its checks, before any wait
    measured = backend.layout
    sizes = {measured.world_size, cards or measured.world_size}
    _check_sizes(measured, sizes, expert_count(model))

    context = backend.arguments["max_model_len"]
    reply_tokens = min(_REPLY_TOKENS, context // 2)
    token_ids = tokenize(prompts, model, settings.chat_template, context - reply_tokens)
    ends = frozenset(model.description.eos_token_ids)
    sampling = Sampling(reply_tokens, temperature=0, stop_token_ids=ends)
    generated = generate(measuring, token_ids, sampling)

    config = parse_config(keys, folder)
    _finish_measurements(config, measured, sizes)
    manifest = Manifest(
        format=FORMAT,
        model=settings.model,
        shape=shape_of(model),
        weights_digest=digest_of(Safetensors(model.source.fetch_weights())),
        device=backend.generation,
        prompts=len(token_ids),
        tokens=sum(map(len, token_ids)) + generated,
        tensor_parallel_size=measured.tensor_parallel_size,
        expert_parallel=measured.expert_parallel,
    )
    manifest_path(config.dump_stats_path).write_bytes(
        msgspec.json.format(msgspec.json.encode(manifest))
    )
    for name in "quantize.json", "next.json":  # the first stays, as the way back to this run
        (folder / name).write_text(json.dumps(keys, indent=2) + "\n")
    for layout in (replace(measured, tensor_parallel_size=size) for size in sizes):
        preflight.check_files(config, folder / "quantize.json", model, backend.generation, layout)
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _check_sizes(measured: Layout, sizes: set[int], experts: int | None) -> None:
    if measured.data_parallel_size > 1:
        raise OctavoError("The plugin cannot calibrate with data_parallel_size. Drop it here.")
    for size in sizes:
        if not measured.expert_parallel and measured.world_size % size:
            raise OctavoError(
                f"--unify-to {size} must divide --tensor-parallel-size {measured.world_size}. "
                "Only enable_expert_parallel, in --vllm-args, allows any other number of cards."
            )
        if measured.expert_parallel and experts and experts % size:
            raise OctavoError(f"{size} cards cannot share the model's {experts} experts evenly.")


def _measuring_settings(settings: Settings, model: Model, config_path: Path) -> Settings:
    usual_context = min(_USUAL_CONTEXT, model.description.context_tokens or _USUAL_CONTEXT)
    changes = {
        "backend": "hpu",
        "quant_config": config_path,
        "kv_cache_dtype": "auto",
        "max_model_len": settings.max_model_len or usual_context,
        "gaudi_skip_warmup": True,  # INC would measure its dummy inputs
    }
    return MeasuringSettings(**settings.model_dump(exclude_unset=True) | changes)


def _finish_measurements(config: IncConfig, measured: Layout, sizes: set[int]) -> None:
    """Verifies what INC wrote, fixes the cache's ranges, and writes files for each world size."""
    remedy = "INC did not save its measurements: check the log above and the free disk space."
    ranks = [read_ranges(pair, remedy) for pair in measurement_files(config, measured.world_size)]
    for nodes in ranks:
        ranges.fix_cache_ranges(nodes)
    for size in sizes:
        resized = (ranges.redistribute if measured.expert_parallel else ranges.unify)(ranks, size)
        for rank, pair in enumerate(measurement_files(config, size)):
            pair.write_ranges(resized[rank], rank)
