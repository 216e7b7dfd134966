"""Who holds each block of the KV cache, and which key a cached block can be found by."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable


class BlockPool:
    def __init__(self, count: int) -> None:
        self.count = count
        self._holders: Counter[int] = Counter()
        self._never_used = 0  # the first block never used: its memory is still untouched
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._block_of

    def __getitem__(self, key: Hashable) -> int:
        return self._block_of[key]

    @property
    def free(self) -> int:
        return self.count - len(self._holders)

    def cost(self, fresh: int, found: Iterable[int]) -> int:
        """How many free blocks `take` would use."""
        return fresh + sum(block in self._evictable for block in found)

    def take(self, fresh: int, found: Iterable[int] = ()) -> list[int]:
        """Holds the `found` blocks, and returns `fresh` others. There must be enough free."""
        for block in found:
            self._evictable.pop(block, None)
            self._holders[block] += 1
        self._holders.update(blocks := [self._reclaim() for _ in range(fresh)])
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        """Cached ones will be evicted in this order."""
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._key_of:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)

    def cache(self, block: int, key: Hashable) -> None:
        """In place of any other copy, which would be evicted sooner."""
        if (older := self._block_of.get(key, block)) != block:
            self.uncache(older)
        self._block_of[key], self._key_of[block] = block, key

    def uncache(self, block: int) -> None:
        if block in self._evictable:
            del self._evictable[block]
            self._empty.append(block)
        if (key := self._key_of.pop(block, None)) is not None:
            del self._block_of[key]

    def _reclaim(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._never_used < self.count:
            self._never_used += 1
            return self._never_used - 1
        block, _ = self._evictable.popitem(last=False)
        self.uncache(block)
        return block
