"""A model's entry in the disk cache: finding it, and reading it."""

from pathlib import Path

import msgspec

from octavo.backends.cpu.architecture import Architecture
from octavo.backends.cpu.weights import Weights
from octavo.config.settings import Settings
from octavo.models.description import Model
from octavo.models.store import code_digest, ensure_entry

SERVED = "weights"
MEASUREMENTS_FILE = "measurements.json"

_HERE = Path(__file__).parent
_MADE_BY = [
    *_HERE.rglob("*.py"),
    *_HERE.parents[1].glob("simd/*.py"),
    _HERE.parents[1] / "quality/sample.txt",
]


class Guarded(msgspec.Struct, frozen=True):
    bf16_layers: list[int]
    kl: float  # from the bf16 model, on the built-in text


class Measurements(msgspec.Struct, frozen=True):
    weights: Guarded
    auto_cache: Guarded
    cache_kl: dict[str, float]  # of each format in every layer


def open_entry(
    settings: Settings, model: Model, arch: Architecture, threads: int
) -> tuple[Weights, Measurements]:
    weights = settings.weights
    key = weights, code_digest(_MADE_BY)
    builder = "octavo.backends.cpu.prepare:build"
    job = model, arch, weights, threads, settings.cache_dir
    folder = ensure_entry(settings, model.source, f"cpu-{weights}", key, builder, *job)
    measured = msgspec.json.decode((folder / MEASUREMENTS_FILE).read_bytes(), type=Measurements)
    return Weights.open(folder, SERVED), measured
