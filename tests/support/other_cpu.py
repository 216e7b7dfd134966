"""Runs the kernels as they are built for another instruction set, in a process of their own.

    other_cpu.py FUNCTION [ARGUMENT ...]

If this CPU has the set, numba's settings select it. If not, its kernels still run, with the few
instructions that the CPU lacks written out from Intel's pseudocode.
"""

import json
import sys
from pathlib import Path

import numpy as np
from llvmlite import ir

from octavo.simd import llvm, target
from octavo.simd.llvm import F32, I8, I16, I32, filled, shuffle, viewed


def _products(b, x, y, element, unsigned_x=False):
    """For each place in a 32-bit lane, the products of that place's elements."""
    x, y = viewed(b, x, element), viewed(b, y, element)
    wide, places = ir.VectorType(I32, x.type.count), 32 // element.width
    whole = b.mul((b.zext if unsigned_x else b.sext)(x, wide), b.sext(y, wide))
    return whole, [shuffle(b, whole, range(n, wide.count, places)) for n in range(places)]


def vpdpbusd(b, sums, x, y):
    for part in _products(b, x, y, I8, unsigned_x=True)[1]:
        sums = b.add(sums, part)
    return sums


def pmaddwd(b, x, y):
    return b.add(*_products(b, x, y, I16)[1])


def pmaddubsw(b, x, y):
    whole, _ = _products(b, x, y, I8, unsigned_x=True)
    sums = b.add(*(shuffle(b, whole, range(n, whole.type.count, 2)) for n in range(2)))
    for comparison, limit in (">", 32767), ("<", -32768):
        sums = b.select(
            b.icmp_signed(comparison, sums, filled(sums, limit)), filled(sums, limit), sums
        )
    return b.trunc(sums, ir.VectorType(I16, sums.type.count))


def pshufb(b, table, index):
    """For indices under 16."""
    result, lanes = table.type(None), range(table.type.count)
    for n in range(16):
        entries = shuffle(b, table, [lane // 16 * 16 + n for lane in lanes])
        result = b.select(b.icmp_unsigned("==", index, filled(index, n)), entries, result)
    return result


def dpbf16ps(b, sums, x, y):
    for widen in (lambda v: b.and_(v, filled(v, -1 << 16))), (lambda v: b.shl(v, filled(v, 16))):
        sums = b.fadd(sums, b.fmul(viewed(b, widen(x), F32), viewed(b, widen(y), F32)))
    return sums


STAND_INS = {
    "vpdpbusd": vpdpbusd,
    "vpdpwssd": lambda b, sums, x, y: b.add(sums, pmaddwd(b, x, y)),
    "dpbf16ps": dpbf16ps,
    "pmaddubs": pmaddubsw,
    "pmadd.ub": pmaddubsw,
    "pmaddw.d": pmaddwd,
    "pmadd.wd": pmaddwd,
    "pshuf.b": pshufb,
    "pause": lambda b: None,
}


def emulate(instruction_set):
    real_call = llvm.call
    if instruction_set.amx:
        import amx_model

        STAND_INS.update(amx_model.STAND_INS)

    def call(b, name, result, *arguments):
        if not name.startswith("llvm.x86"):
            return real_call(b, name, result, *arguments)
        (stand_in,) = [emit for part, emit in STAND_INS.items() if part in name]
        return stand_in(b, *arguments)

    llvm.call, target.TARGET = call, instruction_set


def print_assembly():
    import numba

    from octavo.simd import memory, minifloats, page_tiles, tiles

    @numba.njit("void(int64, int64)")
    def everything(place, rows):
        minifloats.widen_e4m3(place, rows)
        memory.add_to(place, memory.observe(rows))
        tiles.multiply_int8(place, place, rows, (place, rows), (place, rows), rows)
        page_tiles.multiply_pages(place, place, rows, (place, rows), (place, rows), rows)
        tiles.multiply_int16(place, place, rows, (place, rows), (place, rows), rows)
        tiles.multiply_bfloat16(place, place, rows, (place, rows), (place, rows), rows)

    print(target.TARGET.name, everything.inspect_asm(everything.signatures[0]), sep="\n")


def check_amx(folder, fault):
    """Prints why the software model is refused."""
    emulate(named("AMX"))
    zero = STAND_INS["tilezero"]
    STAND_INS["tilezero"] = {
        "wrong": lambda *_: None,
        "slow": lambda b, tile: (zero(b, tile), llvm.call(b, "usleep", I32, I32(20))),
    }[fault]
    from octavo.simd import amx_check, checks

    print(checks.run_check(amx_check.check_amx, Path(folder)).problem)


def named(name):
    return next(choice for choice in target.INSTRUCTION_SETS if choice.name == name)


def save_logits(job_file):
    job = json.loads(Path(job_file).read_text())
    wanted = named(job["name"])
    if job["emulate"]:
        emulate(wanted)
    assert wanted == target.TARGET
    from executors import CPU_FORMATS, logits_of

    from octavo.backends.cpu import backend, coded_checks, kernel_checks
    from octavo.engine.sampling_check import check_sampling
    from octavo.simd import checks

    kernels = checks.CompilingKernels(Path(job["out"]))  # the cache would take them for this CPU's
    coded = coded_checks.check_narrow, coded_checks.check_imported
    for check in kernel_checks.check_dense, kernel_checks.check_experts, check_sampling, *coded:
        check(kernels)
    backend.load_kernels = lambda *_: kernels
    from octavo.backends.choice import choose_backend
    from octavo.config.settings import Settings

    for number, (model, tokens) in enumerate(job["models"]):
        for weights, cache in CPU_FORMATS:
            formats = {"weights": weights, "kv_cache_dtype": cache}
            settings = Settings(model=model, cache_dir=job["cache_dir"], threads=1, **formats)
            logits = logits_of(choose_backend(settings).load().executor, tokens, chunk=41)
            np.save(Path(job["out"]) / f"{number}-{weights}-{cache}.npy", logits)
    for number, (model, weights) in enumerate(job["coded"]):
        formats = {"weights": weights, "kv_cache_dtype": "int8"}
        settings = Settings(model=model, cache_dir=job["cache_dir"], threads=1, **formats)
        logits = logits_of(choose_backend(settings).load().executor, list(range(42)), chunk=41)
        np.save(Path(job["out"]) / f"coded-{number}.npy", logits)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
