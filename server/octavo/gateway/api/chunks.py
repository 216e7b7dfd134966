"""The envelope that completions and chat completions share, plain and streamed."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator

from octavo.diagnostics.errors import ApiError
from octavo.gateway.api.sampling import StreamOptions
from octavo.gateway.exchange import Json, event
from octavo.gateway.failures import error_body
from octavo.gateway.generation import Job, Piece, Usage


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


class ChoicesDialect(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str
    jobs: list[Job]

    def __init__(self, model_name: str, options: StreamOptions) -> None:
        self._options = options
        self._begun: set[int] = set()
        request_id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": request_id, "created": int(time.time()), "model": model_name}

    @abstractmethod
    def choice(self, piece: Piece, is_whole: bool) -> Json | None:
        """`None` if a streamed piece has nothing to show yet."""

    def begins(self, piece: Piece) -> bool:
        """Whether this is its choice's first piece."""
        is_first = piece.index not in self._begun
        self._begun.add(piece.index)
        return is_first

    def whole(self, pieces: list[Piece], usage: Usage) -> Json:
        choices = [self.choice(piece, is_whole=True) for piece in pieces]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": _usage(usage),
        }

    def events(self, piece: Piece, usage: Usage) -> Iterator[bytes]:
        if choice := self.choice(piece, is_whole=False):
            yield self.chunk(choice, usage)

    def last_events(self, usage: Usage) -> Iterator[bytes]:
        if self._options.include_usage:
            yield self._chunk([], usage)
        yield b"data: [DONE]\n\n"

    def error_events(self, error: ApiError, usage: Usage) -> Iterator[bytes]:
        yield event(error_body(error))  # and no [DONE], which would pass for success

    def chunk(self, choice: Json, usage: Usage) -> bytes:
        return self._chunk([choice], usage if self._options.continuous_usage_stats else None)

    def _chunk(self, choices: list[Json], usage: Usage | None) -> bytes:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return event(chunk | {"usage": _usage(usage)} if usage else chunk)
