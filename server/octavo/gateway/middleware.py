"""What happens to every request before its route: an id, and the API key's check."""

import hmac
import re
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.diagnostics.errors import Unauthorized
from octavo.gateway.failures import error_response
from octavo.gateway.refusals import Refusals

_OPEN_PATHS = frozenset({"/", "/health", "/livez", "/metrics", "/docs", "/openapi.json"})
_ID_HEADERS = b"x-request-id", b"request-id"  # OpenAI's and Anthropic's
_SAFE_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


def needs_key(path: str) -> bool:
    return path not in _OPEN_PATHS and not path.startswith("/static/")


class AuthMiddleware:
    """Plain ASGI: Starlette's BaseHTTPMiddleware would hide disconnects from the routes."""

    def __init__(self, app: ASGIApp, api_key: str | None, refusals: Refusals) -> None:
        self._app, self._key = app, api_key.encode() if api_key else None
        self._refusals = refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex
        scope.setdefault("state", {})["request_id"] = request_id

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                ids = [(name, request_id.encode()) for name in _ID_HEADERS]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        app = self._app
        if self._key and needs_key(scope["path"]) and not _has_key(headers, self._key):
            message = (
                "Send the server's API key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            )
            is_given = "authorization" in headers or "x-api-key" in headers
            cause = "The API key is wrong" if is_given else "No API key was sent"
            error = Unauthorized(message, code="invalid_api_key", cause=cause)
            self._refusals.record(error, request_id, scope)
            app = error_response(error, scope["path"])
        return await app(scope, receive, send_with_id)


def _has_key(headers: Headers, key: bytes) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return any(hmac.compare_digest(text.strip().encode("latin-1"), key) for text in offered)
