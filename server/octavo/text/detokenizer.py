"""One reply's tokens to text, as they come, up to the first stop string."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field

from octavo.text.stops import Stops, StopScanner, compile_stops
from octavo.text.vocabulary import Vocabulary


@dataclass
class TextOptions:
    stop: Sequence[str] = ()
    include_stop: bool = False
    min_tokens: int = 0  # stop strings count only after these
    hidden_ids: frozenset[int] = frozenset()
    stops: Stops = field(init=False)

    def __post_init__(self) -> None:
        self.stops = compile_stops(tuple(self.stop))  # here, off the event loop


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, options: TextOptions) -> None:
        self.length = 0  # characters so far, counting those held back
        self.stopped = False
        self._bytes_of, self._options = vocabulary.bytes_of, options
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = StopScanner(options.stops, options.include_stop)
        self._tokens = 0

    def add(self, token_id: int) -> str:
        """The text that is now certain."""
        self._tokens += 1
        self._scanner.is_armed = self._tokens > self._options.min_tokens
        if token_id in self._options.hidden_ids:
            text = self._scanner.feed(self._bytes_of(token_id).decode(), is_hidden=True)
        else:
            text = self._decoder.decode(self._bytes_of(token_id))
            self.length += len(text)
            text = self._scanner.feed(text)
        self.stopped = bool(self._scanner.found)
        return text

    def finish(self) -> str:
        return "" if self.stopped else self._scanner.flush() + self._decoder.decode(b"", final=True)
