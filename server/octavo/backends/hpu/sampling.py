"""Samples as each request asks, in the plugin's model runner. vllm-gaudi 0.26 alone does not:

- It never tells vLLM's logits processors about requests: `logit_bias`, `min_p` and `min_tokens`.
- Its penalties see no output, which stays on the card under asynchronous scheduling.
- Requests get each other's settings when it reorders its batch, or the batch has a grammar.
- A batch's padding draws from the first request's seed.
"""

from dataclasses import replace
from typing import Any

import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import SamplerOutput
from vllm.v1.sample.logits_processor import BUILTIN_LOGITS_PROCESSORS, BatchUpdate, LogitsProcessors
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.sampler import Sampler


def _reads_output(params: SamplingParams) -> bool:
    penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
    return bool(params.min_tokens or penalties != (0, 0, 1))


def _is_plain(params: SamplingParams) -> bool:
    return not (_reads_output(params) or params.logit_bias or params.min_p) and params.seed is None


class FaithfulSampling:
    """Takes the place of the runner's `_run_sampling`."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._run_plain = runner, runner._run_sampling
        # The runner's own is compiled, and would compile again for each length of output.
        self._sampler = Sampler()
        self._batch_order: list[str] = []
        self._outputs: dict[str, list[int]] = {}
        self._on_card: tuple[dict[str, int], torch.Tensor] | None = None  # rows, and their tokens

    def __call__(
        self,
        batch_changed: bool,
        logits_device: torch.Tensor,
        request_ids: list[str],
        pad_to: int | None = None,
        logits_requests: list[str] | None = None,
    ) -> tuple[SamplerOutput, SamplingMetadata]:
        batch = self._runner.input_batch
        if batch.req_ids != self._batch_order:
            self._batch_order = batch.req_ids.copy()
            batch.refresh_sampling_metadata()
        # The logits' rows are in the batch's order, whatever order the ids come in.
        ids = sorted(logits_requests or request_ids, key=batch.req_id_to_index.__getitem__)
        self._fetch_outputs()
        if all(_is_plain(self._runner.requests[id].sampling_params) for id in batch.req_ids):
            return self._run_plain(batch_changed, logits_device, ids, pad_to)  # type: ignore[no-any-return]
        return self._run_in_full(logits_device[: len(ids)], ids)

    def _fetch_outputs(self) -> None:
        """Reads the last tokens back only now, when the next forward pass is under way."""
        if self._on_card:
            rows, tokens = self._on_card[0], self._on_card[1].flatten().tolist()
            for id, row in rows.items():
                self._outputs.setdefault(id, []).append(tokens[row])
            self._on_card = None
        for id in self._outputs.keys() - self._runner.requests.keys():
            del self._outputs[id]

    def _run_in_full(
        self, logits: torch.Tensor, ids: list[str]
    ) -> tuple[SamplerOutput, SamplingMetadata]:
        runner, batch = self._runner, self._runner.input_batch
        params: list[SamplingParams] = [runner.requests[id].sampling_params for id in ids]
        outputs = [self._outputs.get(id, []) for id in ids]
        # A prompt that is not complete has a row too, whose token is thrown away.
        rows = {
            id: row
            for row, id in enumerate(ids)
            if batch.req_id_to_index[id] not in runner.invalid_req_indices
        }

        processors = LogitsProcessors(
            kind(runner.vllm_config, runner.device, False) for kind in BUILTIN_LOGITS_PROCESSORS
        )
        added = [(row, params[row], None, outputs[row]) for row in range(len(ids))]
        for processor in processors.all:
            processor.update_state(BatchUpdate(len(ids), removed=[], added=added, moved=[]))
        metadata: SamplingMetadata = batch.make_selective_sampling_metadata(
            list(zip(ids, outputs, strict=True)), skip_copy=True
        )
        seeded = {row: draws for row, draws in metadata.generators.items() if ids[row] in rows}
        metadata = replace(metadata, logitsprocs=processors, generators=seeded)

        sampled: SamplerOutput = self._sampler(logits, metadata)
        if followed := {id: row for id, row in rows.items() if _reads_output(params[row])}:
            self._on_card = followed, sampled.sampled_token_ids
        return sampled, metadata
