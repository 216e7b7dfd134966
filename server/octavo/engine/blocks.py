"""Who holds each block of the KV cache, and which prefix a block can be found by."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, count: int) -> None:
        self.count = count
        self._holders: Counter[int] = Counter()
        self._never_used = 0  # the first block never used: its memory is still untouched
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # findable, least recently used first
        self._block_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def find(self, prefixes: Iterable[bytes]) -> list[int]:
        """The blocks of as many leading prefixes as are cached."""
        found = []
        for prefix in prefixes:
            if (block := self._block_of.get(prefix)) is None:
                break
            found.append(block)
        return found

    def take(self, fresh: int, found: Iterable[int] = ()) -> list[int] | None:
        """Hold the `found` blocks and `fresh` others, or nothing if there are too few."""
        blocks = list(found)
        if fresh + sum(block in self._idle for block in blocks) > self.count - self.held:
            return None
        for block in blocks:
            self._idle.pop(block, None)
        blocks += [self._reclaim() for _ in range(fresh)]
        self._holders.update(blocks)
        return blocks

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # tails are evicted first: they are useless without heads
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._prefix_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def publish(self, block: int, prefix: bytes) -> None:
        if self._block_of.setdefault(prefix, block) == block:
            self._prefix_of[block] = prefix

    def withdraw(self, block: int) -> None:
        """Make a held block unfindable."""
        if (prefix := self._prefix_of.pop(block, None)) is not None:
            del self._block_of[prefix]

    def _reclaim(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._never_used < self.count:
            self._never_used += 1
            return self._never_used - 1
        block, _ = self._idle.popitem(last=False)
        self.withdraw(block)
        return block
