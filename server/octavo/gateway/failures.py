"""Every failure, in OpenAI's error shape or Anthropic's."""

from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from octavo.diagnostics.errors import ApiError, BadRequest, NotFound, Unauthorized
from octavo.gateway.exchange import Json, json_response
from octavo.gateway.refusals import Refusals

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


def is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")


def error_response(error: ApiError, path: str) -> Response:
    headers = {"retry-after": str(error.retry_after_s)} if error.retry_after_s else {}
    if isinstance(error, Unauthorized):
        headers["www-authenticate"] = "Bearer"
    shape = anthropic_error_body if is_anthropic(path) else error_body
    return json_response(shape(error), error.status, headers)


def handle_failures(app: FastAPI, refusals: Refusals, routes: Sequence[str]) -> None:
    """`routes` are listed for a client that asks for another."""

    @app.exception_handler(ApiError)
    async def on_api_error(request: Request, error: ApiError) -> Response:
        if error.status != 500:  # which has a request's usual line and outcome
            refusals.record(error, request.state.request_id, request.scope)
        return error_response(error, request.scope["path"])

    @app.exception_handler(HTTPException)
    async def on_http_error(request: Request, error: HTTPException) -> Response:
        failure: ApiError
        if error.status_code == 404:
            message = f"There is no such route. These exist: {', '.join(routes)}."
            failure = NotFound(message, code="route_not_found")
        else:
            allowed = (error.headers or {}).get("Allow")
            failure = BadRequest(f"{error.detail}." + (f" Use {allowed}." if allowed else ""))
            failure.status = error.status_code
        response = await on_api_error(request, failure)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def on_disconnect(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)  # which no one hears

    @app.exception_handler(Exception)
    async def on_bug(request: Request, error: Exception) -> Response:
        failure = ApiError("Internal error. The server's log has the details.")
        response = error_response(failure, request.scope["path"])
        response.headers["x-request-id"] = request.state.request_id
        return response
