"""Which dot-product instructions the compiled code may use."""

from dataclasses import dataclass, replace
from typing import Literal

from llvmlite.binding import get_host_cpu_name
from numba.core import config

from octavo.simd.features import usable_features


@dataclass(frozen=True)
class InstructionSet:
    name: str
    family: Literal["x86", "arm", "portable"]
    needs: tuple[str, ...]  # LLVM's feature names
    lanes: int  # 32-bit lanes in a register
    tile: tuple[int, int]  # rows, and registers per row, of the sums that fit in registers
    byte_dot: bool = False  # one instruction adds four byte products to a 32-bit sum
    bfloat16: bool = False
    amx: bool = False

    @property
    def register_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def numba_settings(self) -> dict[str, str]:
        """The environment in which numba compiles for this set and no more."""
        features = ",".join(f"+{feature}" for feature in self.needs)
        return {
            "NUMBA_CPU_NAME": "x86-64" if self.family == "x86" else "generic",
            "NUMBA_CPU_FEATURES": features,
        }

    def extended(self, name: str, *needs: str, **abilities: bool) -> "InstructionSet":
        return replace(self, name=name, needs=(*self.needs, *needs), **abilities)  # type: ignore[arg-type]


_AVX2 = InstructionSet("AVX2", "x86", ("avx2", "fma"), lanes=8, tile=(4, 2))
_AVX512 = InstructionSet(
    "AVX-512", "x86", (*_AVX2.needs, "avx512f", "avx512bw", "avx512vl"), lanes=16, tile=(6, 4)
)
_VNNI = _AVX512.extended("AVX-512 VNNI", "avx512vnni", byte_dot=True)
_BF16 = _VNNI.extended("AVX-512 VNNI and BF16", "avx512bf16", bfloat16=True)
_NEON = InstructionSet(
    "NEON dotprod", "arm", ("neon", "lse", "dotprod"), lanes=4, tile=(6, 4), byte_dot=True
)

INSTRUCTION_SETS = (  # fastest first
    _BF16.extended("AMX", "amx-tile", "amx-int8", amx=True),
    _BF16,
    _VNNI,
    _AVX512,
    replace(_AVX2.extended("AVX-VNNI", "avxvnni", byte_dot=True), tile=(6, 2)),
    _AVX2,
    _NEON.extended("NEON i8mm", "i8mm"),
    _NEON,
    InstructionSet("portable", "portable", (), lanes=4, tile=(2, 4)),
)

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES count here, as they do for numba's code generator.
_PRESENT = usable_features(config.CPU_FEATURES)
CPU = f"{config.CPU_NAME or get_host_cpu_name()} {sorted(_PRESENT)}"
SUPPORTED = [choice for choice in INSTRUCTION_SETS if _PRESENT.issuperset(choice.needs)]
TARGET = SUPPORTED[0]  # what this process compiles for
