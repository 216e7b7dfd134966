"""The lines of a batch's input and output."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from octavo.diagnostics.errors import OctavoError
from octavo.gateway import limits
from octavo.gateway.exchange import json_line

ID_PREFIX = "batch_req_"
_LINE_CHARACTERS = limits.BODY_BYTES + limits.HEAD_BYTES
# The fields that decide a prompt, in any API, from its beginning to its end.
_PROMPT_FIELDS = (
    *("model", "cache_salt", "system", "instructions", "tools"),
    *("query", "messages", "prompt", "input"),
)


class _Line(msgspec.Struct):
    custom_id: str | int
    url: str
    body: msgspec.Raw
    method: str = "POST"


@dataclass(frozen=True)
class Row:
    line: int
    id: str  # the same for the same request to the same models, wherever it is in the file
    custom_id: bytes  # as JSON
    url: str
    body: bytes


@dataclass(frozen=True)
class Failure:
    code: str | None
    message: str


def read_rows(path: Path, salt: bytes) -> Iterator[tuple[Row, Failure | bytes]]:
    """Each row with what is wrong with it, or else a key that sorts like prompts together."""
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, text in enumerate(iter(lambda: file.readline(_LINE_CHARACTERS), ""), 1):
                if len(text) == _LINE_CHARACTERS and not text.endswith("\n"):
                    while (rest := file.readline(_LINE_CHARACTERS)) and not rest.endswith("\n"):
                        pass
                    message = f"It is over {limits.BODY_BYTES >> 20} MiB."
                    yield unusable(number), Failure("request_too_large", message)
                elif text := text.lstrip("\ufeff").strip():  # joined files have marks within
                    yield _parse(number, text, salt)
    except OSError as error:
        raise OctavoError(f"Cannot read {path}: {error.strerror}.") from error


def unusable(number: int, custom_id: bytes = b"null") -> Row:
    return Row(number, f"{ID_PREFIX}line_{number}", custom_id, "", b"")


def _parse(number: int, text: str, salt: bytes) -> tuple[Row, Failure | bytes]:
    try:
        fields = msgspec.json.decode(data := text.encode())
    except UnicodeEncodeError:
        return unusable(number), Failure(
            "invalid_json_line", "It is not UTF-8. Save the file as that."
        )
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"It must be one whole JSON object: {error}."
        return unusable(number), Failure("invalid_json_line", message)
    custom_id = msgspec.json.encode(fields.get("custom_id") if isinstance(fields, dict) else None)
    try:
        line = msgspec.json.decode(data, type=_Line)
    except msgspec.ValidationError as error:
        return unusable(number, custom_id), Failure("invalid_request", f"{error}.")
    if problem := _problem(line, body := fields["body"]):
        return unusable(number, custom_id), Failure("invalid_request", problem)
    digest = hashlib.sha256(salt + msgspec.json.encode([line.custom_id, line.url, body]))
    row = Row(number, ID_PREFIX + digest.hexdigest()[:32], custom_id, line.url, bytes(line.body))
    return row, msgspec.json.encode([body.get(name) for name in _PROMPT_FIELDS], order="sorted")


def _problem(line: _Line, body: Any) -> str | None:
    if line.method.upper() != "POST":
        return "`method` must be POST."
    if not line.url.startswith("/"):
        return "`url` must be a route, such as /v1/chat/completions."
    if not isinstance(body, dict):
        return "`body` must be an object."
    return "A batch cannot stream. Remove `stream` from the body." if body.get("stream") else None


def result_line(row: Row, reply: tuple[int, bytes] | None, failure: Failure | None) -> bytes:
    """`reply` is a status and a JSON body."""
    result = {
        "id": row.id,
        "custom_id": msgspec.Raw(row.custom_id),
        "response": reply
        and {"status_code": reply[0], "request_id": row.id, "body": msgspec.Raw(reply[1])},
        "error": failure
        and {
            "code": failure.code,
            "message": f"Line {row.line}: {failure.message}",
            "line": row.line,
        },
    }
    return json_line(result) + b"\n"
