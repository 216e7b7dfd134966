"""Errors whose message is meant for the user, and is all that they see."""


class OctavoError(Exception):
    """Something the operator can put right. Shown as one line, with no traceback."""


class UnsupportedModel(OctavoError):
    """The `cpu` back end would not compute this model faithfully. Takes the reason, as a clause."""

    def __str__(self) -> str:
        return f"Cannot serve this model: {self.args[0]}. Try --backend openvino."


class ApiError(OctavoError):
    """Ends one HTTP request, in OpenAI's error shape."""

    status = 500
    kind = "server_error"
    model_name = ""  # of the served model, once the request has one

    retry_after_s = 0

    def __init__(
        self, message: str, *, param: str | None = None, code: str | None = None, cause: str = ""
    ) -> None:
        super().__init__(message)
        self.param, self.code = param, code
        # For the log. A message about a field may quote the request, so it stays out.
        self.cause = cause or code or ("invalid_value" if param else message)


class BadRequest(ApiError):
    status, kind = 400, "invalid_request_error"


class Unauthorized(BadRequest):
    status = 401


class NotFound(BadRequest):
    status = 404


class TooLarge(BadRequest):
    status = 413


class Overloaded(ApiError):
    status, kind = 429, "rate_limit_error"
    retry_after_s = 1


class Unavailable(ApiError):
    status = 503
    retry_after_s = 2
