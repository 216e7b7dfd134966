"""What happens to every request before its route: an id, and the API key's check."""

import hmac
import re
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.diagnostics.errors import Unauthorized
from octavo.gateway.failures import error_response

OPEN_PATHS = frozenset({"/", "/health", "/livez", "/metrics", "/docs", "/openapi.json"})
_SAFE_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


class AuthMiddleware:
    """Plain ASGI: Starlette's BaseHTTPMiddleware would hide disconnects from the routes."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key.encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex
        scope.setdefault("state", {})["request_id"] = request_id

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        app = self._app
        if self._key and scope["path"] not in OPEN_PATHS:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._key)
            if not is_right or scheme.lower() != "bearer":
                message = "Send the server's API key in the header `Authorization: Bearer KEY`."
                app = error_response(Unauthorized(message, code="invalid_api_key"))
        return await app(scope, receive, send_with_id)
