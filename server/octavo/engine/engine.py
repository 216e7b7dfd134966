"""The step loop: schedule, run the model, sample."""

import concurrent.futures
import logging
import time
from collections.abc import Collection
from concurrent.futures import Future

import numpy as np

from octavo.engine.cache.manager import CacheManager
from octavo.engine.clock import StepClock
from octavo.engine.grammar import MASK_WAIT_S, Grammar, GrammarCompiler, GrammarError
from octavo.engine.interfaces import Batch, Chunk, Executor, Logits
from octavo.engine.logits_row import LogitsRow, NonFiniteLogits
from octavo.engine.scheduler import Scheduler
from octavo.engine.sequence import Sequence
from octavo.engine.speculation import Speculator
from octavo.protocol.messages import Capacity, Delta, Report, Request, Stats

log = logging.getLogger(__name__)

_COMPILE_POLL_S = 0.005


def _failure(request_id: int, error: Exception) -> Delta:
    """Whatever goes wrong with one request ends only that one."""
    if isinstance(error, GrammarError):
        return error.delta(request_id)
    if isinstance(error, NonFiniteLogits):
        return Delta(request_id, finish_reason="error", error="The model's output was not finite.")
    log.error("A request failed", exc_info=error)
    return Delta(request_id, finish_reason="error", error="The server's log has the cause.")


