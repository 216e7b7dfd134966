"""Asks the exporter, from a model's config alone, whether it can convert the model.

It runs as the builder of an empty cache entry, so that a yes is remembered, and the server never
imports torch.
"""

from pathlib import Path

from octavo.backends.openvino.export import import_exporter, task_of
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import progress
from octavo.models.description import Model

_FAIL_IN_TRACING = "gemma4_text", "gemma4_unified_text"  # their window masks get the wrong length


def check(folder: Path, model: Model) -> None:
    with progress("Asking whether OpenVINO can convert it", 1):
        import_exporter()
    if problem := _family_problem(model) or _quantization_problem(model):
        advice = "" if model.description.pooling else " If vLLM can run it, use --backend vllm."
        raise OctavoError(
            f"The openvino back end cannot convert {model.source.name}: {problem}.{advice}"
        )


def _family_problem(model: Model) -> str | None:
    from optimum.exporters.openvino import utils
    from optimum.exporters.tasks import TasksManager

    family, task = model.description.config["model_type"], task_of(model)
    try:
        tasks = TasksManager.get_supported_tasks_for_model_type(
            family, exporter="openvino", library_name="transformers"
        )
    except KeyError:
        return f"optimum-intel does not know the model type {family}"
    if task not in tasks:
        return f"optimum-intel exports {family} only for {', '.join(tasks)}"
    if family in _FAIL_IN_TRACING:
        return f"optimum-intel lists {family}, but fails in tracing it"
    try:
        utils.check_transformers_version_compatibility(tasks[task])
    except ValueError:
        return f"optimum-intel needs another version of transformers for {family}"
    return None


def _quantization_problem(model: Model) -> str | None:
    from transformers.quantizers.auto import AutoHfQuantizer

    config = model.description.config.get("quantization_config")
    if not config or (method := config.get("quant_method")) == "mxfp4":  # the exporter widens it
        return None
    try:
        # transformers would take the codes of a method that it does not know for weights.
        if not AutoHfQuantizer.supports_quant_method(config):
            return f"transformers does not know its quantization, {method}"
        AutoHfQuantizer.from_config(config, pre_quantized=True).validate_environment(
            device_map=None
        )
    except Exception as error:  # it raises all kinds
        cause = " ".join(str(error).split()).rstrip(".")
        return f"transformers cannot load its {method} weights here ({cause})"
    return None
