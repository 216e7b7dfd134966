"""One reply's tokens to text, as they come, up to the first stop string."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field

from octavo.text.reply import ReplyOptions, ReplyParser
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
    """With `reply`, the text goes to `parser` and none is returned."""

    def __init__(
        self, vocabulary: Vocabulary, options: TextOptions, reply: ReplyOptions | None = None
    ) -> None:
        self.length = 0  # characters so far, counting those held back
        self.scanner = StopScanner(options.stops, options.include_stop)
        self.parser = ReplyParser(reply, self.scanner) if reply else None
        self._feed = (self.parser or self.scanner).feed
        self._bytes_of, self._options = vocabulary.bytes_of, options
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._tokens = 0

    @property
    def stopped(self) -> bool:
        return bool(self.scanner.found or (self.parser and self.parser.is_done))

    @property
    def is_unsettled(self) -> bool:
        """Whether the text ends within a character, or within what may be a marker."""
        return bool(self._decoder.getstate()[0] or (self.parser and self.parser.is_within_marker))

    def add(self, token_id: int) -> str:
        """The text that is now certain."""
        self._tokens += 1
        self.scanner.is_armed = self._tokens > self._options.min_tokens
        if token_id in self._options.hidden_ids:
            return self._feed(self._bytes_of(token_id).decode(), True) or ""
        text = self._decoder.decode(self._bytes_of(token_id))
        self.length += len(text)
        return self._feed(text) or ""

    def finish(self, is_cut: bool = False) -> str:
        text = self._feed(self._decoder.decode(b"", final=True)) or ""
        if self.parser:
            self.parser.finish(is_cut)
        return text + self.scanner.flush()
