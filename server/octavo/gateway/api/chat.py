"""/v1/chat/completions"""

import json
from collections.abc import Callable, Iterator
from typing import Any, Literal

from fastapi import Response
from pydantic import Field

from octavo.diagnostics.errors import BadRequest
from octavo.gateway.api.chunks import ChoicesDialect
from octavo.gateway.api.conversation import ConversationFields, ToolName
from octavo.gateway.api.routing import RequestModel, TheService, make_router
from octavo.gateway.api.sampling import SamplingFields, TopLogprobs
from octavo.gateway.exchange import Exchange, Json
from octavo.gateway.generation import Piece, ScoredToken, Usage
from octavo.gateway.served_model import ServedModel
from octavo.protocol.messages import Constraint
from octavo.protocol.schemas import enforceable
from octavo.text import reply, tools
from octavo.text.reply import CallPart, Parts, ReplyParser

router = make_router()


class FunctionName(RequestModel):
    name: ToolName


class NamedToolChoice(RequestModel):
    type: Literal["function"]
    function: FunctionName


class ChatRequest(SamplingFields, ConversationFields):
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Literal["auto", "required", "none"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    store: Literal[False] = False
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    prediction: dict[str, Any] | None = None
    """Never changes the output."""
    # vllm-router adds these to every request.
    separate_reasoning: Literal[True] = True
    stream_reasoning: Literal[True] = True
    include_reasoning: Literal[True] = True


class Chat:
    """A chat request made ready to run, and the parsing of its replies."""

    def __init__(self, body: ChatRequest, model: ServedModel) -> None:
        if body.token_limit == 0:
            raise BadRequest("max_tokens must be at least 1.", param="max_tokens")
        if body.top_logprobs and not body.logprobs:
            raise BadRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
        self._body, self._model = body, model
        self._markers: list[str] = []
        offered = [] if body.tool_choice == "none" else body.tools
        rendered = body.prompt(model, offered)
        text, prompt = rendered.text, rendered.ids
        model.check_ids(prompt, "messages")  # a tokenizer may know more tokens than its model
        limit = model.reply_limit(len(prompt), body.token_limit, None, "messages")

        constraint, make_parser = self._plan_output(limit)
        self._parsers = [make_parser() for _ in range(body.n)]
        added = model.vocabulary.added_ids
        thinks = reply.END_THINK in added or reply.END_THINK in model.template(bool(offered)).source
        if thinks and not constraint:
            self._markers += [reply.THINK, reply.END_THINK]
            opened = text.rstrip().endswith(reply.THINK)
            self._parsers = [reply.ReasoningParser(parser, opened) for parser in self._parsers]
        self.jobs = body.jobs(
            model,
            prompt,
            limit,
            logprobs=body.top_logprobs if body.logprobs else None,
            constraint=constraint,
            shown_ids=frozenset(added[marker] for marker in self._markers if marker in added),
        )

    def parse(self, piece: Piece) -> tuple[Parts, str | None]:
        """The piece's parts, and the reason if it is the last."""
        parser, reason = self._parsers[piece.index], piece.finish_reason
        parts = parser.feed(piece.text, final=bool(reason))
        return parts, "tool_calls" if reason == "stop" and parser.calls else reason

    def logprobs(self, tokens: list[ScoredToken]) -> list[Json]:
        vocabulary = self._model.vocabulary

        def entry(token: int, logprob: float) -> Json:
            raw = list(vocabulary.bytes_of(token))
            return {"token": vocabulary.name_of(token), "logprob": logprob, "bytes": raw}

        return [
            entry(token.id, token.score.logprob)
            | {"top_logprobs": list(map(entry, token.score.top_ids, token.score.top_logprobs))}
            for token in tokens
        ]

    def _plan_output(self, limit: int) -> tuple[Constraint | None, Callable[[], ReplyParser]]:
        body, choice, answer = self._body, self._body.tool_choice, self._body.constraint(limit)
        schemas = {tool.function.name: tool.function.arguments_schema for tool in body.tools}
        if len(schemas) < len(body.tools):
            raise BadRequest("Two tools have the same name.", param="tools")
        if choice == "none" or (choice == "auto" and not schemas):
            return body.checked(answer), reply.PlainParser
        strict = {tool.function.name for tool in body.tools if tool.function.strict}

        def enforced() -> dict[str, tools.Schema]:
            return {
                name: enforceable(schema, strict=name in strict, max_tokens=limit, param="tools")
                for name, schema in schemas.items()
            }

        if choice != "auto":
            if isinstance(choice, NamedToolChoice):
                schemas = {name: s for name, s in schemas.items() if name == choice.function.name}
            if not schemas:
                raise BadRequest(
                    "tool_choice needs a tool that is in `tools`.", param="tool_choice"
                )
            forced = tools.forced_calls(
                enforced(), body.parallel_tool_calls and choice == "required"
            )
            return body.checked(forced, "tools"), reply.ForcedCallParser

        form = tools.detect_format(self._model.template(with_tools=True))
        if not form:
            raise BadRequest(
                "This model's own format for tool calls is not supported. "
                "Set tool_choice to `required` or to a function.",
                param="tool_choice",
            )
        if answer and answer.kind != "json_schema":
            raise BadRequest("Only a JSON format can go with tools.", param="structured_outputs")
        self._markers += [form.opener, form.closer, *form.inner_markers]
        constraint = None
        if answer or strict:
            schema = json.loads(answer.source) if answer else None
            either = tools.calls_or_answer(
                enforced(), form, schema, self._model.vocabulary.added_ids
            )
            constraint = body.checked(either, "tools", is_free_text=not answer)
        return constraint, lambda: reply.NativeCallParser(form, schemas, body.parallel_tool_calls)


def _call(part: CallPart, is_whole: bool) -> Json:
    call: Json = {"function": {"arguments": part.arguments}}
    if part.id:
        call = {
            "id": part.id,
            "type": "function",
            "function": {"name": part.name} | call["function"],
        }
    return call if is_whole else {"index": part.index} | call


class _ChatCompletion(ChoicesDialect):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, model: ServedModel, model_name: str) -> None:
        super().__init__(model_name, body.stream_options)
        self._chat, self._wants_logprobs = Chat(body, model), body.logprobs
        self.jobs = self._chat.jobs

    def events(self, piece: Piece, usage: Usage) -> Iterator[bytes]:
        # The role waits for the first token, since benchmarks time the first chunk. It has a chunk
        # of its own, since the SDK's accumulator counts a first chunk's logprobs twice.
        if self.begins(piece):
            opening = {
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            yield self.chunk({"index": piece.index} | opening, usage)
        yield from super().events(piece, usage)

    def choice(self, piece: Piece, is_whole: bool) -> Json | None:
        parts, reason = self._chat.parse(piece)
        message: Json = (
            {"role": "assistant", "content": None if parts.calls else ""} if is_whole else {}
        )
        if parts.content:
            message["content"] = parts.content
        if parts.reasoning:
            message["reasoning"] = message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [_call(part, is_whole) for part in parts.calls]
        if not (message or piece.tokens or reason):
            return None
        return {
            "index": piece.index,
            "message" if is_whole else "delta": message,
            "logprobs": {"content": self._chat.logprobs(piece.tokens)}
            if self._wants_logprobs
            else None,
            "finish_reason": reason,
        }


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, service: TheService) -> Response:
    """Reply to a conversation."""
    return Exchange(
        service,
        body.model,
        body.n,
        body.stream,
        lambda model: _ChatCompletion(body, model, service.name),
    )