class PagedEngine:
    def __init__(
        self,
        executor: Executor,
        grammars: GrammarCompiler,
        row: LogitsRow,
        clock: StepClock,
        *,
        max_model_len: int,
        max_running: int,
        step_tokens: int,
        speculator: Speculator | None,
        message_ends: Collection[int] = (),
    ) -> None:
        blocks = executor.block_count // len(executor.cache_groups)  # as if each held every layer
        self.capacity = Capacity(max_model_len, executor.block_tokens, blocks)
        self._executor, self._grammars, self._step_tokens = executor, grammars, step_tokens
        self._cache = CacheManager(executor, step_tokens, message_ends)
        # A sequence runs only if every step can give it a token.
        self._scheduler = Scheduler(self._cache, min(max_running, step_tokens))
        self._row, self._clock, self._speculator = row, clock, speculator
        self._counts = Stats()
        self._masks_until = 0.0  # after this, a step verifies no draft that needs a new mask
        self._live: dict[int, Sequence] = {}
        self._compiling: dict[int, tuple[Request, Future[Grammar]]] = {}

    def add(self, request: Request) -> None:
        if constraint := request.sampling.constraint:
            self._compiling[request.id] = request, self._grammars.compile(constraint)
        else:
            self._enqueue(request)

    def abort(self, request_id: int) -> None:
        if request_id in self._compiling:
            self._compiling.pop(request_id)[1].cancel()
        elif request_id in self._live:
            self._scheduler.remove(self._live.pop(request_id))

    def has_work(self) -> bool:
        return bool(self._live or self._compiling)

    def step(self) -> Report:
        deltas, scheduler = self._collect_grammars(), self._scheduler
        scheduler.make_room()
        Grammar.prepare(s.sampler.grammar for s in scheduler.running if s.sampler.grammar)
        if self._speculator:
            self._speculator.propose([s for s in scheduler.running if s.is_ready], self._clock)
        budget = self._clock.budget(scheduler.running, self._step_tokens)
        if scheduled := scheduler.schedule(budget):
            deltas += self._compute(scheduled)
        return Report(deltas, self._take_stats())

    def shutdown(self) -> None:
        self._executor.shutdown()
        if self._speculator and self._speculator.draft_model:
            self._speculator.draft_model.executor.shutdown()

    def _compute(self, scheduled: list[tuple[Sequence, Chunk]]) -> list[Delta]:
        chunks, deltas = [chunk for _, chunk in scheduled], []
        batch, started = Batch.of(chunks, self._executor.block_tokens), time.perf_counter()
        logits = self._executor.forward(batch)
        self._clock.record(chunks, seconds := time.perf_counter() - started)
        self._masks_until = time.perf_counter() + MASK_WAIT_S
        ends = np.cumsum([len(chunk.wanted) for chunk in chunks]).tolist()
        for (sequence, chunk), end in zip(scheduled, ends, strict=True):
            delta = self._postprocess(sequence, chunk, logits[end - len(chunk.wanted) : end])
            if delta.finish_reason:
                self.abort(sequence.id)
            if chunk.wanted:
                deltas.append(delta)
        if self._speculator:
            new_tokens = sum(len(delta.token_ids) for delta in deltas)
            self._speculator.record(seconds, len(chunks), len(batch.token_ids), new_tokens)
        return deltas

    def _enqueue(self, request: Request, grammar: Grammar | None = None) -> None:
        self._live[request.id] = sequence = Sequence(request, self._executor.block_tokens, grammar)
        self._scheduler.add(sequence)

    def _collect_grammars(self) -> list[Delta]:
        if self._compiling and not self._live:
            futures = [future for _, future in self._compiling.values()]
            concurrent.futures.wait(futures, _COMPILE_POLL_S, concurrent.futures.FIRST_COMPLETED)
        failures = []
        for request, future in [pair for pair in self._compiling.values() if pair[1].done()]:
            del self._compiling[request.id]
            try:
                self._enqueue(request, future.result())
            except Exception as error:
                failures.append(_failure(request.id, error))
        return failures

    def _postprocess(self, sequence: Sequence, chunk: Chunk, logits: Logits) -> Delta:
        """Use up a chunk's logits, and commit what it computed."""
        assert sequence.table
        delta = Delta(sequence.id, cached_tokens=sequence.cached_tokens or 0)
        drafts = len(sequence.drafts)
        try:
            for offset, row in zip(chunk.wanted, logits, strict=True):
                if not self._use_row(sequence, chunk.past + offset, row, delta):
                    break
        except Exception as error:
            if isinstance(error, NonFiniteLogits):
                self._cache.uncache(sequence.table)
            return _failure(sequence.id, error)
        if drafts:
            self._counts.drafts += 1
            self._counts.draft_tokens += drafts
            self._counts.accepted_tokens += len(delta.token_ids) - 1
        # A new token has not been computed yet, and what follows a rejected draft never was.
        known = len(sequence.tokens) - bool(delta.token_ids)
        self._cache.commit(sequence.table, min(chunk.past + len(chunk.token_ids), known))
        return delta

    def _use_row(self, sequence: Sequence, position: int, logits: Logits, delta: Delta) -> bool:
        """Score or sample the token after `position`. Returns whether the next row is of use."""
        sampling, row = sequence.sampling, self._row
        row.load(logits)
        logprobs = None if sampling.logprobs is None else row.logprobs(logits, sampling.logprobs)
        if logprobs and sequence.is_scoring:
            delta.prompt_logprobs.append(logprobs(sequence.tokens[position + 1]))
            sequence.unscored += 1
            return True
        if sampling.max_tokens:
            token = sequence.sampler.choose(row)
            sequence.tokens.append(token)
            delta.token_ids.append(token)
            if logprobs:
                delta.logprobs.append(logprobs(token))
            if token in sampling.stop_token_ids:
                delta.finish_reason = "stop"
                return False
        if sequence.generated == sampling.max_tokens:
            delta.finish_reason = "length"
            return False
        if not sequence.is_ready and time.perf_counter() > self._masks_until:
            return False
        return bool(sequence.drafts) and sequence.drafts.pop(0) == token

    def _take_stats(self) -> Stats:
        scheduler, stats, self._counts = self._scheduler, self._counts, Stats()
        stats.preemptions, scheduler.preemptions = scheduler.preemptions, 0
        stats.running = len(scheduler.running)
        stats.waiting = len(scheduler.waiting) + len(self._compiling)
        stats.cache_usage = 1 - self._cache.pool.free / self._cache.pool.count
        return stats
