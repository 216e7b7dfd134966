"""Integer weights in safetensors: AWQ, GPTQ and compressed-tensors. And gpt-oss's MXFP4.

Widths are read from each module's shapes, since a checkpoint may mix them.
"""

import functools
from collections.abc import Callable

import numpy as np

from octavo.diagnostics.errors import OctavoError
from octavo.models.formats.quantization import Packing
from octavo.models.formats.quantized import (
    E2M1_LEVELS,
    Array,
    Quantized,
    bit_fields,
    decoded,
    e8m0_scales,
    even_levels,
)
from octavo.models.formats.safetensors import Safetensors
from octavo.models.formats.views import View, Views

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of eight successive outputs


class _Module:
    """The tensors that make up one matrix."""

    def __init__(self, stored: Safetensors, prefix: str, packing: Packing) -> None:
        self._stored, self._prefix, self.packing = stored, prefix, packing
        self.used: set[str] = set()

    def has(self, name: str) -> bool:
        return self._prefix + name in self._stored.names

    def shape(
        self, name: str, axes: int | None = None, dtypes: str | None = None
    ) -> tuple[int, ...]:
        """Call it for each tensor that will be read."""
        self.require(self.has(name), f"has no {name}")
        self.used.add(full_name := self._prefix + name)
        shape, dtype = self._stored.shape(full_name), self._stored.dtype(full_name)
        fits = axes in (None, len(shape)) and 0 not in shape and dtype in (dtypes or dtype).split()
        self.require(fits, f"has {name} as {dtype} in shape {shape}")
        return shape

    def read(self, name: str, index: int | None = None) -> Array:
        return self._stored.read_any(self._prefix + name, index)

    def require(
        self, condition: object, fault: str = "has tensors that do not fit each other"
    ) -> None:
        if not condition:
            raise OctavoError(
                f"{self._stored.file_of(self._prefix)} is damaged, or not in the "
                f"{self.packing.layout} format that its config names: {self._prefix[:-1]} {fault}."
            )

    def groups(self, inputs: int, count: int, listed: str = "") -> Array:
        """Each input's. The last group may be short, and act-order lists them one by one."""
        if listed and self.has(listed):
            self.require(self.shape(listed, 1, "I32 I64") == (inputs,))
            if (groups := self.read(listed)).max() >= 0:  # compressed-tensors leaves -1s
                self.require(groups.min() >= 0 and groups.max() < count)
                return groups
        sizes = *self.packing.group_sizes, max(1, inputs // count)
        fitting = [size for size in sizes if -(-inputs // size) == count]
        self.require(fitting)
        return np.arange(inputs) // fitting[0]


def unpacked(stored: Safetensors, packing: Packing) -> Views:
    views: dict[str, View] = {}
    used: set[str] = set()
    for name in stored.names:
        for suffix, make in _MAKERS[packing.layout].items():
            if name.endswith(suffix) and (suffix != ".weight" or stored.dtype(name) == "I8"):
                stem = name.removesuffix(suffix)
                module = _Module(stored, stem + suffix[0], packing)
                views |= make(module, stem)
                used |= module.used
    return Views(views, stored, used)


def _fields(words: Array, bits: int, count: int) -> Array:
    """uint8 [rows, count]. Each row of int32 is one stream of bits, the lowest first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        return bit_fields(packed, bits)[:, :count]
    stream = np.unpackbits(packed, axis=1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(len(words), count, bits), axis=2, bitorder="little")[..., 0]


def _matrix(
    codes: Array, bits: int, scales: Array, zeros: Array | None, groups: Array
) -> Quantized:
    """scales * (codes - zeros), where both are [outputs, groups]."""
    order = np.argsort(groups, kind="stable") if (np.diff(groups) < 0).any() else None
    if order is not None:
        codes, groups = codes.take(order, 1), groups[order]
    runs = groups[:: np.gcd.reduce(np.bincount(groups))]  # of one length, each within a group
    scales, middle = decoded(scales), np.float32(2 ** (bits - 1))
    is_symmetric = zeros is None or (zeros == middle).all()
    offsets = None if zeros is None or is_symmetric else (scales * (middle - zeros)).take(runs, 1)
    codes = np.ascontiguousarray(codes)
    return Quantized(codes, even_levels(bits), scales.take(runs, 1), offsets, order)


def _awq(module: _Module, name: str) -> dict[str, View]:
    (inputs, words), (count, outputs) = module.shape("qweight", 2, "I32"), module.shape("scales", 2)
    module.require(outputs == 8 * words and module.shape("qzeros", 2, "I32") == (count, words))
    groups = module.groups(inputs, count)

    def nibbles(tensor: str) -> Array:
        fields = _fields(module.read(tensor), 4, outputs)
        return fields.reshape(-1, 8).take(_AWQ_PLACES, 1).reshape(fields.shape).T

    def read(_: int | None) -> Quantized:
        return _matrix(nibbles("qweight"), 4, module.read("scales").T, nibbles("qzeros"), groups)

    return {f"{name}.weight": View((outputs, inputs), read)}


def _gptq(module: _Module, name: str) -> dict[str, View]:
    (words, outputs), (count, zero_words) = (
        module.shape(x, 2, "I32") for x in ("qweight", "qzeros")
    )
    bits = 32 * zero_words // outputs
    module.require(2 <= bits <= 8 and module.shape("scales", 2) == (count, outputs))
    inputs = 32 * words // bits
    groups = module.groups(inputs, count, "g_idx")

    def read(_: int | None) -> Quantized:
        zeros = _fields(module.read("qzeros"), bits, outputs).T
        if module.packing.layout == "gptq":  # the first version stores them one too low
            zeros = (zeros + 1) & (2**bits - 1)
        codes = _fields(module.read("qweight").T, bits, inputs)
        return _matrix(codes, bits, module.read("scales").T, zeros, groups)

    return {f"{name}.weight": View((outputs, inputs), read)}


def _compressed(module: _Module, name: str, is_packed: bool) -> dict[str, View]:
    """Its codes are signed: in bytes as they are, or packed with half their range added."""
    if is_packed:
        outputs, words = module.shape("weight_packed", 2, "I32")
        module.require(module.shape("weight_shape", 1, "I32 I64") == (2,))
        inputs = int(module.read("weight_shape")[1])
        widths = [bits for bits in range(2, 9) if -(-inputs * bits // 32) == words]
        module.require(widths)
        bits = widths[-1]
    else:
        (outputs, inputs), bits = module.shape("weight", 2), 8
    scales_shape = module.shape("weight_scale")
    is_single = scales_shape in ((), (1,), (1, 1))
    module.require(is_single or (len(scales_shape) == 2 and scales_shape[0] == outputs))
    shape = outputs, 1 if is_single else scales_shape[1]
    groups = module.groups(inputs, shape[1], "weight_g_idx")
    if has_zeros := module.has("weight_zero_point"):
        zeros_shape: tuple[int, ...]
        if is_packed and not is_single:  # along the outputs
            zeros_type, zeros_shape = "I32", (-(-outputs * bits // 32), shape[1])
        else:
            zeros_type, zeros_shape = "I8", scales_shape
        module.require(module.shape("weight_zero_point", None, zeros_type) == zeros_shape)

    def unsigned(values: Array, count: int) -> Array:
        if values.dtype == np.int32:
            return _fields(values, bits, count)
        return values.view(np.uint8) + np.uint8(2 ** (bits - 1))

    def read(_: int | None) -> Quantized:
        codes = unsigned(module.read("weight_packed" if is_packed else "weight"), inputs)
        scales, zeros = np.broadcast_to(module.read("weight_scale"), shape), None
        if has_zeros:
            zeros = unsigned(np.atleast_2d(module.read("weight_zero_point")).T, outputs).T
        return _matrix(codes, bits, scales, zeros, groups)

    return {f"{name}.weight": View((outputs, inputs), read)}


def _mxfp4(module: _Module, name: str) -> dict[str, View]:
    """Offered for each expert: gpt-oss's stacked tensors would have to be transposed."""
    experts, outputs, groups = module.shape("scales", 3, "U8 F8_E8M0")
    module.require(module.shape("blocks", 4, "U8") == (experts, outputs, groups, 16))
    module.require(module.shape("bias", 2) == (experts, outputs))

    def read(expert: int | None) -> Quantized:
        codes = bit_fields(module.read("blocks", expert).reshape(outputs, -1), 4)
        exponents = module.read("scales", expert).view(np.uint8)
        return Quantized(codes, E2M1_LEVELS, e8m0_scales(exponents))

    parent, _, own = name.rpartition(".")
    stacks = {
        "weight": View((outputs, 32 * groups), read, experts),
        "bias": View((outputs,), functools.partial(module.read, "bias"), experts),
    }
    return {
        f"{parent}.{n}.{own}.{kind}": stack.expert(n)
        for kind, stack in stacks.items()
        for n in range(experts)
    }


# For each layout, by how the name of the tensor with the codes ends.
_MAKERS: dict[str, dict[str, Callable[[_Module, str], dict[str, View]]]] = {
    "awq": {".qweight": _awq},
    "gptq": {".qweight": _gptq},
    "gptq_v2": {".qweight": _gptq},
    "compressed-tensors": {
        ".weight_packed": functools.partial(_compressed, is_packed=True),
        ".weight": functools.partial(_compressed, is_packed=False),
    },
    "mxfp4": {"_blocks": _mxfp4},
}
