"""What this CPU has and the operating system lets this process use, by LLVM's names."""

import ctypes
import platform
import subprocess
import sys

from numba.core.codegen import get_host_cpu_features

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # in Linux on x86-64
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM = {  # Linux's word and bit, and macOS's name
    "lse": (_AT_HWCAP, 8, "FEAT_LSE"),
    "dotprod": (_AT_HWCAP, 20, "FEAT_DotProd"),
    "i8mm": (_AT_HWCAP2, 13, "FEAT_I8MM"),
}


def usable_features(chosen: str | None) -> set[str]:
    """`chosen` overrules the CPU, with a list such as "+avx2,+fma"."""
    if chosen is None and platform.machine() in ("aarch64", "arm64"):  # LLVM misses some there
        return {"neon", *_arm_features()}
    listed = get_host_cpu_features() if chosen is None else chosen
    features = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    if "amx-tile" in features and not _request_amx() and chosen is None:
        features.remove("amx-tile")
    return features


def _request_amx() -> bool:
    """For all of the process's threads. Without it, a tile instruction raises SIGILL."""
    return not ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)


def _arm_features() -> list[str]:
    if sys.platform == "darwin":
        lines = subprocess.check_output(["/usr/sbin/sysctl", "hw.optional"], text=True).splitlines()
        return [name for name, (*_, key) in _ARM.items() if f"hw.optional.arm.{key}: 1" in lines]
    getauxval = ctypes.CDLL(None).getauxval
    return [name for name, (word, bit, _) in _ARM.items() if getauxval(word) >> bit & 1]
