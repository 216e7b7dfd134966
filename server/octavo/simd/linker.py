"""Loads entries' machine code, and calls it: from Python, or from another entry.

Entries keep numba's calling convention, in which two pointers go before the arguments: where to
put the result, and where to put an exception. Kernels raise none.
"""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from octavo.simd.compiler import Entry, MachineCode
from octavo.simd.llvm import I32, I64, Builder, Value
from octavo.simd.target import InstructionSet

_C_TYPES: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_double}


class Kernels:
    """Entries for one instruction set. Their addresses are good for as long as this lives."""

    def __init__(self, instruction_set: InstructionSet, code: Mapping[str, MachineCode]) -> None:
        self.instruction_set, self.code = instruction_set, dict(code)
        self._loaded: dict[str, tuple[int, binding.ExecutionEngine]] = {}

    def machine_code(self, entry: Entry[..., Any]) -> MachineCode:
        if entry.name not in self.code:
            raise LookupError(f"No check has run the kernel {entry.name}, so it may not be used.")
        return self.code[entry.name]

    def address(self, entry: Entry[..., Any]) -> int:
        if entry.name not in self._loaded:
            code = self.machine_code(entry)
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            # An engine for each, since entries that were compiled apart may reuse a symbol.
            machine = binding.Target.from_default_triple().create_target_machine(jit=True)
            engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
            engine.add_object_file(binding.ObjectFileRef.from_data(code.object_file))
            engine.finalize_object()
            self._loaded[entry.name] = engine.get_function_address(code.symbol), engine
        return self._loaded[entry.name][0]

    def bind[**Parameters, Result](
        self, entry: Entry[Parameters, Result]
    ) -> Callable[Parameters, Result]:
        """For Python to call. It runs without the GIL."""
        parameters, result = entry.annotations
        slots = _C_TYPES.get(result, ctypes.c_void_p) * 2
        kinds = [_C_TYPES.get(parameter, ctypes.c_void_p) for parameter in parameters]
        prototype = ctypes.CFUNCTYPE(ctypes.c_int32, slots, slots, *kinds)
        function = prototype(self.address(entry))

        def call(*arguments: Any, _keep_loaded: Kernels = self) -> Any:
            function(returned := slots(), slots(), *arguments)
            return returned[0]

        return call  # type: ignore[return-value]


@intrinsic  # type: ignore[untyped-decorator]
def call_entry(_: object, address: Any, *arguments: Any) -> Any:
    """Calls the entry at `address` with ints and structs, or structs' addresses. Returns an int."""

    def generate(context: Any, b: Builder, signature: Any, values: list[Value]) -> Value:
        slots = [cgutils.alloca_once(b, I64) for _ in range(2)]
        given = [
            context.cast(b, value, kind, types.int64) if isinstance(kind, types.Integer) else value
            for value, kind in zip(cgutils.unpack_tuple(b, values[1]), arguments, strict=True)
        ]
        kind = ir.FunctionType(I32, [value.type for value in slots + given])
        b.call(b.inttoptr(values[0], kind.as_pointer()), slots + given)
        return b.load(slots[0])

    return types.int64(types.int64, types.StarArgTuple.from_types(arguments)), generate
