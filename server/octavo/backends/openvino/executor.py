"""The `openvino` back end's `Executor`."""

import math

import numpy as np
import openvino as ov

from octavo.backends.openvino.graph import CACHE_PREFIXES, LAST_POSITION, LOGIT_ROWS, STEP_INPUTS
from octavo.engine.cache.groups import NOT_RECURRENT, CacheGroup, Full
from octavo.engine.interfaces import Batch, Logits


class CacheLayout:
    """The plugin decides it, so it is read from the compiled model."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        ports = [port for port in compiled.inputs if port.any_name.startswith(CACHE_PREFIXES)]
        self.blocks = {
            port.any_name: (
                port.element_type,
                [d.get_length() for d in list(port.partial_shape)[1:]],
            )
            for port in ports
        }
        # From the values, [heads, tokens, size]: keys may have extra rows for their scales.
        self.block_tokens: int = self.blocks["value_cache.0"][1][1]
        self.block_bytes = sum(
            kind.bitwidth * math.prod(shape) // 8 for kind, shape in self.blocks.values()
        )
        self.dtype: str = self.blocks["key_cache.0"][0].get_type_name()


class OpenVinoExecutor:
    cache_groups: tuple[CacheGroup, ...] = (Full(),)
    recurrent = NOT_RECURRENT

    def __init__(
        self,
        compiled: ov.CompiledModel,
        layout: CacheLayout,
        block_count: int,
        max_model_len: int,
        on_cpu: bool,
    ) -> None:
        self._last_position = max_model_len - 1
        self.block_tokens, self.block_count = layout.block_tokens, block_count
        self._compiled, self._request = compiled, compiled.create_infer_request()
        for name, (kind, block_shape) in layout.blocks.items():
            shape = ov.Shape([block_count, *block_shape])
            cache = (
                ov.Tensor(kind, shape)
                if on_cpu
                else compiled.get_context().create_tensor(kind, shape, {})
            )
            self._request.set_tensor(name, cache)
        self._inputs = {
            name: port.element_type.to_dtype()
            for port in compiled.inputs
            for name in port.get_names() & STEP_INPUTS
        }

    def forward(self, batch: Batch) -> Logits:
        values = {
            "input_ids": batch.token_ids,
            "position_ids": batch.positions,
            "past_lens": batch.positions[batch.token_starts[:-1]],
            "subsequence_begins": batch.token_starts,
            "block_indices": batch.block_ids,
            "block_indices_begins": batch.block_starts,
            "max_context_len": batch.positions.max() + 1,
            LOGIT_ROWS: batch.logit_rows,
            LAST_POSITION: self._last_position,
        }
        for name, dtype in self._inputs.items():
            self._request.set_tensor(name, ov.Tensor(np.array(values[name], dtype)))
        self._request.start_async()  # on one thread, `infer` returns normally when it fails
        self._request.wait()
        logits: Logits = self._request.get_tensor("logits").data
        return logits.reshape(-1, logits.shape[-1])

    def shutdown(self) -> None:
        del self._request
        self._compiled.release_memory()
