"""One HTTP request's sequences in flight: their deltas become pieces of text."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import msgspec

from octavo.diagnostics.errors import ApiError, BadRequest
from octavo.gateway.metrics import Metrics
from octavo.gateway.supervisor import Supervisor
from octavo.protocol.messages import Constraint, Delta, Logprobs, Sampling
from octavo.text.detokenizer import Detokenizer, TextOptions
from octavo.text.reply import Parts, ReplyOptions
from octavo.text.vocabulary import Vocabulary

_MOST_OVERRUN_TOKENS = 8  # past a thinking budget, to finish a character or a marker


@dataclass(frozen=True)
class ThinkingBudget:
    """When it is spent, the engine is asked again with the thought closed. So any engine has it."""

    tokens: int
    closer: list[int]
    constraint: Constraint | None  # for what follows the closer


@dataclass(frozen=True)
class Job:
    """One choice to generate."""

    prompt: list[int]
    sampling: Sampling
    text: TextOptions
    cache_salt: str
    is_first_choice: bool  # of its prompt, which usage counts once
    reply: ReplyOptions | None = None  # for chat, whose pieces have `parts` in place of `text`
    budget: ThinkingBudget | None = None


@dataclass(frozen=True, slots=True)
class ScoredToken:
    id: int
    score: Logprobs
    offset: int  # in the generated text


@dataclass(slots=True)
class Piece:
    """What one choice has produced since its last piece was taken."""

    index: int
    text: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: str | None = None
    stop_string: str | None = None
    parts: Parts | None = None


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # among those


class Generation:
    """Pieces merge while they wait, so a slow reader costs no more than its reply's size."""

    def __init__(
        self,
        supervisor: Supervisor,
        metrics: Metrics,
        free_place: Callable[[], None],
        arrived_at: float,
    ) -> None:
        self.supervisor, self.metrics, self.arrived_at = supervisor, metrics, arrived_at
        self.usage = Usage()
        self.first_token_at: float | None = None
        self.outcomes: set[str] = set()
        self._free_place = free_place
        self._choices: list[_Choice] = []
        self._open: set[_Choice] = set()
        self._pieces: dict[int, Piece] = {}
        self._news = asyncio.Event()
        self._failure: ApiError | None = None

    def start(self, jobs: list[Job], vocabulary: Vocabulary) -> None:
        for index, job in enumerate(jobs):
            self._choices.append(choice := _Choice(self, index, job, vocabulary))
            self._open.add(choice)
            self.usage.prompt_tokens += len(job.prompt) * job.is_first_choice

    async def pieces(self) -> AsyncIterator[list[Piece]]:
        """As they come, and none after a `nudge`. Raises ApiError if any choice fails."""
        while self._open or self._pieces:
            await self._news.wait()
            self._news.clear()
            yield self._take()
        if self._failure:
            raise self._failure

    async def begin(self) -> None:
        """Waits for the first piece or a `nudge`. Raises ApiError for a failure before either."""
        await self._news.wait()
        if self._failure and not self._pieces:
            raise self._failure

    def nudge(self) -> None:
        self._news.set()

    async def whole(self) -> list[Piece]:
        """One piece for each choice."""
        while self._open:
            await self._news.wait()
            self._news.clear()
        if self._failure:
            raise self._failure
        return sorted(self._take(), key=lambda piece: piece.index)

    def _take(self) -> list[Piece]:
        pieces, self._pieces = list(self._pieces.values()), {}
        for piece in pieces:
            if parser := self._choices[piece.index].detokenizer.parser:
                piece.parts = parser.take()
        return pieces

    def close(self, outcome: str = "abort") -> None:
        for choice in list(self._open):
            choice.end(outcome)

    def piece(self, index: int) -> Piece:
        self._news.set()
        return self._pieces.get(index) or self._pieces.setdefault(index, Piece(index))

    def fail(self, error: ApiError) -> None:
        self._failure = error
        self._news.set()
        self.close("error")

    def retire(self, choice: "_Choice", outcome: str) -> None:
        self._open.remove(choice)
        self.outcomes.add(outcome)
        self._free_place()


