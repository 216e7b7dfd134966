"""Gives out kernels that have passed their checks on this kind of CPU, compiled if need be."""

import contextlib
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import llvmlite
import msgspec
import numba
import xxhash

from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import progress
from octavo.simd.amx_check import check_amx
from octavo.simd.checks import Check, Outcome
from octavo.simd.code_files import read_checked, source_digest, write_checked
from octavo.simd.compiler import MachineCode
from octavo.simd.linker import Kernels
from octavo.simd.target import CPU, SUPPORTED, TARGET, InstructionSet

log = logging.getLogger(__name__)

_CRASHES = signal.SIGILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGABRT
_TIMING = threading.Lock()  # the AMX check times itself, so other threads wait for its verdict


def load_kernels(cache_dir: Path, checks: Sequence[Check]) -> Kernels:
    """The entries that `checks` use, for the fastest instruction set that passes them all."""
    for instruction_set in SUPPORTED:
        code: dict[str, MachineCode] = {}
        for check in _with_own(instruction_set, checks):
            file = _outcome_file(cache_dir, instruction_set, check)
            with _TIMING if check is check_amx else contextlib.nullcontext():
                if not (outcome := read_checked(file, Outcome)):
                    write_checked(file, outcome := _run(check, instruction_set, file.parent))
            if outcome.problem:
                log.warning(
                    "The %s kernels failed their check on this CPU (%s), so simpler ones are used",
                    instruction_set.name,
                    outcome.problem,
                )
                break
            code = outcome.code | code
        else:
            return Kernels(instruction_set, code)
    raise OctavoError(
        "No kernels compute correctly on this CPU. Try another version of numba, and report this."
    )


def expected_instruction_set(cache_dir: Path, checks: Sequence[Check]) -> InstructionSet:
    """What `load_kernels` will try first, by what is known already. It compiles nothing."""
    for candidate in SUPPORTED:
        files = (_outcome_file(cache_dir, candidate, c) for c in _with_own(candidate, checks))
        outcomes = (read_checked(file, Outcome) for file in files)
        if not any(outcome and outcome.problem for outcome in outcomes):
            break
    return candidate


def _with_own(instruction_set: InstructionSet, checks: Sequence[Check]) -> Sequence[Check]:
    return [check_amx, *checks] if instruction_set.amx else checks


def _outcome_file(cache_dir: Path, instruction_set: InstructionSet, check: Check) -> Path:
    machine = xxhash.xxh3_64_hexdigest(f"{CPU} {numba.__version__} {llvmlite.__version__}".encode())
    folder = re.sub(r"\W", "-", f"{instruction_set.name} {machine}").lower()
    return cache_dir / "kernels" / folder / f"{check.__name__}-{source_digest(check)}.outcome"


def _run(check: Check, instruction_set: InstructionSet, folder: Path) -> Outcome:
    command = [sys.executable, "-P", "-c", "from octavo.simd.checks import main; main()"]
    # A fallback also drops the tuning for this CPU, which is the likelier culprit. On Arm, LLVM
    # must be told of the features.
    is_tuned = instruction_set == TARGET and TARGET.family != "arm"
    chosen = {} if is_tuned else instruction_set.numba_settings
    subject = check.__name__.removeprefix("check_")
    with progress(f"Compiling and checking the {subject} kernels", 1):
        done = subprocess.run(
            command,
            input=pickle.dumps((check, folder)),
            stdout=subprocess.PIPE,
            env=os.environ | chosen,
        )
    if -done.returncode in _CRASHES:
        return Outcome(problem=f"they crash with {signal.Signals(-done.returncode).name}")
    if done.returncode:
        cause = (
            "was killed, perhaps for lack of memory" if done.returncode < 0 else "failed as above"
        )
        raise OctavoError(f"Compiling the {subject} kernels {cause}.")
    return msgspec.msgpack.decode(done.stdout, type=Outcome)
