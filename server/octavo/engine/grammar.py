"""Constrained output, through llguidance."""

import copy
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import numpy.typing as npt
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from octavo.protocol.constraints import grammar_source
from octavo.protocol.messages import Constraint


class GrammarError(Exception):
    pass


class Grammar:
    """One request's place in its grammar. When that is complete, only an end token is allowed."""

    def __init__(self, tokenizer: LLTokenizer, constraint: Constraint) -> None:
        self._matcher = LLMatcher(tokenizer, grammar_source(constraint), log_level=0)
        self._mask = np.empty(-(-tokenizer.vocab_size // 32), np.int32)
        self._mask_is_current = False
        self.allowed_tokens()  # the first mask is the costly one

    def allowed_tokens(self) -> npt.NDArray[np.int32]:
        """A bit for each token."""
        if not self._mask_is_current:
            self._matcher.unsafe_compute_mask_ptr(self._mask.ctypes.data, self._mask.nbytes)
            self._mask_is_current = True
            self._check()
        return self._mask

    def fork(self) -> "Grammar":
        other = copy.copy(self)
        other._matcher, other._mask = self._matcher.deep_copy(), self._mask.copy()
        return other

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask_is_current = False
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error().splitlines()[0])


class GrammarCompiler:
    """Compiles beside the step loop, so that a large grammar stalls no other request."""

    def __init__(self, tokenizer_file: Path, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer_file = tokenizer_file
        self._vocab_size, self._ends = vocab_size, eos_token_ids
        self._threads = ThreadPoolExecutor(2, "grammar")

    def compile(self, constraint: Constraint) -> Future[Grammar]:
        return self._threads.submit(lambda: Grammar(self._tokenizer, constraint))

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        text = self._tokenizer_file.read_text(encoding="utf-8")
        known = max(Tokenizer.from_str(text).get_vocab().values()) + 1  # it may exceed the model's
        return LLTokenizer(text, n_vocab=max(known, self._vocab_size), eos_token=self._ends or None)
