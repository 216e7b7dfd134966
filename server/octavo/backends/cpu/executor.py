"""The `cpu` back end's `Executor`."""

from octavo.backends.cpu.architecture import Architecture
from octavo.backends.cpu.forward import Forward, build_decoder
from octavo.backends.cpu.kernels.layout import BLOCK_TOKENS
from octavo.backends.cpu.weights import Weights
from octavo.engine.interfaces import Batch, Logits


class CpuExecutor:
    block_tokens = BLOCK_TOKENS

    def __init__(
        self,
        arch: Architecture,
        weights: Weights,
        cache_formats: list[str],
        *,
        block_count: int,
        threads: int,
        max_rows: int,
    ) -> None:
        self.block_count = block_count
        self._weights, self._embeddings = weights, weights.embeddings()
        self._decoder = build_decoder(arch, weights.matrices(), cache_formats, block_count)
        self._forward = Forward(arch, threads, max_rows, max_rows)

    def forward(self, batch: Batch) -> Logits:
        embedded = self._forward.embed(self._embeddings, batch.token_ids)
        return self._forward.run(self._decoder, batch, embedded)

    def shutdown(self) -> None:
        self._forward.close()
