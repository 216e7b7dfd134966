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


def most_blocks(
    groups: Sequence[CacheGroup], tokens: int, block_tokens: int, step_tokens: int
) -> int:
    """That a sequence of this length holds at any one time."""
    spans = [len(group.held_tokens(0, tokens, step_tokens)) for group in groups]
    # A span that slides can straddle one more block.
    return sum(min(-(-tokens // block_tokens), -(-span // block_tokens) + 1) for span in spans)
