"""Those of the instruction set that this process compiles for."""

from octavo.simd.neon import Neon
from octavo.simd.portable import Portable
from octavo.simd.target import TARGET
from octavo.simd.x86 import X86

INSTRUCTIONS = {"x86": X86, "arm": Neon, "portable": Portable}[TARGET.family]()
