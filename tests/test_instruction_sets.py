"""The code that each instruction set compiles to. tests/processors runs it."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from octavo.simd import features
from octavo.simd.compiler import inline
from octavo.simd.memory import store_float
from octavo.simd.target import INSTRUCTION_SETS

SCRIPT = Path(__file__).parent / "support" / "other_cpu.py"
X86_SETS = [target for target in INSTRUCTION_SETS if target.family == "x86"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs are asked in other ways")
@pytest.mark.parametrize("is_allowed", [False, True])
def test_amx_counts_only_with_the_systems_permission(monkeypatch, is_allowed):
    monkeypatch.setattr(features, "get_host_cpu_features", lambda: "+amx-tile,+avx2,-avx512f")
    monkeypatch.setattr(features, "_request_amx", lambda: is_allowed)
    assert features.usable_features(None) == ({"amx-tile", "avx2"} if is_allowed else {"avx2"})


def test_a_store_survives_when_a_term_of_its_address_is_zero():
    """LLVM dropped such a store when it tuned for Zen 5, and with it a part of every key."""

    @inline
    def mark(first, second, count):
        target = first + second
        store_float(target + 4, 2)
        if count > 1:
            store_float(target, 1)

    @numba.njit
    def mark_rows(rows, count):
        mark(np.int64(rows[0].ctypes.data), 0 * count, count)
        mark(0 * count, np.int64(rows[1].ctypes.data), count)

    mark_rows(rows := np.zeros((2, 2), np.float32), 3)
    assert rows.tolist() == [[1, 2], [1, 2]]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs LLVM's x86 code generator")
@pytest.mark.parametrize("target", X86_SETS, ids=lambda target: target.name)
def test_tiles_compile_to_the_real_instructions(target):
    command = [sys.executable, SCRIPT, "print_assembly"]
    done = subprocess.run(
        command, env=os.environ | target.numba_settings, capture_output=True, text=True
    )
    name, _, assembly = done.stdout.partition("\n")
    assert name == target.name, done.stderr
    assert ("vpdpbusd" in assembly) == ("vpdpwssd" in assembly) == target.byte_dot
    assert ("tdpbsud" in assembly) == target.amx
    assert ("vdpbf16ps" in assembly) == target.bfloat16
    assert ("%zmm" in assembly) == (target.lanes == 16)


@pytest.mark.parametrize(("name", "dot", "others"), [("i8mm", "usdot", 0), ("dotprod", "sdot", 6)])
def test_arm_multiplies_by_lane_from_registers_and_orders_its_counters(name, dot, others):
    """qemu shows neither a spilled register nor a missing barrier, so this reads the code."""
    command = [sys.executable, SCRIPT.with_name("arm_assembly.py"), f"NEON {name}"]
    assembly = subprocess.check_output(command, text=True)
    loop = re.search(rf"^(\.LBB\w+):((?:(?!LBB).)*\t{dot}\t.*?)\t\1$", assembly, re.S | re.M)[2]
    on_vectors = re.findall(r"^\t(\w+)\t{? ?v\d", loop, re.M)
    assert on_vectors.count(dot) == 24
    assert len(on_vectors) <= 24 + others
    assert "[sp" not in loop
    assert re.findall(r"\t(lda\w+)\t", assembly) == ["ldar", "ldaddal"]
