"""A file for each family, named after its `model_type`. Its `spec` makes a model of a config."""

import importlib
import pkgutil

from octavo.diagnostics.errors import UnsupportedModel
from octavo.models.builders import Config
from octavo.models.spec import ModelSpec

FAMILIES = sorted(module.name for module in pkgutil.iter_modules(__path__))


def read_spec(config: Config) -> ModelSpec:
    """Refuses whatever a spec cannot say."""
    if (family := config["model_type"]) not in FAMILIES:
        raise UnsupportedModel(f"the cpu back end runs {', '.join(FAMILIES)}, but not {family}")
    for name in config.get("architectures") or []:
        if not name.endswith("ForCausalLM"):
            raise UnsupportedModel(f"{name} is not a causal language model")
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        raise UnsupportedModel("the cpu back end has no bidirectional attention")
    spec: ModelSpec = importlib.import_module(f"{__name__}.{family}").spec(config)
    return spec
