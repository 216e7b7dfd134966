"""/v1/chat/completions"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from fastapi import Response
from pydantic import Field

from octavo.diagnostics.errors import BadRequest
from octavo.gateway.api.chunks import ChoicesDialect
from octavo.gateway.api.conversation import ConversationFields, Function, ToolName
from octavo.gateway.api.prompts import PromptFields
from octavo.gateway.api.routing import RequestModel, TheService, make_router
from octavo.gateway.api.sampling import Count, TopLogprobs
from octavo.gateway.exchange import Exchange, Json
from octavo.gateway.generation import Piece, ScoredToken, ThinkingBudget, Usage
from octavo.gateway.served_model import ServedModel
from octavo.protocol.messages import Constraint
from octavo.protocol.schemas import Budget, Schema, enforceable
from octavo.text.formats import Phase
from octavo.text.grammar import marker_tokens, reply_grammar
from octavo.text.reply import CallPart, Parts, ReplyOptions

router = make_router()


class FunctionName(RequestModel):
    name: ToolName


class NamedToolChoice(RequestModel):
    type: Literal["function"]
    function: FunctionName


class ChatRequest(PromptFields, ConversationFields):
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Literal["auto", "required", "none"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: Count | None = None
    """A thought is closed after this many tokens."""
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
        offered = [] if body.tool_choice == "none" else body.tools
        prompt, vocabulary = body.prompt(model, offered), model.vocabulary
        ids = body.truncated(prompt.ids, body.most_prompt_tokens(model, body.token_limit))
        model.check_ids(ids, "messages")  # a tokenizer may know more tokens than its model
        limit = model.reply_limit(len(ids), body.token_limit, None, "messages")

        self._answer, tools = body.constraint(limit), self._callable_tools()
        self._enforced = self._enforced_tools(tools, limit)
        form = model.prompter(bool(offered)).format
        self._format = form = form if tools else replace(form, calls=None)
        reply = ReplyOptions(
            form,
            prompt.phase,
            {tool.name: tool.arguments_schema for tool in tools},
            body.parallel_tool_calls,
            is_prefilled=body.continue_final_message,
            is_exact=bool(self._answer),
            drops_space=vocabulary.adds_space and not self._answer,
        )
        alternatives = body.alternatives(body.top_logprobs if body.logprobs else None)
        body.check_scored(len(ids) * body.scores_prompt, alternatives)
        jobs = body.jobs(
            model,
            ids,
            limit,
            logprobs=alternatives,
            with_prompt_logprobs=body.scores_prompt,
            constraint=self._constraint(prompt.phase),
            shown_ids=frozenset(marker_tokens(form, vocabulary).values()),
        )
        budget = self._budget()
        self.jobs = [replace(job, reply=reply, budget=budget) for job in jobs]

    def parse(self, piece: Piece) -> tuple[Parts, str | None]:
        """The piece's parts, and the reason if it is the last."""
        assert piece.parts
        return piece.parts, piece.finish_reason

    def logprobs(self, tokens: list[ScoredToken]) -> list[Json]:
        vocabulary, count = self._model.vocabulary, self._body.top_logprobs

        def entry(token: int, logprob: float) -> Json:
            raw = list(vocabulary.bytes_of(token))
            return {"token": vocabulary.name_of(token), "logprob": logprob, "bytes": raw}

        return [
            entry(token.id, token.score.logprob)
            | {
                "top_logprobs": list(
                    map(entry, token.score.top_ids[:count], token.score.top_logprobs)
                )
            }
            for token in tokens
        ]

    def _callable_tools(self) -> list[Function]:
        choice, tools = self._body.tool_choice, [tool.function for tool in self._body.tools]
        if len({tool.name for tool in tools}) < len(tools):
            raise BadRequest("Two tools have the same name.", param="tools")
        if isinstance(choice, NamedToolChoice):
            tools = [tool for tool in tools if tool.name == choice.function.name]
        if self._must_call and not tools:
            raise BadRequest("tool_choice needs a tool that is in `tools`.", param="tool_choice")
        return [] if choice == "none" else tools

    @property
    def _must_call(self) -> bool:
        return self._body.tool_choice not in ("auto", "none")

    def _enforced_tools(self, tools: list[Function], limit: int) -> dict[str, Schema]:
        """None, unless something calls for a grammar."""
        if not (self._must_call or self._answer or any(tool.strict for tool in tools)):
            return {}
        enforced = functools.partial(enforceable, max_tokens=limit, param="tools", budget=Budget())
        return {
            tool.name: enforced(tool.arguments_schema, strict=bool(tool.strict), name=tool.name)
            for tool in tools
        }

    def _constraint(self, phase: Phase) -> Constraint | None:
        body, answer = self._body, None if self._must_call else self._answer
        if not (answer or self._enforced):
            return None
        grammar = reply_grammar(
            self._format,
            self._model.vocabulary,
            phase,
            answer=answer,
            tools=self._enforced,
            must_call=self._must_call,
            parallel=body.parallel_tool_calls and isinstance(body.tool_choice, str),
        )
        is_free_text = not (answer or self._must_call)
        return body.checked(grammar, "tools" if self._enforced else "", is_free_text)

    def _budget(self) -> ThinkingBudget | None:
        body, thought = self._body, self._format.thought
        tokens = 0 if body.reasoning_effort == "none" else body.thinking_token_budget
        if tokens is None or not thought:
            return None
        closer = self._model.vocabulary.encode(thought.closer, add_special_tokens=False)
        return ThinkingBudget(tokens, closer, self._constraint("after_thought"))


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

    def __init__(self, body: ChatRequest, model: ServedModel) -> None:
        super().__init__(model.name, body.stream_options)
        self._chat, self._wants_logprobs = Chat(body, model), body.logprobs
        self.jobs = self._chat.jobs
        self._prompt_scores = functools.partial(body.prompt_scores, model.vocabulary)

    def whole(self, pieces: list[Piece], usage: Usage) -> Json:
        scores = self._prompt_scores(self.jobs[0].prompt, pieces[0].prompt_logprobs)
        return super().whole(pieces, usage) | scores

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
        lambda model: _ChatCompletion(body, model),
    )
