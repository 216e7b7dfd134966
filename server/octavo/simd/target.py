"""Which dot-product instructions the compiled code may use."""

from dataclasses import dataclass

from numba.core import config
from numba.core.codegen import get_host_cpu_features


@dataclass(frozen=True)
class InstructionSet:
    name: str
    needs: tuple[str, ...]  # LLVM's feature names
    lanes: int  # 32-bit lanes in a register
    tile: tuple[int, int]  # rows, and registers per row, of the sums that fit in registers
    x86: bool = True
    vnni: bool = False
    bfloat16: bool = False

    @property
    def register_bytes(self) -> int:
        return 4 * self.lanes


_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512vl")

INSTRUCTION_SETS = (  # fastest first
    InstructionSet(
        "AVX-512 VNNI and BF16",
        (*_AVX512, "avx512vnni", "avx512bf16"),
        lanes=16,
        tile=(6, 4),
        vnni=True,
        bfloat16=True,
    ),
    InstructionSet("AVX-512 VNNI", (*_AVX512, "avx512vnni"), lanes=16, tile=(6, 4), vnni=True),
    InstructionSet("AVX-512", _AVX512, lanes=16, tile=(6, 4)),
    InstructionSet("AVX-VNNI", (*_AVX2, "avxvnni"), lanes=8, tile=(6, 2), vnni=True),
    InstructionSet("AVX2", _AVX2, lanes=8, tile=(4, 2)),
    InstructionSet("portable", (), lanes=4, tile=(2, 4), x86=False),
)


def _detect() -> InstructionSet:
    """Follows NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, as numba's code generator does."""
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return next(choice for choice in INSTRUCTION_SETS if present.issuperset(choice.needs))


TARGET = _detect()
