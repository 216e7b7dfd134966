"""Gives each thread texts of its own, when a step has enough to share out evenly.

Such threads never wait for each other between ops, so one that loses its core holds up no other.
"""

import heapq
import queue
from concurrent.futures import ThreadPoolExecutor

from octavo.engine.pooling import Encoder, Vectors
from octavo.protocol.messages import Text

_LEAST_TOKENS = 64  # in a bundle of texts, to repay reading the weights
_MOST_UNEVEN = 1.15  # past this, the threads lose less by sharing each op


class SpreadEncoder:
    def __init__(self, together: Encoder, alone: list[Encoder], most_alone: int) -> None:
        """`together` uses all the threads. Each of `alone` uses one, for so many tokens."""
        self._together, self._threads = together, len(alone)
        self._most_alone = most_alone
        self._idle: queue.SimpleQueue[Encoder] = queue.SimpleQueue()
        for encoder in alone:
            self._idle.put(encoder)
        self._pool = ThreadPoolExecutor(len(alone), "texts")

    def forward(self, texts: list[Text]) -> list[Vectors]:
        bundles = _bundle([len(text.token_ids) for text in texts])
        sizes, loads = [size for size, _ in bundles], [0] * self._threads
        for size in sizes:
            heapq.heapreplace(loads, loads[0] + size)
        if max(loads) * self._threads > _MOST_UNEVEN * sum(sizes) or sizes[0] > self._most_alone:
            return self._together.forward(texts)
        results = self._pool.map(self._alone, ([texts[n] for n in own] for _, own in bundles))
        order = [n for _, own in bundles for n in own]
        by_index = dict(zip(order, (x for result in results for x in result), strict=True))
        return [by_index[n] for n in range(len(texts))]

    def shutdown(self) -> None:
        self._pool.shutdown()
        self._together.shutdown()

    def _alone(self, texts: list[Text]) -> list[Vectors]:
        encoder = self._idle.get()
        try:
            return encoder.forward(texts)
        finally:
            self._idle.put(encoder)


def _bundle(lengths: list[int]) -> list[tuple[int, list[int]]]:
    """Each bundle's tokens and the indices of its texts: the largest first."""
    bundles: list[tuple[int, list[int]]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        size, own = bundles.pop() if bundles and bundles[-1][0] < _LEAST_TOKENS else (0, [])
        bundles.append((size + lengths[index], [*own, index]))
    return sorted(bundles, reverse=True)
