"""Every failure, in OpenAI's error shape."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from octavo.diagnostics.errors import ApiError, BadRequest, Overloaded, Unauthorized, Unavailable
from octavo.gateway.exchange import Json, json_response
from octavo.gateway.metrics import Metrics

_HEADERS: dict[type[ApiError], dict[str, str]] = {
    Overloaded: {"retry-after": "1"},
    Unavailable: {"retry-after": "2"},
    Unauthorized: {"www-authenticate": "Bearer"},
}


def error_body(error: ApiError) -> Json:
    fields = {"message": str(error), "type": error.kind, "param": error.param, "code": error.code}
    return {"error": fields}


def error_response(error: ApiError) -> Response:
    return json_response(error_body(error), error.status, _HEADERS.get(type(error)))


def handle_failures(app: FastAPI, metrics: Metrics) -> None:
    @app.exception_handler(ApiError)
    async def on_api_error(_: Request, error: ApiError) -> Response:
        if isinstance(error, Overloaded | Unavailable):
            metrics.rejections[type(error).__name__.lower()].inc()
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def on_http_error(_: Request, error: HTTPException) -> Response:
        body = error_body(BadRequest(f"{error.detail}."))
        return json_response(body, error.status_code, dict(error.headers or {}))

    @app.exception_handler(Exception)
    async def on_bug(request: Request, error: Exception) -> Response:
        body = error_body(ApiError("Internal error. The server's log has the details."))
        return json_response(body, 500, {"x-request-id": request.state.request_id})
