"""/v1/responses: the chat path's output as items and events."""

import itertools
import time
from collections.abc import Iterator

from fastapi import Response

from octavo.diagnostics.errors import ApiError
from octavo.gateway.api.blocks import Block, BlocksDialect, new_id
from octavo.gateway.api.responses_input import ResponsesRequest
from octavo.gateway.api.responses_items import (
    CustomCallItem,
    FunctionCallItem,
    Item,
    MessageItem,
    ReasoningItem,
)
from octavo.gateway.api.responses_tools import HostedTool
from octavo.gateway.api.routing import TheService, make_router
from octavo.gateway.exchange import Exchange, Json
from octavo.gateway.failures import error_body
from octavo.gateway.generation import Piece, Usage
from octavo.gateway.served_model import ServedModel

router = make_router()

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "store"}
_ECHOED |= {"temperature", "top_p", "truncation"}


class _Response(BlocksDialect):
    own_names = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }
    _item: Item

    def __init__(self, body: ResponsesRequest, model: ServedModel) -> None:
        super().__init__(body.as_chat(), model)
        self._tools = {tool.function_name: tool for tool in body.offered_tools()}
        self._wants_summary = body.reasoning.summary not in (None, "none")
        self._logprobs: list[Json] = []  # not yet attached to any text
        self._numbers = itertools.count()
        self.reply = body.model_dump(include=_ECHOED) | {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": [],
            "tools": [t.model_dump() for t in body.tools if not isinstance(t, HostedTool)],
            "tool_choice": body.tool_choice
            if isinstance(body.tool_choice, str)
            else body.tool_choice.model_dump(exclude_unset=True),
            "text": {
                "format": {"type": "text"}
                | body.text.format.model_dump(exclude_unset=True, by_alias=True)
            },
            "error": None,
            "incomplete_details": None,
        }

    def changes(self, piece: Piece, usage: Usage) -> Iterator[Json]:
        if piece.tokens:
            self._logprobs += self.chat.logprobs(piece.tokens)
        return super().changes(piece, usage)

    def encode(self, payload: Json) -> bytes:
        payload["sequence_number"] = next(self._numbers)
        return super().encode(payload)

    def begin(self, usage: Usage) -> Iterator[Json]:
        for name in "created", "in_progress":
            yield {"type": f"response.{name}", "response": self.reply}

    def open(self, block: Block) -> Iterator[Json]:
        self._item = item = self._new_item(block)
        self.reply["output"].append(item.json)
        yield item.event("output_item.added", item=item.json)
        yield from item.open()

    def add(self, block: Block, text: str) -> Iterator[Json]:
        return self._item.add(text)

    def close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        self._item.json["status"] = "incomplete" if is_cut else "completed"
        yield from self._item.close(block.text)
        yield self._item.event("output_item.done", item=self._item.json)

    def end(self, reason: str, last_piece: Piece, usage: Usage) -> Iterator[Json]:
        self.reply["status"] = status = "incomplete" if reason == "length" else "completed"
        if reason == "length":
            self.reply["incomplete_details"] = {"reason": "max_output_tokens"}
        self.reply["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        yield {"type": f"response.{status}", "response": self.reply}

    def fail(self, error: ApiError, usage: Usage) -> Iterator[Json]:
        if not self.has_begun:
            yield from self.begin(usage)
        self.reply |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        # The SDK raises only for a top-level `error`.
        yield {"type": "response.failed", "response": self.reply} | error_body(error)

    def _new_item(self, block: Block) -> Item:
        if block.kind == "text":
            return MessageItem(block.index, self._logprobs)
        if block.kind == "reasoning":
            return ReasoningItem(block.index, self._wants_summary)
        offered = self._tools.get(block.name)
        call = {"call_id": block.call_id, "name": offered.tool.name if offered else block.name}
        if offered and offered.namespace:
            call["namespace"] = offered.namespace
        is_custom = offered and offered.tool.type == "custom"
        return (CustomCallItem if is_custom else FunctionCallItem)(block.index, call)


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, service: TheService) -> Response:
    """Reply to a conversation, in the shapes of the Responses API. Nothing is stored."""
    return Exchange(service, body.model, 1, body.stream, lambda model: _Response(body, model))
