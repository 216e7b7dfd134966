"""Anthropic's /v1/messages: the chat path's output as content blocks and events."""

import contextlib
from collections.abc import Iterator

import msgspec
from fastapi import Response

from octavo.diagnostics.errors import ApiError
from octavo.gateway.api.blocks import Block, BlocksDialect, new_id
from octavo.gateway.api.chat import ChatRequest
from octavo.gateway.api.messages_input import MessagesRequest
from octavo.gateway.api.routing import TheService, make_router
from octavo.gateway.api.validation import validate
from octavo.gateway.exchange import Exchange, Json, json_response
from octavo.gateway.failures import anthropic_error_body
from octavo.gateway.generation import Piece, Usage
from octavo.gateway.served_model import ServedModel

router = make_router()

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _input(arguments: str) -> Json:
    """Arguments that were cut off are neither completed nor lost."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(arguments, type=Json)
    return {"INVALID_JSON": arguments}


class _Message(BlocksDialect):
    own_names = {"stop": "stop_sequences", "response_format": "output_config.format"}

    def __init__(self, body: MessagesRequest, model: ServedModel) -> None:
        super().__init__(body.as_chat(), model)
        self._content: list[Json] = []
        self.reply = {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def begin(self, usage: Usage) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.reply | {"usage": _usage(usage)}}

    def open(self, block: Block) -> Iterator[Json]:
        empty: dict[str, Json] = {
            "reasoning": {"type": "thinking", "thinking": "", "signature": ""},
            "text": {"type": "text", "text": ""},
            "call": {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}},
        }
        self._content.append(content := empty[block.kind])
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def add(self, block: Block, text: str) -> Iterator[Json]:
        kind, name = _DELTAS[block.kind]
        delta = {"type": kind, name: text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        content = self._content[-1]
        if block.kind == "call":
            content["input"] = _input(block.text)
        else:
            content[content["type"]] = block.text
        if block.kind == "reasoning":
            # Never checked, but clients drop thoughts that have none.
            content["signature"] = new_id("sig")
            delta = {"type": "signature_delta", "signature": content["signature"]}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, reason: str, last_piece: Piece, usage: Usage) -> Iterator[Json]:
        stop = last_piece.stop_string if reason == "stop" else None
        ending = {
            "stop_reason": "stop_sequence" if stop else _STOP_REASONS[reason],
            "stop_sequence": stop,
        }
        self.reply |= ending | {"usage": _usage(usage)}
        yield {"type": "message_delta", "delta": ending, "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError, usage: Usage) -> Iterator[Json]:
        yield anthropic_error_body(error)


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, service: TheService) -> Response:
    """Reply to a conversation, in the shapes of Anthropic's API."""
    return Exchange(service, body.model, 1, body.stream, lambda model: _Message(body, model))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesRequest, service: TheService) -> Response:
    """The length of the prompt that the same request to /v1/messages would have."""
    deployment = service.find(body.model, "generate")
    model = deployment.model

    def count() -> int:
        chat = validate([ChatRequest], body.as_chat())
        return len(chat.prompt(model, [] if chat.tool_choice == "none" else chat.tools).ids)

    with deployment.admit(1):
        return json_response({"input_tokens": await deployment.off_loop(count)})