class _Choice:
    def __init__(
        self, generation: Generation, index: int, job: Job, vocabulary: Vocabulary
    ) -> None:
        self._generation, self._index, self._job = generation, index, job
        self.detokenizer = Detokenizer(vocabulary, job.text, job.reply)
        self._prompt_logprobs: list[Logprobs] = []
        self._tokens = self._thought_tokens = 0
        self._reply: list[int] = []  # kept only for a budget
        self._first_at = self._last_at = 0.0
        self._id = generation.supervisor.submit(job.prompt, job.sampling, job.cache_salt, self)

    def on_delta(self, delta: Delta) -> None:
        if delta.finish_reason == "error":
            kind = BadRequest if delta.is_bad_request else ApiError
            constraint = self._job.sampling.constraint
            param = constraint.param if constraint and delta.is_bad_request else None
            return self.on_failure(kind(delta.error, param=param, code="generation_failed"))
        self._prompt_logprobs += delta.prompt_logprobs
        if not (delta.token_ids or delta.finish_reason):
            return None
        piece, detokenizer = self._generation.piece(self._index), self.detokenizer
        if self._prompt_logprobs:
            piece.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, []
        taken, parser, is_spent = 0, detokenizer.parser, False
        for token in delta.token_ids:
            if delta.logprobs:
                piece.tokens.append(ScoredToken(token, delta.logprobs[taken], detokenizer.length))
            taken += 1
            is_stop_token = (
                delta.finish_reason == "stop" and token in self._job.sampling.stop_token_ids
            )
            if self._job.text.include_stop or not is_stop_token:
                piece.text += detokenizer.add(token)
            if parser and parser.is_thinking and not is_stop_token:
                self._thought_tokens += 1
                self._generation.usage.reasoning_tokens += 1
                if is_spent := self._is_budget_spent(self._tokens + taken):
                    break
            if detokenizer.stopped:
                break
        self._count(taken, delta.cached_tokens)
        if budget := self._job.budget:
            self._reply += delta.token_ids[:taken]
        if budget and is_spent:
            self._close_thought(budget)
        elif detokenizer.stopped or delta.finish_reason:
            self._finish(piece, is_cut=delta.finish_reason == "length")
        return None

    def _finish(self, piece: Piece, is_cut: bool) -> None:
        detokenizer = self.detokenizer
        piece.text += detokenizer.finish(is_cut)
        outcome = "length" if is_cut and not detokenizer.stopped else "stop"
        has_calls = detokenizer.parser and detokenizer.parser.calls
        piece.finish_reason = "tool_calls" if outcome == "stop" and has_calls else outcome
        piece.stop_string = detokenizer.scanner.found
        self.end(outcome)

    def _is_budget_spent(self, tokens: int) -> bool:
        budget = self._job.budget
        if not budget or tokens + len(budget.closer) >= self._job.sampling.max_tokens:
            return False
        overrun = _MOST_OVERRUN_TOKENS if self.detokenizer.is_unsettled else 0
        return self._thought_tokens >= budget.tokens + overrun

    def _close_thought(self, budget: ThinkingBudget) -> None:
        job, supervisor = self._job, self._generation.supervisor
        for token in budget.closer:
            self.detokenizer.add(token)
        self._reply += budget.closer
        self._tokens += len(budget.closer)
        self._generation.usage.completion_tokens += len(budget.closer)
        rest = msgspec.structs.replace(
            job.sampling,
            max_tokens=job.sampling.max_tokens - self._tokens,
            min_tokens=max(0, job.sampling.min_tokens - self._tokens),
            with_prompt_logprobs=False,
            constraint=budget.constraint,
        )
        supervisor.abort(self._id)
        try:
            self._id = supervisor.submit(job.prompt + self._reply, rest, job.cache_salt, self)
        except ApiError as error:
            self.on_failure(error)

    def on_failure(self, error: ApiError) -> None:
        self._generation.fail(error)

    def end(self, outcome: str) -> None:
        generation, metrics = self._generation, self._generation.metrics
        generation.supervisor.abort(self._id)
        generation.retire(self, outcome)
        metrics.outcomes[outcome].inc()
        if outcome in ("stop", "length"):
            metrics.latency.observe(self._last_at - generation.arrived_at)
            metrics.prompt_lengths.observe(len(self._job.prompt))
            metrics.reply_lengths.observe(self._tokens)
            if self._tokens > 1:
                metrics.per_token.observe((self._last_at - self._first_at) / (self._tokens - 1))

    def _count(self, tokens: int, cached_tokens: int) -> None:
        generation, metrics, now = self._generation, self._generation.metrics, time.monotonic()
        if self._first_at:
            metrics.between_tokens.observe(now - self._last_at)
        else:
            self._first_at = now
            generation.first_token_at = generation.first_token_at or now
            generation.usage.cached_tokens += cached_tokens * self._job.is_first_choice
            metrics.first_token.observe(now - generation.arrived_at)
            metrics.prompt_tokens.inc(len(self._job.prompt))
            metrics.prefix_queries.inc(len(self._job.prompt))
            metrics.prefix_hits.inc(cached_tokens)
        self._last_at = now
        self._tokens += tokens
        generation.usage.completion_tokens += tokens
        metrics.generated_tokens.inc(tokens)
