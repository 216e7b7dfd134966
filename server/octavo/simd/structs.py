"""C-like structs, which are how Python hands data to kernels.

A struct's class lists its fields as a dataclass does. Python makes it once and never changes it; it
keeps alive the arrays that it points to. A kernel gets it by reference, and reads the same names.
"""

import ctypes
import dataclasses
import functools
import inspect
import operator
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, dataclass_transform, get_args, get_origin

import numpy as np
from numba import types
from numba.core.datamodel.models import PointerModel, RecordModel
from numba.extending import lower_builtin, register_model

# To Python these are contiguous arrays, or None. Fields may also be an `int` (64 bits), a `bool`,
# a `float` (32 bits), another struct, or a `Sequence` of structs.
Address = Annotated[Any, types.int64]  # to a kernel, an integer: zero for None
Integers = Annotated[Any, types.CPointer(types.int32)]  # to a kernel, indexed with no bounds check
Floats = Annotated[Any, types.CPointer(types.float32)]

_SCALARS = {int: types.int64, bool: types.int64, float: types.float32}


class _Record(types.Record):  # type: ignore[misc]
    """numba's own record takes its dtype from its fields, which rules out pointers."""

    @property
    def dtype(self) -> np.dtype[np.void]:
        return np.dtype((np.void, self.size))


class _StructPointer(types.CPointer):  # type: ignore[misc]
    """numba's own pointer would copy the struct that it indexes."""


register_model(_Record)(RecordModel)
register_model(_StructPointer)(PointerModel)
lower_builtin(operator.getitem, _StructPointer, types.Integer)(
    lambda context, b, signature, values: b.gep(values[0], [values[1]])
)


def numba_type(annotation: Any) -> types.Type:
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1]
    if get_origin(annotation) is Sequence:
        return _StructPointer(get_args(annotation)[0].record)
    return _SCALARS.get(annotation) or annotation.record


@dataclass_transform(frozen_default=True, eq_default=False)
class Struct:
    dtype: ClassVar[np.dtype[np.void]]
    record: ClassVar[types.Record]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        fields = inspect.get_annotations(cls)
        layout = [
            (name, np.float32 if kind is float else getattr(kind, "dtype", np.int64))
            for name, kind in fields.items()
        ]
        cls.dtype = np.dtype(layout, align=True)
        offsets: Any = cls.dtype.fields or {}
        members = [
            (name, {"type": numba_type(kind), "offset": offsets[name][1]})
            for name, kind in fields.items()
        ]
        cls.record = _Record(members, cls.dtype.itemsize, aligned=True)

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.dtype.names or ()}

    @property
    def address(self) -> int:
        return self._as_parameter_.value or 0

    @functools.cached_property
    def _as_parameter_(self) -> ctypes.c_void_p:
        """What ctypes passes for this object."""
        return ctypes.c_void_p(self._keep(np.array(self._values, self.dtype)))

    @functools.cached_property
    def _values(self) -> tuple[object, ...]:
        return tuple(map(self._encode, self.fields().values()))

    def _encode(self, value: Any) -> object:
        if isinstance(value, Struct):
            return value._values
        if isinstance(value, list | tuple):
            return len(value) and self._keep(np.array([x._values for x in value], value[0].dtype))
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            return value.ctypes.data
        return value or 0

    def _keep(self, array: np.ndarray[Any, Any]) -> int:
        vars(self).setdefault("_kept", []).append(array)
        return array.ctypes.data
