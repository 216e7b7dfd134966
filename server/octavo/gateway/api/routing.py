"""What the routes have in common: bounded JSON bodies, and the way to the service."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, ClassVar, get_args

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, model_validator

from octavo.diagnostics.errors import BadRequest, TooLarge
from octavo.gateway import limits
from octavo.gateway.admission import Admission
from octavo.gateway.api.validation import validate
from octavo.gateway.service import Service

_QUICK_BYTES = 16 << 10
_parsing_thread = ThreadPoolExecutor(1, "parse")  # more would only fight the loop for the GIL
# The bodies that wait for that thread, even if their clients have left.
_waiting_bytes = Admission(limits.ALL_REQUESTS_BYTES)


class RequestModel(BaseModel):
    """Part of a request. `null` means absent. `validate` judges the unknown fields."""

    model_config = ConfigDict(extra="ignore", strict=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


class LooseModel(RequestModel):
    """For what clients copy back from replies, whose other fields do not bear on the output."""

    is_loose: ClassVar[bool] = True


def _parse(body: bytearray) -> Any:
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


async def _read(request: Request) -> bytearray:
    too_large = TooLarge(f"The body is over {limits.BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        # Browsers let any page send other types here without asking.
        raise BadRequest("Send the header `Content-Type: application/json`.")
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise BadRequest("Send the body uncompressed, with no `Content-Encoding`.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.BODY_BYTES:
            raise too_large
    return body


class _BoundedRoute(APIRoute):
    """Reads and validates a body in FastAPI's place, which has no bounds and holds up the loop.

    An endpoint with a body takes `body` and `service`, and returns a Response."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if not self.body_field:
            return super().get_route_handler()
        annotation = self.body_field.field_info.annotation
        models: tuple[Any, ...] = get_args(annotation) or (annotation,)

        def validated(raw: bytearray) -> object:
            return validate(models, _parse(raw))

        async def handle(request: Request) -> Response:
            raw = await _read(request)
            if len(raw) < _QUICK_BYTES:
                body = validated(raw)
            else:
                with _waiting_bytes.admit(len(raw)):
                    body = await asyncio.wrap_future(_parsing_thread.submit(validated, raw))
            response: Response = await self.endpoint(body=body, service=await _service(request))
            return response

        return handle


def make_router(include_in_schema: bool = True) -> APIRouter:
    return APIRouter(route_class=_BoundedRoute, include_in_schema=include_in_schema)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]
