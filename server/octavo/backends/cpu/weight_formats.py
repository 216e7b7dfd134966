"""What each choice of --weights takes."""

from octavo.backends.cpu.coded_checks import check_imported, check_narrow
from octavo.backends.cpu.kernel_checks import checks_for
from octavo.models.spec import ModelSpec
from octavo.simd.checks import Check

STORED = "stored"  # what `auto` means for a quantized checkpoint: its own codes
# The mean width of their codes, of which the most sensitive matrices get more and others fewer.
CODE_BITS = {"int6": 6.0, "int5": 5.2, "int4": 4.375}
# Of a weight, with its share of the scales. The widest come first.
WEIGHT_BITS = {"bf16": 16, "int8": 8} | {name: bits + 8 / 64 for name, bits in CODE_BITS.items()}


def checks_with(spec: ModelSpec, weights: str) -> list[Check]:
    coded: dict[str, list[Check]] = {STORED: [check_imported]}
    return checks_for(spec) + ([check_narrow] if weights in CODE_BITS else coded.get(weights, []))
