"""Which dot-product instructions the compiled code may use."""

from dataclasses import dataclass

from llvmlite.binding import get_host_cpu_name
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

    @property
    def numba_settings(self) -> dict[str, str]:
        """The environment in which numba compiles for this set and no more."""
        features = ",".join(f"+{feature}" for feature in self.needs)
        return {
            "NUMBA_CPU_NAME": "x86-64" if self.x86 else "generic",
            "NUMBA_CPU_FEATURES": features,
        }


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

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES count here, as they do for numba's code generator.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_PRESENT = {feature[1:] for feature in _FEATURES.split(",") if feature.startswith("+")}
CPU = f"{config.CPU_NAME or get_host_cpu_name()} {_FEATURES}"
SUPPORTED = [choice for choice in INSTRUCTION_SETS if _PRESENT.issuperset(choice.needs)]
TARGET = SUPPORTED[0]  # what this process compiles for
