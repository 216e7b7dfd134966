"""FP8 weights with scales, as compressed-tensors and native `fp8` checkpoints store them."""

import numpy as np

from octavo.diagnostics.errors import OctavoError, UnsupportedModel
from octavo.models.formats.quantized import Quantized, decoded
from octavo.models.formats.tensors import Array, Tensors

_SUFFIXES = "_scale_inv", "_scale"  # despite its name, the first multiplies too


class Fp8:
    """Widens them. Scales are for a whole tensor, for each output, or for each `block`."""

    def __init__(self, stored: Tensors, block: tuple[int, int] | None) -> None:
        self._stored, self._block, self.shape = stored, block, stored.shape
        scales = {name + suffix for name in stored.names for suffix in _SUFFIXES}
        self.names = set(stored.names) - scales

    def read(self, name: str, index: int | None = None) -> Array | Quantized:
        values = self._stored.read(name, index)
        if isinstance(values, Quantized) or values.itemsize > 1:
            return values
        for scales_name in (name + suffix for suffix in _SUFFIXES):
            if scales_name in self._stored.names:
                scales = decoded(self._stored.read(scales_name))
                scales = scales if index is None or scales.size == 1 else scales[index]
                return values.astype(np.float32) * self._spread(name, scales, *values.shape)
        raise OctavoError(f"The checkpoint has no scales for the FP8 tensor {name}.")

    def _spread(self, name: str, scales: Array, rows: int, columns: int) -> Array:
        if self._block and scales.ndim == 2:
            tall, wide = self._block
            if scales.shape == (-(-rows // tall), -(-columns // wide)):
                return scales.repeat(tall, 0)[:rows].repeat(wide, 1)[:, :columns]
        if scales.size not in (1, rows):
            raise UnsupportedModel(f"the cpu back end cannot place the FP8 scales of {name}")
        return scales.reshape(-1, 1)
