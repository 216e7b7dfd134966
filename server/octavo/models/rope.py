"""Rotary position embeddings: each scaling method comes down to frequencies and a gain."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from octavo.diagnostics.errors import UnsupportedModel

Frequencies = npt.NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per token, for each rotated pair
    gain: float = 1.0
    # Queries are multiplied by 1 + growth * log(1 + position // period).
    query_growth: float = 0.0
    growth_period: int = 1


NO_ROPE = Rope(())


def read_rope(
    parameters: dict[str, Any], head_size: int, may_be_partial: bool, config: dict[str, Any]
) -> Rope:
    share = parameters.get("partial_rotary_factor") or 1.0
    if parameters["rope_type"] == "proportional":  # the slower pairs stand still
        pairs = np.arange(head_size // 2)
        whole = parameters["rope_theta"] ** -(2 * pairs / head_size) / parameters.get("factor", 1)
        return Rope(tuple(whole * (pairs < share * head_size // 2)))
    if share != 1 and not may_be_partial:
        raise UnsupportedModel("the cpu back end has no partial RoPE for this family")
    size = int(head_size * share)
    plain = parameters["rope_theta"] ** -(np.arange(0, size, 2) / size)
    match parameters["rope_type"]:
        case "default":
            return Rope(tuple(plain))
        case "linear":
            return Rope(tuple(plain / parameters["factor"]))
        case "llama3":
            turns = plain * parameters["original_max_position_embeddings"] / math.tau
            band = parameters["low_freq_factor"], parameters["high_freq_factor"]
            return Rope(tuple(plain * np.interp(turns, band, (1 / parameters["factor"], 1))))
        case "yarn" if parameters.get("factor"):
            return _yarn(plain, parameters)
        case "longrope":
            return _longrope(plain, parameters, config)
        case other:
            raise UnsupportedModel(f"the cpu back end has no {other} RoPE scaling")


def _longrope(plain: Frequencies, parameters: dict[str, Any], config: dict[str, Any]) -> Rope:
    """Cached keys cannot change factors as a sequence grows, so the served context picks them."""
    context = config["max_position_embeddings"]
    original = parameters["original_max_position_embeddings"]
    is_long = (config.get("max_model_len") or context) > original
    factor = max(parameters.get("factor") or context / original, 1)
    gain = parameters.get("attention_factor") or math.sqrt(1 + math.log(factor, original))
    return Rope(tuple(plain / parameters["long_factor" if is_long else "short_factor"]), gain)


def _yarn(plain: Frequencies, parameters: dict[str, Any]) -> Rope:
    factor, pairs = parameters["factor"], len(plain)

    def pair_making(turns: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / turns
        return pairs * math.log(wavelength / math.tau, parameters["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    fast = pair_making(parameters.get("beta_fast") or 32)
    slow = pair_making(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    stretch = np.interp(np.arange(pairs), (fast, max(slow, fast + 1e-3)), (1, 1 / factor))
    over, under = parameters.get("mscale"), parameters.get("mscale_all_dim")
    usual = gain(over) / gain(under) if over and under else gain(1)
    return Rope(tuple(plain * stretch), parameters.get("attention_factor") or usual)
