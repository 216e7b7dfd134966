"""Messages and tools, and the prompt that they make."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field, TypeAdapter, ValidationError

from octavo.diagnostics.errors import BadRequest
from octavo.gateway import limits
from octavo.gateway.api.routing import LooseModel, RequestModel
from octavo.gateway.served_model import ServedModel
from octavo.protocol.schemas import Schema
from octavo.text.controls import unescape
from octavo.text.formats import Call, Phase
from octavo.text.history import Turn
from octavo.text.prompt import Ending

_ARGUMENTS = TypeAdapter(dict[str, Any])

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class TextPart(LooseModel):
    type: Literal["text"]
    text: str


class CalledFunction(LooseModel):
    name: str
    arguments: str = "{}"


class ToolCall(LooseModel):
    id: str = ""
    function: CalledFunction


class ChatMessage(LooseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    def as_turn(self) -> Turn:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        if self.role != "assistant":
            return Turn(self.role, text, call_id=self.tool_call_id or "", name=self.name or "")
        calls = [
            Call(call.function.name, _parsed(call.function.arguments), call.id)
            for call in self.tool_calls
        ]
        reasoning = self.reasoning_content or self.reasoning or ""
        return Turn(self.role, text, reasoning, calls, name=self.name or "")


def _parsed(arguments: str) -> dict[str, Any]:
    """Templates need an object, also for a call that was cut off."""
    try:
        return _ARGUMENTS.validate_json(arguments.strip() or "{}")  # which also limits its depth
    except ValidationError:
        return {"invalid_json": arguments}


class Function(RequestModel):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    @property
    def arguments_schema(self) -> Schema:
        """A function with no parameters takes no arguments."""
        return {"type": "object"} | (self.parameters or {"properties": {}})


class Tool(RequestModel):
    type: Literal["function"]
    function: Function


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    phase: Phase


class ConversationFields(RequestModel):
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=limits.TOOLS, fail_fast=True)
    add_generation_prompt: bool | None = None
    """Default: unless the final message is continued."""
    continue_final_message: bool = False
    add_special_tokens: bool = False
    """Templates write their own."""
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    """`none` turns thinking off, and any other level turns it on."""

    def prompt(self, model: ServedModel, tools: list[Tool]) -> Prompt:
        ending: Ending = "closed" if self.add_generation_prompt is False else "open"
        if self.continue_final_message:
            ending = "unfinished"
            if self.add_generation_prompt:
                message = "continue_final_message cannot go with add_generation_prompt."
                raise BadRequest(message, param="add_generation_prompt")
        prompter = model.prompter(bool(tools))
        turns = [message.as_turn() for message in self.messages]
        listed = [tool.function.model_dump(exclude_none=True) for tool in tools]
        # Escaping can make text many times longer. JSON takes up to six bytes for a character.
        given = msgspec.json.encode([turns, listed, self.chat_template_kwargs])
        model.check_characters(len(given) // 6, "messages")
        rendered = prompter.render(
            turns, listed, self.chat_template_kwargs, self.reasoning_effort, ending
        )
        model.check_characters(len(unescape(rendered.text)), "messages")
        return Prompt(
            prompter.controls.encode(rendered.text, self.add_special_tokens), rendered.phase
        )
