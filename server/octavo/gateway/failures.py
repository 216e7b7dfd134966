"""Every failure, in OpenAI's error shape."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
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


def _from_validation(problems: Any, body: object) -> BadRequest:
    """Names the field and the rule, and never repeats the value."""

    def path(problem: Any) -> list[str]:
        # Locations also hold the names of union members, which mean nothing to a client.
        parts, value, location = [], body, problem["loc"][1:]
        missing = location[-1:] if problem["type"] == "missing" else ()
        for part in location[: len(location) - len(missing)]:
            is_item = isinstance(value, list) and isinstance(part, int)
            if is_item or (isinstance(value, dict) and part in value):
                parts.append(str(part)[:100])
                value = value[part]  # type: ignore[index]
        return [*parts, *missing]

    problem = max(problems[:64], key=lambda problem: len(path(problem)))
    param, reason = ".".join(path(problem)), problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        reason = "This field is not supported"
    return BadRequest(f"{param or 'The body'}: {reason}.", param=param or None)


def handle_failures(app: FastAPI, metrics: Metrics) -> None:
    @app.exception_handler(ApiError)
    async def on_api_error(_: Request, error: ApiError) -> Response:
        if isinstance(error, Overloaded | Unavailable):
            metrics.rejections[type(error).__name__.lower()].inc()
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def on_invalid(_: Request, error: RequestValidationError) -> Response:
        return error_response(_from_validation(error.errors(), error.body))

    @app.exception_handler(HTTPException)
    async def on_http_error(_: Request, error: HTTPException) -> Response:
        body = error_body(BadRequest(f"{error.detail}."))
        return json_response(body, error.status_code, dict(error.headers or {}))

    @app.exception_handler(Exception)
    async def on_bug(request: Request, error: Exception) -> Response:
        body = error_body(ApiError("Internal error. The server's log has the details."))
        return json_response(body, 500, {"x-request-id": request.state.request_id})
