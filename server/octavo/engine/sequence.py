"""A request's progress through the engine."""

import hashlib
from array import array

from octavo.engine.grammar import Grammar
from octavo.engine.sampler import Sampler
from octavo.protocol.messages import Request


class Sequence:
    """The engine's job is to close the gap between `computed` and the length of `tokens`."""

    def __init__(self, request: Request, block_tokens: int, grammar: Grammar | None = None) -> None:
        self.id, self.sampling = request.id, request.sampling
        self.sampler = Sampler(request, grammar)
        self.tokens = list(request.prompt)  # then what has been generated
        self.prompt_tokens = len(request.prompt)
        self.drafts: list[int] = []  # guesses at the next tokens, to be checked in this step
        self.computed = 0
        self.blocks: list[int] = []
        self.cached_tokens: int | None = None  # of the prompt, when it first ran
        # Logits at this position and later are still owed to the prompt's scores.
        self.unscored = 0 if request.sampling.with_prompt_logprobs else len(request.prompt) - 1
        self._block_tokens = block_tokens
        self._prefixes = [hashlib.sha256(request.cache_salt.encode()).digest()]

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def is_scoring(self) -> bool:
        return self.unscored < self.prompt_tokens - 1

    @property
    def first_needed(self) -> int:
        """The first position whose logits are needed, and which therefore cannot be reused."""
        return self.unscored if self.is_scoring else len(self.tokens) - 1

    def prefix(self, block: int) -> bytes:
        """A name for everything up to the end of a full block."""
        while (done := len(self._prefixes) - 1) <= block:
            tokens = self.tokens[done * self._block_tokens : (done + 1) * self._block_tokens]
            self._prefixes.append(hashlib.sha256(self._prefixes[-1] + array("i", tokens)).digest())
        return self._prefixes[block + 1]
