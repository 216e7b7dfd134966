"""One request's way from a row of logits to a token."""

import copy
import secrets

import numpy as np

from octavo.engine.grammar import Grammar
from octavo.engine.interfaces import Logits
from octavo.engine.logits_row import GREEDY_BELOW, LogitsRow
from octavo.protocol.messages import Request


class Sampler:
    """It survives preemption, and sees only tokens that are final."""

    def __init__(self, request: Request, grammar: Grammar | None = None) -> None:
        self._sampling = sampling = request.sampling
        self.grammar = grammar
        self.seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        is_greedy = sampling.temperature < GREEDY_BELOW or sampling.top_k == 1
        self.is_random = sampling.seed is None and not is_greedy
        self.margin = 0.0  # of the latest choice
        self._generated = 0
        self._bias_ids = np.array(list(sampling.logit_bias), np.int64)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self._stop_ids = np.array(list(sampling.stop_token_ids), np.int64)
        penalties = sampling.presence_penalty, sampling.frequency_penalty
        self._penalized = any(penalties) or sampling.repetition_penalty != 1
        # Each distinct token that penalties apply to, and how often it has been generated.
        self._seen = np.unique(request.prompt if sampling.repetition_penalty != 1 else [0])
        self._counts = np.zeros(len(self._seen), np.float32)

    def fork(self) -> "Sampler":
        """For a draft model: it has the same noise, and its choices leave this one as it is."""
        other = copy.copy(self)
        other._counts = self._counts.copy()
        other.grammar = self.grammar and self.grammar.fork()
        return other

    def choose(self, row: LogitsRow) -> int:
        sampling, values = self._sampling, row.values
        if len(self._biases):
            values[self._bias_ids] += self._biases
        if self._penalized:
            self._penalize(values)
        if self._generated < sampling.min_tokens:
            values[self._stop_ids] = -np.inf
        if self.grammar:
            row.mask(self.grammar.allowed_tokens())
        filters = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        token, self.margin = row.draw(*filters, self.seed, self._generated)
        self._generated += 1
        if self._penalized:
            self._count(token)
        if self.grammar:
            self.grammar.accept(token)
        return token

    def _penalize(self, values: Logits) -> None:
        sampling, seen = self._sampling, values[self._seen]
        factor = sampling.repetition_penalty
        seen = np.where(seen > 0, seen / factor, seen * factor)
        seen -= sampling.frequency_penalty * self._counts
        values[self._seen] = seen - sampling.presence_penalty * (self._counts > 0)

    def _count(self, token: int) -> None:
        place = np.searchsorted(self._seen, token)
        if place == len(self._seen) or self._seen[place] != token:
            self._seen = np.insert(self._seen, place, token)
            self._counts = np.insert(self._counts, place, 0)
        self._counts[place] += 1
