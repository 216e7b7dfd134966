"""Decorators that compile kernels, and the disk cache of their machine code."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so numba's reference counting would be pure overhead.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """A function that only other kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: Function) -> Function:
    """A small kernel, worth a copy in each caller."""
    compiled = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
    return cast(Function, compiled)


def entry(function: Function) -> Function:
    """A kernel that Python calls. It runs without the GIL."""
    return cast(Function, numba.njit(nogil=True, **_OPTIONS)(function))


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    """A damaged file or a full disk costs a compilation, and nothing more."""

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling raises all kinds
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, compiled)


def cache_machine_code(cache_dir: Path, *entries: Any) -> None:
    """Keep what `entries` compile to. Call it before they first run.

    numba keys its cache by CPU and by the entry's own file. The folder's name covers the rest: any
    source file that the entry might call into.
    """
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        if path.parent.name in ("simd", "kernels") or path.stem.endswith("_kernels"):
            digest.update(path.read_bytes())
    folder = cache_dir / "kernels" / digest.hexdigest()[:16]
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):  # or numba would use a folder whose name covers nothing
        numba.config.CACHE_DIR = str(folder)
        for function in entries:
            function._cache = _ForgivingCache(function.py_func)
