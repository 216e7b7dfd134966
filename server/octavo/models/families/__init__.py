"""A file for each family, named after its `model_type`. Its `spec` makes a model of a config."""

import importlib
import pkgutil

from octavo.diagnostics.errors import UnsupportedModel
from octavo.models.builders import Config
from octavo.models.spec import ModelSpec
from octavo.models.wrappers import text_config

_MODULES = {module.name: module.name for module in pkgutil.iter_modules(__path__)} | {
    "gemma4_unified_text": "gemma4_text",
    "lfm2_moe": "lfm2",
    "qwen3_5_moe_text": "qwen3_5_text",
    "qwen3_moe": "qwen3",
    "qwen3_next": "qwen3_5_text",
    "qwen3_vl_text": "qwen3",
}
FAMILIES = sorted(_MODULES)


def read_spec(config: Config, max_model_len: int | None = None) -> ModelSpec:
    """Refuses whatever a spec cannot say."""
    text = text_config(config) | {"max_model_len": max_model_len}
    if (family := text["model_type"]) not in FAMILIES:
        raise UnsupportedModel(f"the cpu back end runs {', '.join(FAMILIES)}, but not {family}")
    for name in config.get("architectures") or []:
        if not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise UnsupportedModel(f"{name} is not a causal language model")
    # Gemma 4's "vision" is among an image's tokens only.
    if text.get("use_bidirectional_attention") in (True, "all") or text.get("is_causal") is False:
        raise UnsupportedModel("the cpu back end has no bidirectional attention")
    spec: ModelSpec = importlib.import_module(f"{__name__}.{_MODULES[family]}").spec(text)
    return spec
