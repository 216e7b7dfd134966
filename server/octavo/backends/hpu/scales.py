"""INC's scale methods and each generation's FP8 range, for checks that must not wait for torch."""

import math
from typing import NamedTuple


class Rule(NamedTuple):
    """How one tensor's scale is found, under INC's names."""

    rounding_method: str = "IDENTITY"
    granularity: str = "PTS"  # per tensor; PCS is per channel
    scale_value_type: str = "MAXABS"


class Method(NamedTuple):
    weight: Rule
    activation: Rule


_HW, _POW2 = Rule("HW_ALIGNED"), Rule("POW2")
_CHANNEL, _BEST_CHANNEL = Rule("POW2", "PCS"), Rule("POW2", "PCS", "OPT")
_UNIT = Rule("SCALE_UNIT", "PTS", "FIXED_VALUE")
_SINGLE = Rule("HW_ALIGNED_FIXED", "PTS", "FIXED_VALUE")
METHODS = {
    "UNIT_SCALE": Method(_UNIT, _UNIT),
    "HW_ALIGNED_SINGLE_SCALE": Method(_SINGLE, _SINGLE),
    "MAXABS_HW": Method(_HW, _HW),
    "MAXABS_POW2": Method(_POW2, _POW2),
    "MAXABS_ARBITRARY": Method(Rule(), Rule()),
    "MAXABS_HW_OPT_WEIGHT": Method(Rule("HW_ALIGNED", "PTS", "OPT"), _HW),
    "MAXABS_POW2_OPT_WEIGHT": Method(Rule("POW2", "PTS", "OPT"), _POW2),
    "ACT_MAXABS_HW_WEIGHTS_PCS_MAXABS_POW2": Method(_CHANNEL, _HW),
    "ACT_MAXABS_HW_WEIGHTS_PCS_OPT_POW2": Method(_BEST_CHANNEL, _HW),
    "ACT_MAXABS_POW2_WEIGHTS_PCS_MAXABS_POW2": Method(_CHANNEL, _POW2),
    "ACT_MAXABS_POW2_WEIGHTS_PCS_OPT_POW2": Method(_BEST_CHANNEL, _POW2),
    "ACT_MAXABS_PCS_POW2_WEIGHT_MAXABS_PTS_POW2_HW": Method(_HW, _CHANNEL),
    "MAXABS_PCS_POW2": Method(_CHANNEL, _CHANNEL),
}

E4M3_MAX = {"gaudi2": 240.0, "gaudi3": 448.0}
_ALIGNED_EXPONENTS = {"gaudi2": range(-8, 5, 4), "gaudi3": range(-55, 8)}
_ACTIVATION_BACKOFF = 0.25
_BFLOAT16_SLACK = 1.01  # INC computes scales in bfloat16, which moves the boundaries


def align(scale: float, generation: str) -> float:
    """The next scale up that the card applies for free, as an exponent bias."""
    exponents = _ALIGNED_EXPONENTS[generation]
    return 2.0 ** next((power for power in exponents if 2.0**power >= scale), exponents[-1])


def follows_from(scale: float, largest: float, rule: Rule, generation: str) -> bool:
    """Whether INC would give this E4M3 scale to an activation whose range is `largest`, above 0."""
    raw = largest / (E4M3_MAX[generation] * _ACTIVATION_BACKOFF)
    bounds = [raw / _BFLOAT16_SLACK, raw * _BFLOAT16_SLACK]
    if rule.rounding_method == "HW_ALIGNED":
        bounds = [align(bound, generation) for bound in bounds]
    elif rule.rounding_method == "POW2":
        bounds = [2.0 ** math.ceil(math.log2(bound)) for bound in bounds]
    return bounds[0] <= scale <= bounds[1]
