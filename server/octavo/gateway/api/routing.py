"""What the routes have in common: bounded JSON bodies, and the way to the service."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, model_validator
from starlette.requests import ClientDisconnect

from octavo.diagnostics.errors import BadRequest, TooLarge
from octavo.gateway import limits
from octavo.gateway.service import Service

_QUICK_BYTES = 16 << 10


class RequestModel(BaseModel):
    """Part of a request. `null` means absent, and unknown fields are refused."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


class LooseModel(RequestModel):
    """For what clients copy back from replies, with fields that do not bear on the output."""

    model_config = ConfigDict(extra="ignore")


def _parse(body: bytes) -> Any:
    too_deep = BadRequest(f"The body is nested more than {limits.JSON_DEPTH} deep.")
    if body.count(b",") + body.count(b"[") > limits.JSON_VALUES:
        raise TooLarge(f"The body has more than {limits.JSON_VALUES} values.")
    try:
        value = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None
    level, keys = [value], 0
    for _ in range(limits.JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        sizes = [len(item) for item in containers if isinstance(item, dict)]
        keys += sum(sizes)
        if keys > limits.JSON_KEYS or max(sizes, default=0) > limits.OBJECT_KEYS:
            raise TooLarge(
                f"The body has over {limits.JSON_KEYS} keys, or {limits.OBJECT_KEYS} in one object."
            )
        level = [
            x for item in containers for x in (item.values() if isinstance(item, dict) else item)
        ]
    raise too_deep


class _ParsedRequest(Request):
    async def read(self) -> None:
        too_large = TooLarge(f"The body is over {limits.BODY_BYTES >> 20} MiB.")
        if int(self.headers.get("content-length", 0)) > limits.BODY_BYTES:
            raise too_large
        if not self.headers.get("content-type", "").lower().startswith("application/json"):
            # Browsers let any page send other types here without asking.
            raise BadRequest("Send the header `Content-Type: application/json`.")
        body = bytearray()
        async for chunk in self.stream():
            body += chunk
            if len(body) > limits.BODY_BYTES:
                raise too_large
        self._body = bytes(body)
        is_quick = len(body) < _QUICK_BYTES
        self._json = _parse(self._body) if is_quick else await asyncio.to_thread(_parse, self._body)


class _BoundedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            parsed = _ParsedRequest(request.scope, request.receive)
            try:
                await parsed.read()
            except ClientDisconnect:
                raise BadRequest("The client left.") from None
            return await handle(parsed)

        return handle_bounded if self.body_field else handle


def make_router() -> APIRouter:
    return APIRouter(route_class=_BoundedRoute)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]
