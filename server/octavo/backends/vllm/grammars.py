"""Octavo's grammars in vLLM's engine core, in place of those that vLLM would compile there.

vLLM runs llguidance inside its own processes, with no bound. It has no setting for a grammar back
end from outside, but it hands its manager of grammars to the scheduler, which can be chosen.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from vllm.config import VllmConfig
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from octavo.engine.grammar import Grammar, GrammarCompiler, GrammarError, Mask
from octavo.protocol.messages import Constraint

# The constraint travels in a comment, where vLLM's own validation does not compile it.
_ENVELOPE = '%llguidance {}\nstart: "."\n// '


def structured_outputs(constraint: Constraint) -> StructuredOutputsParams:
    return StructuredOutputsParams(grammar=_ENVELOPE + msgspec.json.encode(constraint).decode())


def install_grammars(config: VllmConfig, make_compiler: Callable[[], GrammarCompiler]) -> None:
    """`make_compiler` is pickled, and called in the engine core."""
    scheduler = config.scheduler_config.get_scheduler_cls()
    factory: Any = functools.partial(_schedule, scheduler, make_compiler)
    config.scheduler_config.scheduler_cls = factory


def replay(grammar: Grammar, tokens: list[int]) -> None:
    """Raises GrammarError if the grammar is why vLLM gave up after `tokens`. vLLM does not say."""
    for token in tokens:
        grammar.allowed_tokens()
        grammar.accept(token)


def _schedule(
    scheduler: Callable[..., Any], make_compiler: Callable[[], GrammarCompiler], **arguments: Any
) -> Any:
    arguments["structured_output_manager"].backend = _Backend(make_compiler())
    return scheduler(**arguments)


class _Backend:
    """As vLLM's `StructuredOutputBackend`."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler, self.eos_token_ids = compiler, compiler.eos_token_ids
        self._grammars, self._lock = weakref.WeakSet[Grammar](), threading.Lock()
        compiler.start()  # or the first grammar would wait for the worker's index and then for ours

    def compile_grammar(self, _kind: object, envelope: str, **_: object) -> "_Grammar":
        constraint = msgspec.json.decode(envelope.removeprefix(_ENVELOPE), type=Constraint)
        compiled = self._compiler.compile(constraint)
        if compiled.exception():
            return _Grammar(None, self)
        with self._lock:
            self._grammars.add(compiled.result())
        return _Grammar(compiled.result(), self)

    def mask(self, grammar: Grammar) -> Mask | None:
        """vLLM asks for one at a time, so the first of a step sets all of them going."""
        with self._lock, contextlib.suppress(GrammarError):
            if not grammar.is_ready:
                Grammar.prepare(self._grammars)
            return grammar.allowed_tokens()
        return None

    def allocate_token_bitmask(self, rows: int) -> torch.Tensor:
        return torch.full((rows, self._compiler.mask_words), -1, dtype=torch.int32)

    def destroy(self) -> None:
        pass


class _Grammar(StructuredOutputGrammar):  # type: ignore[misc]
    """An exception here would end the engine core. Refusing a token ends only its request."""

    def __init__(self, grammar: Grammar | None, backend: _Backend) -> None:
        self._grammar, self._backend = grammar, backend
        self._accepted, self._has_ended = 0, False

    def fill_bitmask(self, bitmask: torch.Tensor, row: int) -> None:
        mask = self._mask()
        bitmask.numpy()[row] = -1 if mask is None else mask[: bitmask.shape[1]]

    def accept_tokens(self, _request_id: str, tokens: list[int]) -> bool:
        return all(self._has_ended or self._accept(token) for token in tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        valid = list(itertools.takewhile(self._accept, tokens))
        self.rollback(len(valid))
        return valid

    def rollback(self, count: int) -> None:
        if self._grammar and count:
            self._grammar.rollback(count - self._has_ended)  # it was not told of the end token
            self._accepted, self._has_ended = self._accepted - count, False

    def is_terminated(self) -> bool:
        return self._has_ended

    def reset(self) -> None:
        self.rollback(self._accepted)

    def _mask(self) -> Mask | None:
        return self._backend.mask(self._grammar) if self._grammar else None

    def _accept(self, token: int) -> bool:
        if not self._grammar or self._has_ended or token < 0:  # vLLM pads drafts with -1
            return False
        if (mask := self._mask()) is None or not mask[token // 32] >> token % 32 & 1:
            return False
        self._accepted, self._has_ended = self._accepted + 1, token in self._backend.eos_token_ids
        if not self._has_ended:
            self._grammar.accept(token)
        return True
