"""What the plugin's warm-up costs, and where its compiled graphs are kept between starts."""

import hashlib
import importlib.metadata
import os
from pathlib import Path

import numpy as np

GRAPH_CACHE_VARIABLE = "PT_HPU_RECIPE_CACHE_CONFIG"
_GRAPH_CACHE_MB = 8192
# By context: what the plugin's default bucketing compiles for 64 sequences and 12,000 blocks.
SHAPES = {2048: 84, 4096: 106, 8192: 125, 16384: 153, 32768: 172, 131072: 223, 262144: 248}
_MODEST_CONTEXT = 8192


def cost_of(context_tokens: int) -> str:
    shapes = np.interp(np.log(context_tokens), np.log(list(SHAPES)), list(SHAPES.values()))
    cost = f"compiles {'about' if context_tokens >= min(SHAPES) else 'up to'} {shapes:.0f} shapes"
    if context_tokens <= _MODEST_CONTEXT:
        return cost
    return (
        f"{cost} for this context, which can take hours; "
        f"--max-model-len {_MODEST_CONTEXT} needs {SHAPES[_MODEST_CONTEXT]} smaller ones"
    )


def graph_cache(cache_dir: Path, key: object) -> tuple[str | None, str]:
    """The variable's value, and words for people. Graphs serve only the `key` that made them."""
    if GRAPH_CACHE_VARIABLE in os.environ:
        return os.environ[GRAPH_CACHE_VARIABLE], f"as {GRAPH_CACHE_VARIABLE} says"
    if "," in str(cache_dir):
        return None, "not kept: Gaudi's software cannot use a --cache-dir with a comma"
    if not os.access(cache_dir, os.W_OK):
        return None, f"not kept: {cache_dir} is not writable"
    software = [
        each.version for each in importlib.metadata.distributions(name="habana-torch-plugin")
    ]
    digest = hashlib.sha256(repr((key, software)).encode()).hexdigest()[:16]
    folder = cache_dir / f"gaudi-graphs-{digest}"
    return f"{folder},False,{_GRAPH_CACHE_MB}", f"kept in {folder}"  # False: do not empty it
