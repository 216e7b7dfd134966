"""What the settings and the environment ask of Gaudi, for serving, calibrating and simulating."""

import os
from pathlib import Path

from octavo.backends.hpu.device import detect_gaudi
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.models.formats.quantization import Fp8Scheme


class MeasuringSettings(Settings):
    """How `octavo calibrate` starts a worker in MEASURE mode, which no flag can do."""


def generation_of(settings: Settings) -> str:
    if generation := settings.gaudi_device or detect_gaudi():
        return generation
    raise OctavoError(
        "No Gaudi card was found. To run `check` or `quality` without one, set --gaudi-device to "
        "gaudi2 or gaudi3."
    )


def config_path_of(settings: Settings) -> Path | None:
    variable = os.environ.get("QUANT_CONFIG")
    if settings.quant_config or variable is None:
        return settings.quant_config
    if not variable.strip():
        raise OctavoError(
            "QUANT_CONFIG is set but empty, which turns INC on with no config. "
            "Unset it, or set it to the file that `octavo calibrate` wrote."
        )
    return Path(variable.strip()).expanduser().absolute()


def check_alignment(settings: Settings, fp8: Fp8Scheme | None) -> None:
    alignable = fp8 and fp8.has_static_scales and not config_path_of(settings)
    if settings.gaudi_aligned_scales and not alignable:
        raise OctavoError(
            "--gaudi-aligned-scales is for FP8 checkpoints with static scales. Drop it. "
            "Under INC, scale_method maxabs_hw aligns them."
        )
