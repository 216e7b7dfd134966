"""A request's progress through the engine."""

import bisect
import hashlib
from array import array

from octavo.engine.cache.manager import BlockTable
from octavo.engine.grammar import Grammar
from octavo.engine.sampler import Sampler
from octavo.protocol.messages import Request


class Sequence:
    """The engine's job is to compute `tokens` until none is left uncomputed, and then add one."""

    def __init__(self, request: Request, block_tokens: int, grammar: Grammar | None = None) -> None:
        self.id, self.sampling = request.id, request.sampling
        self.sampler = Sampler(request, grammar)
        self.tokens = list(request.prompt)  # then what has been generated
        self.prompt_tokens = len(request.prompt)
        self.drafts: list[int] = []  # to be verified in this step
        self.table: BlockTable | None = None  # while it runs
        self.cached_tokens: int | None = None  # of the prompt, when it first ran
        # Logits at this position and later are still owed to the prompt's logprobs.
        self.unscored = 0 if request.sampling.with_prompt_logprobs else len(request.prompt) - 1
        self.block_hash = _BlockHashes(self.tokens, block_tokens, request.cache_salt)

    @property
    def computed(self) -> int:
        return self.table.computed if self.table else 0

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def is_ready(self) -> bool:
        """It sits out the steps in which its grammar is still computing a mask."""
        return not self.sampler.grammar or self.sampler.grammar.is_ready

    @property
    def is_scoring(self) -> bool:
        return self.unscored < self.prompt_tokens - 1

    @property
    def first_needed(self) -> int:
        """The first position whose logits are needed, and which therefore cannot be reused."""
        return self.unscored if self.is_scoring else len(self.tokens) - 1

    def shared_blocks(self, other: "Sequence", most: int) -> int:
        return bisect.bisect_left(
            range(most), True, key=lambda block: self.block_hash(block) != other.block_hash(block)
        )


class _BlockHashes:
    def __init__(self, tokens: list[int], block_tokens: int, salt: str) -> None:
        self._tokens, self._block_tokens = tokens, block_tokens
        self._hashes = [hashlib.sha256(salt.encode()).digest()]

    def __call__(self, block: int) -> bytes:
        """Of everything up to the end of a full block."""
        while (done := len(self._hashes) - 1) <= block:
            tokens = self._tokens[done * self._block_tokens : (done + 1) * self._block_tokens]
            self._hashes.append(hashlib.sha256(self._hashes[-1] + array("i", tokens)).digest())
        return self._hashes[block + 1]
