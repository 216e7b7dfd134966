"""One reply's tokens to text, as they come, up to the first stop string."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from octavo.text.markers import MarkerScanner
from octavo.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class TextOptions:
    stop: Sequence[str] = ()
    include_stop: bool = False
    min_tokens: int = 0  # stop strings count only after these
    hidden_ids: frozenset[int] = frozenset()


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, options: TextOptions) -> None:
        self.length = 0  # characters so far, counting those held back
        self.stopped = False
        self._bytes_of, self._options = vocabulary.bytes_of, options
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = MarkerScanner(options.stop)
        self._tokens = 0

    def add(self, token_id: int) -> str:
        """The text that is now certain."""
        self._tokens += 1
        if token_id in self._options.hidden_ids:
            return ""
        text = self._decoder.decode(self._bytes_of(token_id))
        self.length += len(text)
        if not self._options.stop or self._tokens <= self._options.min_tokens:
            return text
        before, stop, _ = self._scanner.feed(text)
        self.stopped = bool(stop)
        return before + stop if self._options.include_stop else before

    def finish(self) -> str:
        return "" if self.stopped else self._scanner.flush() + self._decoder.decode(b"", final=True)
