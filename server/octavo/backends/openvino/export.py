"""Builds a model's cache entry: OpenVINO IR, with compressed weights only if that was asked for."""

import sys
import tempfile
import warnings
from pathlib import Path

import openvino as ov

from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import progress
from octavo.models.source import OPENVINO_IR, Source


def build(folder: Path, source: Source, weights: str) -> None:
    source.fetch_weights()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        exported = Path(scratch) / OPENVINO_IR
        with progress("Converting to OpenVINO", 1):
            _export(source, exported.parent)
        if weights == "auto":
            for file in exported, exported.with_suffix(".bin"):
                file.rename(folder / file.name)
        else:
            compressed = _compress(ov.Core().read_model(exported), weights)
            ov.save_model(compressed, folder / OPENVINO_IR, compress_to_fp16=False)


def _export(source: Source, folder: Path) -> None:
    warnings.simplefilter("ignore")  # tracing warns of every branch in the model
    # Text needs no torchvision, and one that does not match torch breaks transformers' import.
    sys.modules.setdefault("torchvision", None)  # type: ignore[arg-type]
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    try:
        main_export(
            str(source.folder),
            folder,
            task="text-generation-with-past",
            library_name="transformers",
            ov_config=OVConfig(),  # with none, models past a billion parameters become int8
            model_loading_kwargs={"use_safetensors": True},
        )
    except Exception as error:  # it raises all kinds
        if isinstance(error, OSError) and error.errno:
            raise
        cause = " ".join(str(error).split())[:500]
        raise OctavoError(f"optimum-intel cannot convert {source.name}: {cause}") from error


def _compress(model: ov.Model, weights: str) -> ov.Model:
    import nncf

    if weights == "int8":
        return nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    return nncf.compress_weights(
        model,
        mode=nncf.CompressWeightsMode.INT4_ASYM,
        group_size=64,
        advanced_parameters=nncf.AdvancedCompressionParameters(
            group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST
        ),
    )
