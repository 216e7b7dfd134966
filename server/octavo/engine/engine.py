"""The step loop: schedule, run the model, sample."""

import concurrent.futures
import time
from concurrent.futures import Future

import numpy as np

from octavo.engine.clock import StepClock
from octavo.engine.grammar import Grammar, GrammarCompiler, GrammarError
from octavo.engine.interfaces import Batch, Chunk, Executor, Logits
from octavo.engine.sampler import NonFiniteLogits, Row
from octavo.engine.scheduler import Scheduler
from octavo.engine.sequence import Sequence
from octavo.engine.speculation import Speculator
from octavo.protocol.messages import Capacity, Delta, Report, Request, Stats

_COMPILE_POLL_S = 0.005


def _grammar_failure(request_id: int, error: BaseException) -> Delta:
    message = f"The output format cannot be enforced: {error}"
    return Delta(request_id, finish_reason="error", error=message, is_bad_request=True)


class PagedEngine:
    def __init__(
        self,
        executor: Executor,
        grammars: GrammarCompiler,
        *,
        vocab_size: int,
        hidden_size: int,
        max_model_len: int,
        max_running: int,
        step_tokens: int,
        speculator: Speculator | None,
    ) -> None:
        self.capacity = Capacity(max_model_len, executor.block_tokens, executor.block_count)
        self._executor, self._grammars, self._step_tokens = executor, grammars, step_tokens
        self._scheduler = Scheduler(executor.block_tokens, executor.block_count, max_running)
        self._clock, self._speculator = StepClock(hidden_size), speculator
        self._row, self._counts = Row(vocab_size), Stats()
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
        if self._speculator:
            self._speculator.propose(scheduler.running, self._clock, scheduler.extend)
        if scheduled := scheduler.schedule(
            self._clock.budget(scheduler.running, self._step_tokens)
        ):
            deltas += self._compute(scheduled)
        return Report(deltas, self._take_stats())

    def shutdown(self) -> None:
        self._executor.shutdown()
        if self._speculator and self._speculator.draft_model:
            self._speculator.draft_model.executor.shutdown()

    def _compute(self, scheduled: list[tuple[Sequence, Chunk]]) -> list[Delta]:
        runs, deltas = [run for _, run in scheduled], []
        batch, started = Batch.of(runs, self._executor.block_tokens), time.perf_counter()
        logits = self._executor.forward(batch)
        self._clock.record(runs, seconds := time.perf_counter() - started)
        ends = np.cumsum([len(run.wanted) for run in runs]).tolist()
        for (sequence, run), end in zip(scheduled, ends, strict=True):
            delta = self._settle(sequence, run, logits[end - len(run.wanted) : end])
            if delta.finish_reason:
                self.abort(sequence.id)
            if run.wanted:
                deltas.append(delta)
        if self._speculator:
            new_tokens = sum(len(delta.token_ids) for delta in deltas)
            self._speculator.record(seconds, len(runs), len(batch.token_ids), new_tokens)
        return deltas

    def _enqueue(self, request: Request, grammar: Grammar | None = None) -> None:
        self._live[request.id] = sequence = Sequence(request, self._executor.block_tokens, grammar)
        self._scheduler.waiting.append(sequence)

    def _collect_grammars(self) -> list[Delta]:
        if self._compiling and not self._live:
            futures = [future for _, future in self._compiling.values()]
            concurrent.futures.wait(futures, _COMPILE_POLL_S, concurrent.futures.FIRST_COMPLETED)
        failures = []
        for request, future in [pair for pair in self._compiling.values() if pair[1].done()]:
            del self._compiling[request.id]
            if error := future.exception():
                failures.append(_grammar_failure(request.id, error))
            else:
                self._enqueue(request, future.result())
        return failures

    def _settle(self, sequence: Sequence, run: Chunk, logits: Logits) -> Delta:
        """Use up a run's logits, and record what it computed."""
        delta = Delta(sequence.id, cached_tokens=sequence.cached_tokens or 0)
        drafts = len(run.token_ids) - sequence.gap
        try:
            for offset, row in zip(run.wanted, logits, strict=True):
                if not self._use_row(sequence, run.past + offset, row, delta):
                    break
        except NonFiniteLogits:
            for block in sequence.blocks:
                self._scheduler.pool.withdraw(block)
            return Delta(
                sequence.id, finish_reason="error", error="The model's output was not finite."
            )
        except GrammarError as error:
            return _grammar_failure(sequence.id, error)
        if drafts > 0:
            self._counts.drafts += 1
            self._counts.draft_tokens += drafts
            self._counts.accepted_tokens += len(delta.token_ids) - 1
        # A new token has not been computed yet, and what follows a wrong draft never was.
        known = len(sequence.tokens) - bool(delta.token_ids)
        self._scheduler.advance(sequence, min(run.past + len(run.token_ids), known))
        return delta

    def _use_row(self, sequence: Sequence, position: int, logits: Logits, delta: Delta) -> bool:
        """Logprobs or sample the token after `position`. Returns whether the next row is of use."""
        sampling = sequence.sampling
        self._row.load(logits)
        score = None if sampling.logprobs is None else self._row.scorer(logits, sampling.logprobs)
        if score and sequence.is_scoring:
            delta.prompt_logprobs.append(score(sequence.tokens[position + 1]))
            sequence.unscored += 1
            return True
        if sampling.max_tokens:
            token = sequence.sampler.choose(self._row)
            sequence.tokens.append(token)
            delta.token_ids.append(token)
            if score:
                delta.logprobs.append(score(token))
            if token in sampling.stop_token_ids:
                delta.finish_reason = "stop"
                return False
        if sequence.generated == sampling.max_tokens:
            delta.finish_reason = "length"
            return False
        return bool(sequence.drafts) and sequence.drafts.pop(0) == token

    def _take_stats(self) -> Stats:
        scheduler, stats, self._counts = self._scheduler, self._counts, Stats()
        stats.preemptions, scheduler.preemptions = scheduler.preemptions, 0
        stats.running = len(scheduler.running)
        stats.waiting = len(scheduler.waiting) + len(self._compiling)
        stats.cache_usage = scheduler.pool.held / scheduler.pool.count
        return stats
