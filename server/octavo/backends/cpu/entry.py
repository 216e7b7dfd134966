"""A model's entry in the disk cache: finding it, and reading it."""

from pathlib import Path

import msgspec

from octavo.backends.cpu.kernels.layout import Coding
from octavo.backends.cpu.weights import Weights
from octavo.config.settings import Settings
from octavo.models.description import Model
from octavo.models.spec import ModelSpec
from octavo.models.store import code_digest, ensure_entry
from octavo.simd.coded_tiles import OFFSET_UNIT
from octavo.simd.tiles import STRIPS, Int8Product

MEASUREMENTS_FILE = "measurements.json"
AUTO_CACHE = "int8"

_HERE = Path(__file__).parent
_MODELS = _HERE.parents[1] / "models"
# What decides the stored bytes. Kernels do not: they are cached apart.
_MADE_BY = [
    *(_HERE / f"{name}.py" for name in ("accuracy", "convert", "entry", "panels", "prepare")),
    *(_HERE / f"{name}.py" for name in ("quantize", "weights", "recipes", "orders")),
    *(_HERE / f"{name}.py" for name in ("layer_inputs", "recurrent_weights")),
    *(_HERE / f"{name}.py" for name in ("coded_panels", "imported", "narrow", "quantizer")),
    *(_HERE / f"{name}.py" for name in ("weight_formats", "widths", "kernels/rounding")),
    *(_MODELS / f"{name}.py" for name in ("builders", "wrappers")),
    *_MODELS.glob("families/*.py"),
    *_MODELS.glob("formats/**/*.py"),
    *_HERE.parents[1].glob("quality/texts/*.*"),
]
_PANEL_FORMAT = STRIPS, Int8Product.weight_norm_limit, OFFSET_UNIT, Coding.dtype.names


class Measurements(msgspec.Struct, frozen=True):
    bf16_weights: list[int]  # the layers that `auto` spares; one past the last is the LM head
    bf16_cache: list[int]
    kl: dict[str, float]  # from the bf16 model, with these weights and each --kv-cache-dtype


def weights_key(weights: str) -> object:
    return weights, _PANEL_FORMAT, code_digest(_MADE_BY)


def open_entry(
    settings: Settings, model: Model, spec: ModelSpec, weights: str, threads: int
) -> tuple[Weights, Measurements]:
    key = weights_key(weights)
    builder = "octavo.backends.cpu.prepare:build"
    job = model, weights, threads, settings.cache_dir
    folder = ensure_entry(settings, model.source, f"cpu-{weights}", key, builder, *job)
    measured = msgspec.json.decode((folder / MEASUREMENTS_FILE).read_bytes(), type=Measurements)
    return Weights(spec, folder), measured
