"""Builds a model's cache entry: OpenVINO IR, with compressed weights only if that was asked for."""

import sys
import tempfile
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import openvino as ov

from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import progress
from octavo.models.description import Model
from octavo.models.source import OPENVINO_IR
from octavo.models.standard_folder import lay_out


def build(folder: Path, model: Model, weights: str) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        checkpoint, exported = Path(scratch), Path(scratch) / "exported" / OPENVINO_IR
        lay_out(checkpoint, model)
        with progress("Converting to OpenVINO", 1):
            _export(model.source.name, task_of(model), checkpoint, exported.parent)
        if weights == "auto":
            for file in exported, exported.with_suffix(".bin"):
                file.rename(folder / file.name)
        else:
            with progress(f"Compressing the weights to {weights}", 1):
                compressed = _compress(ov.Core().read_model(exported), weights)
            ov.save_model(compressed, folder / OPENVINO_IR, compress_to_fp16=False)


def task_of(model: Model) -> str:
    if not (pooling := model.description.pooling):
        return "text-generation-with-past"
    return "feature-extraction" if pooling.modes else "text-classification"


def import_exporter() -> None:
    warnings.simplefilter("ignore")  # tracing warns of every branch in the model
    # Text needs no torchvision, and one that does not match torch breaks transformers' import.
    sys.modules.setdefault("torchvision", None)  # type: ignore[arg-type]
    from optimum.exporters.openvino import model_configs

    # optimum-intel stops these two at transformers 5.0. Our tests hold them to a later one.
    for family in model_configs.GemmaOpenVINOConfig, model_configs.GLMOpenVINOConfig:
        if family.MAX_TRANSFORMERS_VERSION == "5.0":
            family.MAX_TRANSFORMERS_VERSION = "5.15.99"


def _export(name: str, task: str, checkpoint: Path, folder: Path) -> None:
    import_exporter()
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    try:
        with _refusing_missing_tensors(), _copying_sliced_tensors():
            main_export(
                str(checkpoint),
                folder,
                task=task,
                library_name="transformers",
                ov_config=OVConfig(),  # with none, models past a billion parameters become int8
                model_loading_kwargs={"use_safetensors": True},
            )
    except Exception as error:  # it raises all kinds
        if isinstance(error, OSError) and error.errno:
            raise
        cause = " ".join(str(error).split())[:500]
        raise OctavoError(f"optimum-intel cannot convert {name}: {cause}") from error


def _refusing_missing_tensors() -> AbstractContextManager[object]:
    """transformers would fill them with random numbers."""
    from transformers import PreTrainedModel

    load = PreTrainedModel.from_pretrained.__func__

    def load_whole(*arguments: Any, **options: Any) -> Any:
        model, report = load(*arguments, **options, output_loading_info=True)
        # A bare encoder's own pooler is computed, but never used.
        if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
            raise OctavoError(f"The checkpoint has no tensor {min(missing)}.")
        return model

    return mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(load_whole))


def _copying_sliced_tensors() -> AbstractContextManager[object]:
    """OpenVINO would point at a contiguous copy of a bfloat16 slice, and then free the copy."""
    from openvino.frontend.pytorch import utils

    to_constant = utils.torch_tensor_to_ov_const

    def to_lasting_constant(tensor: Any, shared_memory: bool = True) -> Any:
        return to_constant(tensor, shared_memory and tensor.is_contiguous())

    return mock.patch.object(utils, "torch_tensor_to_ov_const", to_lasting_constant)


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
