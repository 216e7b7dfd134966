"""Kinds of cache group: layers that need the same tokens, and so share a block table."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Full:
    def held_tokens(self, computed: int, known: int, step_tokens: int) -> range:
        """What a sequence must hold to go on from `computed`. A prompt has room from the start."""
        return range(known)


@dataclass(frozen=True)
class Window:
    tokens: int  # that a query sees, itself included

    def held_tokens(self, computed: int, known: int, step_tokens: int) -> range:
        oldest = max(0, computed + 1 - self.tokens)
        return range(oldest, min(known, oldest + self.tokens + step_tokens))


CacheGroup = Full | Window


@dataclass(frozen=True)
class Recurrent:
    """What all of a model's recurrent layers need for one sequence, in blocks of the same pool.

    A state stands at the end of a block of tokens. The tokens since then are kept beside it, so
    that a rejected draft token is simply overwritten, as it is in the KV cache.
    """

    state_blocks: int = 0
    recent_blocks: int = 0

    def __bool__(self) -> bool:
        return bool(self.state_blocks)

    @property
    def most_blocks(self) -> int:
        """With a snapshot that the sequence began from."""
        return self.recent_blocks + 2 * self.state_blocks


NOT_RECURRENT = Recurrent()


def most_blocks(
    groups: Sequence[CacheGroup], tokens: int, block_tokens: int, step_tokens: int
) -> int:
    """That a sequence of this length holds at any one time."""
    spans = [len(group.held_tokens(0, tokens, step_tokens)) for group in groups]
    # A span that slides can straddle one more block.
    return sum(min(-(-tokens // block_tokens), -(-span // block_tokens) + 1) for span in spans)
