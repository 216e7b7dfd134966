"""One HTTP connection: uvicorn's protocol, with bounds on what a request may take to arrive."""

import asyncio
import uuid
from collections import deque
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from octavo.diagnostics.errors import ApiError, BadRequest, Overloaded, Unavailable
from octavo.gateway import limits
from octavo.gateway.failures import error_response
from octavo.gateway.refusals import Refusals

_LINGER_S = 5  # closing on a client that is still sending would reset it before it reads why


class _RequestTimeout(BadRequest):
    status = 408


class _UrlTooLong(BadRequest):
    status = 414


class _HeadersTooLarge(BadRequest):
    status = 431


class RequestMemory:
    """The bytes of all requests that have not been answered."""

    def __init__(self) -> None:
        self._total = 0
        self._held: dict[Connection, int] = {}  # the longest silent first

    def add(self, connection: "Connection", size: int) -> None:
        """Makes room at the cost of stalled uploads, so that they cannot shut others out."""
        self._held[connection] = self._held.pop(connection, 0) + size
        self._total += size
        while self._total > limits.ALL_REQUESTS_BYTES:
            if not (stalled := next((held for held in self._held if held.is_receiving), None)):
                break
            message = "The server holds too many large requests. Try again shortly."
            stalled.refuse(Overloaded(message, code="queue_full"))

    def release(self, connection: "Connection") -> None:
        self._total -= self._held.pop(connection, 0)


class Connection(HttpToolsProtocol):
    def __init__(self, memory: RequestMemory, refusals: Refusals, **options: Any) -> None:
        super().__init__(**options)
        self.is_receiving = False  # part of a request has come
        self._memory, self._refusals, self._is_refused = memory, refusals, False
        self._is_in_body = False
        self._head_bytes = 0  # since the last byte of a body, so trailers count too
        self._chunks: list[bytes] = []  # uvicorn takes long over each, so it gets them joined
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._arrival_deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_refused:
            return
        self._unset_keepalive_if_required()
        # Each byte earns a little time, so a trickle runs out of it just as silence does.
        latest = self.loop.time() + limits.REQUEST_SILENCE_S
        earned = self._arrival_deadline + len(data) / limits.REQUEST_BYTES_PER_S
        self._arrival_deadline = min(earned, latest) if self.is_receiving else latest
        self.is_receiving = True
        try:
            self._parse(bytes(data))
        except ApiError as error:
            return self.refuse(error)
        if self.is_receiving and not self._timer:
            self._timer = self.loop.call_at(self._arrival_deadline, self._check_deadline)
        if self._is_in_body and not self.flow.read_paused:  # or uvloop would read 31 times more
            self.flow.pause_reading()
            self.loop.call_soon(self._resume_reading)  # after the other connections' turn
        if not self._is_answered_early and (self.is_receiving or self._unanswered):
            self._memory.add(self, len(data))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.is_receiving = True

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if len(self._unanswered) >= limits.PIPELINED_REQUESTS:
            raise BadRequest("Too many requests were sent without waiting for a reply.")
        self._check_head()
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._is_in_body = True
            self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)

    def on_message_complete(self) -> None:
        if self._is_in_body:
            self._pass_on_body()
            super().on_message_complete()
            self.is_receiving = self._is_in_body = False
            self._head_bytes = 0
            if self.cycle.response_complete:  # uvicorn would leave it open for ever
                self.on_response_complete()

    def on_response_complete(self) -> None:
        if self._unanswered:
            self._unanswered.popleft()
        self._memory.release(self)
        super().on_response_complete()

    def shutdown(self) -> None:
        if self.is_receiving:
            self.refuse(Unavailable("The server is shutting down.", code="draining"))
        if self._is_refused:
            self.transport.close()
        else:
            super().shutdown()

    def refuse(self, error: ApiError) -> None:
        """Ends the connection, with the reason if that would not be taken for another reply."""
        self._abandon()
        if self.transport.is_closing():
            return
        scope: Any = self.scope if self._is_in_body else {"client": self.client}
        request_id = scope.get("state", {}).get("request_id") or uuid.uuid4().hex
        if not self._is_answered_early:
            self._refusals.record(error, request_id, scope)
        is_next = not self._is_answered_early and not self._awaits_earlier_reply
        if is_next and not any(cycle.response_started for cycle in self._unanswered):
            response = error_response(error, scope.get("path", ""))
            lines = [
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}",
                *(f"{name}: {value}" for name, value in response.headers.items()),
                f"x-request-id: {request_id}",
                "connection: close\r\n\r\n",
            ]
            self.transport.write("\r\n".join(lines).encode() + response.body)
        if self.transport.can_write_eof():  # TLS cannot
            self.transport.write_eof()
        self._resume_reading()
        self._timer = self.loop.call_later(_LINGER_S, self.transport.abort)

    @property
    def _is_answered_early(self) -> bool:
        return self._is_in_body and self.cycle.response_complete

    @property
    def _awaits_earlier_reply(self) -> bool:
        return len(self._unanswered) > self._is_in_body

    def _parse(self, data: bytes) -> None:
        while data:
            room = limits.HEAD_BYTES - self._head_bytes
            part, data = data[:room], data[room:]
            self._head_bytes += len(part)
            try:
                self.parser.feed_data(part)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + part[upgrade.args[0] :] + data
            except httptools.HttpParserError as error:
                cause = error.__context__  # of an error in a callback
                invalid = BadRequest(f"The request is not valid HTTP/1.1: {cause or error}.")
                raise (cause if isinstance(cause, ApiError) else invalid) from None
            self._pass_on_body()
            if self._head_bytes >= limits.HEAD_BYTES:
                self._check_head()

    def _pass_on_body(self) -> None:
        if self._chunks:
            self._head_bytes = 0
            super().on_body(b"".join(self._chunks))
            self._chunks.clear()

    def _check_head(self) -> None:
        if len(getattr(self, "url", b"")) > limits.URL_BYTES:
            raise _UrlTooLong(f"The URL is over {limits.URL_BYTES >> 10} KiB.")
        if self._head_bytes >= limits.HEAD_BYTES or len(self.headers) > limits.HEADERS:
            raise _HeadersTooLarge(
                f"The headers are over {limits.HEAD_BYTES >> 10} KiB, or {limits.HEADERS} lines."
            )

    def _decline_upgrade(self) -> bytes:
        """The head to parse again, since httptools skips the body of a request to upgrade."""
        method, version = self.parser.get_method(), self.parser.get_http_version()
        if method == b"CONNECT":
            raise BadRequest("This server is not a proxy.")
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's is
        self._head_bytes = 0
        lines = [b"%b:%b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join(
            [b"%b %b HTTP/%b" % (method, self.url, version.encode()), *lines, b"\r\n"]
        )

    def _check_deadline(self) -> None:
        self._timer = None
        if not self.is_receiving:
            return
        if self._awaits_earlier_reply:  # the server is the one that is slow
            self._arrival_deadline = self.loop.time() + limits.REQUEST_SILENCE_S
        if self.loop.time() < self._arrival_deadline:
            self._timer = self.loop.call_at(self._arrival_deadline, self._check_deadline)
        else:
            self.refuse(_RequestTimeout("The request stopped arriving, or came too slowly."))

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _abandon(self) -> None:
        self.is_receiving, self._is_refused = False, True
        self._memory.release(self)
        if self._timer:
            self._timer.cancel()
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
