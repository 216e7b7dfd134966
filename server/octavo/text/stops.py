"""Finding stop strings in text that arrives in pieces, at a cost that does not depend on them."""

import functools
import re
from array import array
from collections import deque

_HIDDEN = "\udfff"  # stands for a character that is matched but not shown; no decoded text has it


class Stops:
    """An Aho-Corasick automaton. A state is a place in the stop strings, laid end to end."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self.strings = strings
        self.could_start = re.compile("|".join(re.escape(stop[0]) for stop in strings) or "(?!)")
        self._letters = _HIDDEN + "".join(stop + _HIDDEN for stop in strings)
        self._branches: dict[tuple[int, str], int] = {}  # besides going on to the next place
        zeros = array("I", [0]) * len(self._letters)
        self.depth, self.matched, self._fallback = zeros[:], zeros[:], zeros[:]
        # Breadth first: a state's fallback is shallower, and so is complete before it is needed.
        walks, start = deque[tuple[int, int]](), 1
        for stop in strings:
            walks.append((0, start))
            start += len(stop) + 1
        while walks:
            state, place = walks.popleft()
            letter = self._letters[place]
            if letter == _HIDDEN:
                continue
            child = self._child(state, letter) or place + 1
            if not self.depth[child]:
                self._fallback[child] = state and self.step(self._fallback[state], letter)
                self.depth[child] = self.depth[state] + 1
                self.matched[child] = self.matched[self._fallback[child]]
                if state != place:
                    self._branches[state, letter] = child
            if self._letters[place + 1] == _HIDDEN:
                self.matched[child] = self.depth[child]
            walks.append((child, place + 1))

    def _child(self, state: int, letter: str) -> int:
        if self._letters[state] == letter:
            return state + 1
        return self._branches.get((state, letter), 0)

    def step(self, state: int, letter: str) -> int:
        while not (child := self._child(state, letter)) and state:
            state = self._fallback[state]
        return child

    def ending_at(self, state: int) -> str:
        return self._letters[state - self.matched[state] : state]


compile_stops = functools.lru_cache(16)(Stops)  # a request's prompts share theirs


class StopScanner:
    """The first stop to complete ends the text, however that is split."""

    def __init__(self, stops: Stops, include_stop: bool) -> None:
        self.found: str | None = None
        self.is_armed = True
        self._stops, self._include_stop = stops, include_stop
        self._state, self._held = 0, ""

    def feed(self, text: str, is_hidden: bool = False) -> str:
        """The text that is now certain. A hidden token counts only if a stop string spells it."""
        stops, state = self._stops, self._state
        if self.found or (is_hidden and not any(text in stop for stop in stops.strings)):
            return ""
        if not (self.is_armed and (state or stops.could_start.search(text))):
            return "" if is_hidden else text
        before, held = len(self._held), self._held + (_HIDDEN * len(text) if is_hidden else text)
        for end, letter in enumerate(text, before + 1):
            state = stops.step(state, letter)
            if length := stops.matched[state]:
                self.found, self._held = stops.ending_at(state), ""
                return held[: end if self._include_stop else end - length].replace(_HIDDEN, "")
        certain = len(held) - stops.depth[state]
        self._state, self._held = state, held[certain:]
        return held[:certain].replace(_HIDDEN, "")

    def flush(self) -> str:
        held, self._state, self._held = self._held, 0, ""
        return held.replace(_HIDDEN, "")
