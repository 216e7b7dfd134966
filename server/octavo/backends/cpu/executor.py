"""The `cpu` back end's `Executor`."""

from octavo.backends.cpu.cache_layout import CacheLayout
from octavo.backends.cpu.kernels.pages import BLOCK_TOKENS
from octavo.backends.cpu.lower import Lowered, Stage
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.weights import Weights
from octavo.engine.interfaces import Batch, Logits
from octavo.models.spec import ModelSpec


class CpuExecutor:
    block_tokens = BLOCK_TOKENS

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        layout: CacheLayout,
        block_count: int,
        workspace: Workspace,
    ) -> None:
        self.block_count, self.cache_groups = block_count, layout.groups
        self.recurrent = layout.recurrent
        self._vocab_size, self._weights, self._workspace = spec.vocab_size, weights, workspace
        self._layout, self._blocks = layout, layout.allocate(block_count)
        stages = [
            Stage(
                blocks,
                weights.stages[index],
                layout.pages(self._blocks, index),
                layout.states(self._blocks, index),
            )
            for index, blocks in enumerate(spec.stages)
        ]
        self._model = Lowered(workspace, spec.hidden_size, stages)

    def forward(self, batch: Batch) -> Logits:
        self._layout.clear_new_blocks(self._blocks, batch)
        logits = self._model.run(batch, self._weights.embed(batch.token_ids))
        return logits[:, : self._vocab_size]

    def shutdown(self) -> None:
        self._workspace.team.close()
