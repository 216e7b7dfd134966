"""What Responses and Messages share. Each is a chat request underneath, and has its reply as a row
of blocks: reasoning, text and calls, which open, grow and close in turn."""

import re
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from octavo.diagnostics.errors import ApiError, BadRequest
from octavo.gateway.api.chat import Chat, ChatRequest
from octavo.gateway.api.validation import validate
from octavo.gateway.exchange import Json, event
from octavo.gateway.generation import Piece, Usage
from octavo.gateway.served_model import ServedModel

Kind = Literal["reasoning", "text", "call"]


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.fragments)


class BlocksDialect(ABC):
    """Each step builds up `reply`, and yields the events that describe its change."""

    reply: Json
    own_names: Mapping[str, str]
    """This API's names for chat's fields, for errors."""

    def __init__(self, chat_body: Json, model: ServedModel) -> None:
        try:
            self.chat = Chat(validate([ChatRequest], chat_body), model)
        except BadRequest as error:
            raise self._renamed(error) from None
        self.jobs = self.chat.jobs
        self.has_begun = False
        self._open: Block | None = None

    @abstractmethod
    def begin(self, usage: Usage) -> Iterator[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def add(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, block: Block, is_cut: bool) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, reason: str, last_piece: Piece, usage: Usage) -> Iterator[Json]: ...

    @abstractmethod
    def fail(self, error: ApiError, usage: Usage) -> Iterator[Json]: ...

    def whole(self, pieces: list[Piece], usage: Usage) -> Json:
        deque(self.changes(pieces[0], usage), maxlen=0)
        return self.reply

    def events(self, piece: Piece, usage: Usage) -> Iterable[bytes]:
        return map(self.encode, self.changes(piece, usage))

    def last_events(self, usage: Usage) -> Iterable[bytes]:
        return ()

    def error_events(self, error: ApiError, usage: Usage) -> Iterable[bytes]:
        return map(self.encode, self.fail(error, usage))

    def encode(self, payload: Json) -> bytes:
        return b"event: %b\n%b" % (payload["type"].encode(), event(payload))

    def changes(self, piece: Piece, usage: Usage) -> Iterator[Json]:
        if not self.has_begun:
            self.has_begun = True
            yield from self.begin(usage)
        parts, reason = self.chat.parse(piece)
        calls = deque(parts.calls)
        while calls and not calls[0].id:
            yield from self._add("call", calls.popleft().arguments)
        if parts.reasoning:
            yield from self._add("reasoning", parts.reasoning)
        if parts.content or (reason and not self._open and not calls):
            yield from self._add("text", parts.content)
        for call in calls:
            yield from self._add("call", call.arguments, call.id or "", call.name or "")
        if reason and self._open:
            yield from self.close(self._open, is_cut=reason == "length")
            yield from self.end(reason, piece, usage)

    def _add(self, kind: Kind, text: str, call_id: str = "", name: str = "") -> Iterator[Json]:
        block = self._open
        if not block or block.kind != kind or call_id:
            if block:
                yield from self.close(block, is_cut=False)
            block = self._open = Block(kind, block.index + 1 if block else 0, call_id, name)
            yield from self.open(block)
        if text:
            block.fragments.append(text)
            yield from self.add(block, text)

    def _renamed(self, error: BadRequest) -> BadRequest:
        chat_name = (error.param or "").partition(".")[0]
        if not (name := self.own_names.get(chat_name)):
            return error
        message = re.sub(rf"^{chat_name}\b[\w.]*(?=[: ])", name, str(error))
        message = message.replace("response_format", self.own_names["response_format"])
        return BadRequest(message, param=name, code=error.code)


class History:
    """Chat messages, from an API in which the parts of one assistant turn come separately."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    @property
    def messages(self) -> list[Json]:
        return [
            message | {"reasoning_content": "\n".join(thoughts)}
            if (thoughts := message.get("reasoning_content"))
            else message
            for message in self._messages
        ]

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._turn("content").append({"type": "text", "text": text})
        else:
            self._messages.append({"role": role, "content": text})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("reasoning_content").append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn("tool_calls").append({"id": call_id, "function": function})

    def add_result(self, call_id: str, text: str) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _turn(self, part: str) -> list[object]:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant"})
        parts: list[object] = self._messages[-1].setdefault(part, [])
        return parts
