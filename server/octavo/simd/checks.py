"""Compiles the entries that a check uses, and runs it. `kernel_cache` starts this as a process.

Compilers have faults, on new CPUs above all: LLVM once dropped a store when it tuned for Zen 5. So
code is used only after it has matched a plain reference, here, where a crash does no harm.
"""

import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

from octavo.simd.code_files import read_checked, source_digest, write_checked
from octavo.simd.compiler import Entry, MachineCode
from octavo.simd.linker import Kernels
from octavo.simd.target import TARGET

Check = Callable[[Kernels], None]  # a module's function, which calls `expect_close`


class Mismatch(Exception):
    pass


class Outcome(msgspec.Struct, frozen=True):
    code: dict[str, MachineCode] = {}  # of the entries that passed
    problem: str = ""


def expect_close(subject: str, got: npt.ArrayLike, expected: npt.ArrayLike, bound: float) -> None:
    """`bound` is on each row's relative error."""
    got, expected = np.atleast_2d(got, expected)
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    if not errors.max() <= bound:
        raise Mismatch(f"{subject} is off by {errors.max():.2g}")


class CompilingKernels(Kernels):
    """Compiles each entry when it is first asked for, unless `folder` has it."""

    def __init__(self, folder: Path) -> None:
        super().__init__(TARGET, {})
        self._folder = folder

    def machine_code(self, entry: Entry[..., Any]) -> MachineCode:
        file = self._folder / f"{entry.name}-{source_digest(entry.function)}.o"
        if not (code := read_checked(file, MachineCode)):
            write_checked(file, code := entry.compile())
        return self.code.setdefault(entry.name, code)


def run_check(check: Check, folder: Path) -> Outcome:
    try:
        check(kernels := CompilingKernels(folder))
    except Mismatch as mismatch:
        return Outcome(problem=str(mismatch))
    return Outcome(kernels.code)


def main() -> None:
    """Reads a check and a folder from standard input, and writes the outcome to standard output."""
    with open(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # libraries print
        output.write(msgspec.msgpack.encode(run_check(*pickle.load(sys.stdin.buffer))))
