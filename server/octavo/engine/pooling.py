"""The engine for embeddings and rerank: whole texts from any requests, packed into steps."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import numpy.typing as npt

from octavo.protocol.messages import Capacity, Delta, PoolingRequest, Report, Stats, Text

Vectors = npt.NDArray[np.float32]


class Encoder(Protocol):
    def forward(self, texts: list[Text]) -> list[Vectors]:
        """A vector for each text, which the other texts have no effect on."""

    def shutdown(self) -> None: ...


@dataclass
class _Job:
    id: int
    texts: list[Text]
    tokens_left: int
    vectors: list[Vectors] = field(default_factory=list)
    scheduled: int = 0  # of the texts

    def schedule(self, room: int, at_least_one: bool = False) -> list[Text]:
        """Its next texts, up to so many tokens."""
        start, floor = self.scheduled, self.tokens_left - room
        while self.scheduled < len(self.texts):
            left = self.tokens_left - len(self.texts[self.scheduled].token_ids)
            if left < floor and not (at_least_one and self.scheduled == start):
                break
            self.tokens_left, self.scheduled = left, self.scheduled + 1
        return self.texts[start : self.scheduled]


class PoolingEngine:
    def __init__(self, encoder: Encoder, max_model_len: int, step_tokens: int) -> None:
        """A text of more than `step_tokens` has a step to itself."""
        (vector,) = encoder.forward([Text([0])])  # which also pages the weights in
        self.capacity = Capacity(max_model_len, 0, 0, len(vector))
        self._encoder, self._step_tokens = encoder, step_tokens
        self._jobs: dict[int, _Job] = {}  # oldest first
        self._is_oldest_due = True

    def add(self, request: PoolingRequest) -> None:
        lengths = [len(text.token_ids) for text in request.texts]
        if not 0 < min(lengths) <= max(lengths) <= self.capacity.max_model_len:
            raise ValueError("A text is empty or too long.")
        self._jobs[request.id] = _Job(request.id, request.texts, sum(lengths))

    def abort(self, request_id: int) -> None:
        self._jobs.pop(request_id, None)

    def has_work(self) -> bool:
        return bool(self._jobs)

    def step(self) -> Report:
        scheduled, deltas = self._schedule(), []
        if scheduled:
            vectors = self._encoder.forward([text for _, text in scheduled])
            for (job, _), vector in zip(scheduled, vectors, strict=True):
                job.vectors.append(vector)
                if len(job.vectors) == len(job.texts):
                    deltas.append(_result(self._jobs.pop(job.id)))
        running = sum(job.scheduled > 0 for job in self._jobs.values())
        return Report(deltas, Stats(running, len(self._jobs) - running))

    def shutdown(self) -> None:
        self._encoder.shutdown()

    def _schedule(self) -> list[tuple[_Job, Text]]:
        """The requests with least left to do go first, so that a query never waits for a batch of
        documents. In every other step the oldest gets a text before them, so that none starves."""
        jobs, room = list(self._jobs.values()), self._step_tokens
        turns = [(job, room) for job in sorted(jobs, key=lambda job: job.tokens_left)]
        if jobs and self._is_oldest_due:
            turns.insert(0, (jobs[0], 0))
        self._is_oldest_due = not self._is_oldest_due
        scheduled: list[tuple[_Job, Text]] = []
        for job, most in turns:
            texts = job.schedule(min(most, room), at_least_one=not scheduled)
            scheduled += [(job, text) for text in texts]
            room -= sum(len(text.token_ids) for text in texts)
        return scheduled


def _result(job: _Job) -> Delta:
    vectors = np.array(job.vectors, np.float32)
    if not np.isfinite(vectors).all():
        return Delta(job.id, finish_reason="error", error="The model's output was not finite.")
    return Delta(job.id, finish_reason="stop", vectors=vectors.tobytes())
