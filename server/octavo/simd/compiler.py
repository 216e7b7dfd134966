"""Decorators that make kernels of Python functions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import msgspec
import numba
from numba import types

from octavo.simd.structs import numba_type

# Kernels never allocate, so numba's reference counting would be pure overhead.
_OPTIONS = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """A function that only other kernels call. It is compiled into each entry that does."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """A small kernel, worth a copy in each caller."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


class MachineCode(msgspec.Struct, frozen=True):
    symbol: str
    object_file: bytes


@dataclass(frozen=True)
class Entry[**Parameters, Result]:
    """A kernel that is compiled and cached by itself, and called by address: see `Kernels`.

    It takes structs and 64-bit ints and floats, as annotated, and returns such a number or None.
    """

    function: Callable[Parameters, Result]

    @property
    def name(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}"

    @property
    def annotations(self) -> tuple[list[Any], Any]:
        """Of the parameters, and of the result."""
        *parameters, result = inspect.get_annotations(self.function).values()
        return parameters, result

    def compile(self) -> MachineCode:
        def kind(annotation: Any) -> types.Type:
            return {float: types.float64, None: types.none}.get(annotation) or numba_type(
                annotation
            )

        parameters, result = self.annotations
        dispatcher = numba.njit(kind(result)(*map(kind, parameters)), **_OPTIONS)(self.function)
        (compiled,) = dispatcher.overloads.values()
        _, _, (object_file, _) = compiled.library.serialize_using_object_code()
        return MachineCode(compiled.fndesc.llvm_func_name, object_file)


entry = Entry
