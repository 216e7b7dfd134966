"""The life of a generating request, whichever API it came through: admit, prepare, reply, log."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from octavo.diagnostics.errors import ApiError
from octavo.diagnostics.logs import about_model
from octavo.gateway.generation import Generation, Job, Piece, Usage
from octavo.gateway.served_model import ServedModel
from octavo.gateway.service import Service

log = logging.getLogger(__name__)

Json = dict[str, Any]

_KEEP_ALIVE_S = 10  # proxies drop a stream that is silent for a minute, as in a long queue
_NUDGE_S = 5
# JSON leaves these bare, and clients that use Python's splitlines would cut an event at them.
_UNICODE_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Dialect(Protocol):
    """One request in one API's shapes."""

    jobs: list[Job]

    def whole(self, pieces: list[Piece], usage: Usage) -> Json: ...

    def events(self, piece: Piece, usage: Usage) -> Iterable[bytes]: ...

    def last_events(self, usage: Usage) -> Iterable[bytes]: ...

    def error_events(self, error: ApiError, usage: Usage) -> Iterable[bytes]: ...


def json_line(payload: Json) -> bytes:
    data = msgspec.json.encode(payload)
    if not data.isascii():
        for line_break, escaped in _UNICODE_LINE_BREAKS:
            data = data.replace(line_break, escaped)
    return data


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % json_line(payload)


def json_response(
    body: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class Exchange(Response):
    """A client that disconnects, at any stage, frees everything at once."""

    def __init__(
        self,
        service: Service,
        model_name: str | None,
        sequences: int,
        stream: bool,
        prepare: Callable[[ServedModel], Dialect],
    ) -> None:
        super().__init__()
        self._deployment = service.find(model_name, "generate")
        self._model = self._deployment.model
        self._sequences, self._stream, self._prepare = sequences, stream, prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        deployment = self._deployment
        with deployment.admit(self._sequences) as free_place:
            generation = Generation(
                deployment.supervisor, deployment.metrics, free_place, time.monotonic()
            )
            reply = asyncio.create_task(self._reply(generation, scope, receive, send))
            # The body has been read, so all that can come is the disconnect.
            tasks = [reply, asyncio.ensure_future(receive())]
            try:
                while not any(task.done() for task in tasks):
                    await asyncio.wait(tasks, timeout=_NUDGE_S, return_when="FIRST_COMPLETED")
                    generation.nudge()
                if reply.done():
                    reply.result()
            finally:
                for task in tasks:
                    task.cancel()
                generation.close()
                if generation.outcomes:
                    _log_request(scope, generation, deployment.settings.log_label)

    async def _reply(
        self, generation: Generation, scope: Scope, receive: Receive, send: Send
    ) -> None:
        dialect = await self._deployment.off_loop(lambda: self._prepare(self._model))
        generation.start(dialect.jobs, self._model.vocabulary)
        if not self._stream:
            pieces = await generation.whole()
            body = await self._deployment.off_loop(lambda: dialect.whole(pieces, generation.usage))
            return await json_response(body)(scope, receive, send)
        if dialect.jobs[0].sampling.constraint:
            await generation.begin()  # only the worker can find that a grammar deserves a 400
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        silent_since = generation.arrived_at
        async for events in self._events(dialect, generation):
            body_part, now = b"".join(events), time.monotonic()
            if body_part or now - silent_since > _KEEP_ALIVE_S:
                silent_since, body_part = now, body_part or b":\n\n"
                await send({"type": "http.response.body", "body": body_part, "more_body": True})
        return await send({"type": "http.response.body", "body": b""})

    async def _events(
        self, dialect: Dialect, generation: Generation
    ) -> AsyncIterator[Iterable[bytes]]:
        usage = generation.usage
        try:
            async for pieces in generation.pieces():
                events = (line for piece in pieces for line in dialect.events(piece, usage))
                is_large = any(piece.prompt_logprobs for piece in pieces)
                yield await asyncio.to_thread(list, events) if is_large else events
        except ApiError as error:
            yield dialect.error_events(error, usage)
        else:
            yield dialect.last_events(usage)


def _log_request(scope: Scope, generation: Generation, model: str) -> None:
    usage, first = generation.usage, generation.first_token_at
    fields = {
        "id": scope["state"]["request_id"],
        "outcome": ",".join(sorted(generation.outcomes)),
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "completion_tokens": usage.completion_tokens,
        "first_token_s": first and round(first - generation.arrived_at, 3),
        "total_s": round(time.monotonic() - generation.arrived_at, 3),
    }
    with about_model(model):
        log.info("%s", scope["route"].path, extra={"fields": fields})
