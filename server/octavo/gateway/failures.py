"""Every failure, in OpenAI's error shape or Anthropic's."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from octavo.diagnostics.errors import ApiError, BadRequest, Overloaded, Unauthorized, Unavailable
from octavo.gateway.exchange import Json, json_response
from octavo.gateway.service import Service

_HEADERS: dict[type[ApiError], dict[str, str]] = {
    Overloaded: {"retry-after": "1"},
    Unavailable: {"retry-after": "2"},
    Unauthorized: {"www-authenticate": "Bearer"},
}
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    fields = {"message": str(error), "type": error.kind, "param": error.param, "code": error.code}
    return {"error": fields}


def anthropic_error_body(error: ApiError) -> Json:
    # Claude Code shortens its history when it sees these words.
    prefix = "The prompt is too long. " if error.code == "context_length_exceeded" else ""
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ANTHROPIC_KINDS.get(error.status, usual)
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": f"{prefix}{error}", **details}}


def error_response(error: ApiError, path: str) -> Response:
    shape = anthropic_error_body if path.startswith("/v1/messages") else error_body
    return json_response(shape(error), error.status, _HEADERS.get(type(error)))


def handle_failures(app: FastAPI, service: Service) -> None:
    @app.exception_handler(ApiError)
    async def on_api_error(request: Request, error: ApiError) -> Response:
        if isinstance(error, Overloaded | Unavailable):
            service.metrics_for(error).rejections[type(error).__name__.lower()].inc()
        return error_response(error, request.scope["path"])

    @app.exception_handler(HTTPException)
    async def on_http_error(request: Request, error: HTTPException) -> Response:
        failure = BadRequest(f"{error.detail}.")
        failure.status = error.status_code
        response = error_response(failure, request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def on_bug(request: Request, error: Exception) -> Response:
        failure = ApiError("Internal error. The server's log has the details.")
        response = error_response(failure, request.scope["path"])
        response.headers["x-request-id"] = request.state.request_id
        return response
