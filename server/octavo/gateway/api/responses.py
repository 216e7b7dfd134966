"""/v1/responses: the chat path's output as items and events."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from fastapi import Response

from octavo.diagnostics.errors import ApiError
from octavo.gateway.api.chat import Chat
from octavo.gateway.api.responses_input import ResponsesRequest
from octavo.gateway.api.routing import TheService, make_router
from octavo.gateway.exchange import Exchange, Json, event
from octavo.gateway.failures import error_body
from octavo.gateway.generation import Piece, Usage
from octavo.gateway.served_model import ServedModel

router = make_router()

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "store"}
_ECHOED |= {"temperature", "tool_choice", "tools", "top_p", "truncation"}
_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class _Response:
    """Builds the response as it yields the events that describe each change to it."""

    def __init__(self, body: ResponsesRequest, model: ServedModel, model_name: str) -> None:
        self._chat = Chat(body.as_chat(), model)
        self.jobs, self._vocabulary = self._chat.jobs, model.vocabulary
        self._output: list[Json] = []
        self._open: Json | None = None
        self._logprobs: list[Json] = []  # not yet attached to any text
        self._numbers = itertools.count()
        self._response: Json = body.model_dump(include=_ECHOED) | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "queued",
            "output": self._output,
            "text": {
                "format": {"type": "text"}
                | body.text.format.model_dump(exclude_unset=True, by_alias=True)
            },
            "error": None,
            "incomplete_details": None,
        }

    def whole(self, pieces: list[Piece], usage: Usage) -> Json:
        for _ in itertools.chain(self.events(pieces[0], usage), self.last_events(usage)):
            pass
        return self._response

    def events(self, piece: Piece, usage: Usage) -> Iterator[bytes]:
        yield from self._begin()
        parts, reason = self._chat.parse(piece)
        self._logprobs += self._chat.logprobs(piece.tokens)
        if parts.reasoning:
            yield from self._add_text("reasoning", parts.reasoning)
        if parts.content or (reason and not self._output and not parts.calls):
            yield from self._add_text("message", parts.content)
        for call in parts.calls:
            if call.id:
                fields = {"call_id": call.id, "name": call.name, "arguments": ""}
                yield from self._open_item({"id": _new_id("fc"), "type": "function_call"} | fields)
            self._output[-1]["arguments"] += call.arguments
            yield self._item_event("function_call_arguments.delta", delta=call.arguments)
        if reason:
            self._response["status"] = status = "incomplete" if reason == "length" else "completed"
            if reason == "length":
                self._response["incomplete_details"] = {"reason": "max_output_tokens"}
            yield from self._close_item(status)

    def last_events(self, usage: Usage) -> Iterator[bytes]:
        thoughts = [
            item["content"][0]["text"] for item in self._output if item["type"] == "reasoning"
        ]
        reasoning_tokens = sum(len(self._vocabulary.encode(text, False)) for text in thoughts)
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {
                "reasoning_tokens": min(reasoning_tokens, usage.completion_tokens)
            },
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        yield self._event(self._response["status"], response=self._response)

    def error_events(self, error: ApiError, usage: Usage) -> Iterator[bytes]:
        yield from self._begin()
        self._response |= {
            "status": "failed",
            "error": {"code": "server_error", "message": str(error)},
        }
        # The SDK raises only for a top-level `error`.
        yield self._event("failed", response=self._response, **error_body(error))

    def _begin(self) -> Iterator[bytes]:
        if self._response["status"] == "queued":
            self._response["status"] = "in_progress"
            for name in "created", "in_progress":
                yield self._event(name, response=self._response)

    def _add_text(self, kind: str, text: str) -> Iterator[bytes]:
        is_message, part_type = kind == "message", _PART_TYPES[kind]
        if not self._open or self._open["type"] != kind:
            extras: Json = {"role": "assistant"} if is_message else {"summary": []}
            item = {"id": _new_id("msg" if is_message else "rs"), "type": kind, "content": []}
            yield from self._open_item(item | extras)
            extras = {"annotations": [], "logprobs": []} if is_message else {}
            self._output[-1]["content"].append(part := {"type": part_type, "text": ""} | extras)
            yield self._item_event("content_part.added", content_index=0, part=part)
        part, logprobs, self._logprobs = self._output[-1]["content"][0], self._logprobs, []
        part["text"] += text
        part.get("logprobs", []).extend(logprobs)
        yield self._item_event(f"{part_type}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _open_item(self, item: Json) -> Iterator[bytes]:
        yield from self._close_item("completed")
        self._open = item | {"status": "in_progress"}
        self._output.append(self._open)
        yield self._item_event("output_item.added", item=self._open)

    def _close_item(self, status: str) -> Iterator[bytes]:
        if not (item := self._open):
            return
        item["status"], self._open = status, None
        if item["type"] == "function_call":
            fields = {"name": item["name"], "arguments": item["arguments"]}
            yield self._item_event("function_call_arguments.done", **fields)
        else:
            part = item["content"][0]
            fields = {"text": part["text"], "logprobs": part.get("logprobs", [])}
            yield self._item_event(f"{part['type']}.done", content_index=0, **fields)
            yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._item_event("output_item.done", item=item)

    def _item_event(self, name: str, /, **fields: Any) -> bytes:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(name, **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        payload = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{name}\n".encode() + event(payload)


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, service: TheService) -> Response:
    """Reply to a conversation, in the shapes of the Responses API. Nothing is stored."""
    return Exchange(
        service, body.model, 1, body.stream, lambda model: _Response(body, model, service.name)
    )
