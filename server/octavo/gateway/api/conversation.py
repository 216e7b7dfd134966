"""Messages and tools, and the prompt that they make."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from octavo.diagnostics.errors import BadRequest
from octavo.gateway import limits
from octavo.gateway.api.routing import LooseModel, RequestModel
from octavo.gateway.served_model import ServedModel
from octavo.text.controls import unescape
from octavo.text.template import Message
from octavo.text.tools import Schema, describe_tools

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
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    def for_template(self, knows_developer: bool) -> Message:
        message = self.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
        if self.role == "developer" and not knows_developer:
            message["role"] = "system"
        content = self.content
        message["content"] = (
            content if isinstance(content, str) else "\n".join(p.text for p in content)
        )
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": _parsed(call.function)}
                for call in self.tool_calls
            ]
        return message


def _parsed(function: CalledFunction) -> dict[str, Any]:
    """Templates expect arguments as an object."""
    try:
        return {"name": function.name, "arguments": msgspec.json.decode(function.arguments or "{}")}
    except (msgspec.DecodeError, RecursionError):
        raise BadRequest("A tool call's arguments are not valid JSON.", param="messages") from None


class Function(RequestModel):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    @property
    def arguments_schema(self) -> Schema:
        """Models invent arguments if they may, so unlisted ones are out unless the schema says."""
        schema: Schema = {"type": "object"} | (self.parameters or {"properties": {}})
        return {"additionalProperties": False} | schema if "properties" in schema else schema


class Tool(RequestModel):
    type: Literal["function"]
    function: Function


@dataclass(frozen=True)
class Prompt:
    text: str  # with users' text escaped
    ids: list[int]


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
    """Only for templates that take it."""

    def prompt(self, model: ServedModel, tools: list[Tool]) -> Prompt:
        text = self._render(model, tools)
        model.check_characters(len(unescape(text)), "messages")
        return Prompt(text, model.controls.encode(text, self.add_special_tokens))

    def _render(self, model: ServedModel, tools: list[Tool]) -> str:
        template = model.template(bool(tools))
        messages = [
            message.for_template("developer" in template.source) for message in self.messages
        ]
        listed = [tool.model_dump(exclude_none=True) for tool in tools]
        model.check_characters(len(msgspec.json.encode([messages, listed])) // 6, "messages")
        escape = model.controls.escape
        messages = [
            {key: value if key == "role" else escape(value) for key, value in message.items()}
            for message in messages
        ]
        listed = escape(listed)
        if "tools" not in template.variables and (listed or any(map(_involves_tools, messages))):
            messages = describe_tools(messages, listed)
        variables = (
            {"documents": None} | escape(self.chat_template_kwargs) | {"tools": listed or None}
        )
        if self.reasoning_effort:
            if "reasoning_effort" not in template.variables:
                raise BadRequest(
                    "This model has no reasoning effort to set.", param="reasoning_effort"
                )
            variables["reasoning_effort"] = escape(self.reasoning_effort)
        if not self.continue_final_message:
            variables["add_generation_prompt"] = self.add_generation_prompt is not False
            return template.render(messages, variables)
        if self.add_generation_prompt:
            message = "continue_final_message cannot go with add_generation_prompt."
            raise BadRequest(message, param="add_generation_prompt")
        return template.render_unfinished(messages, variables | {"add_generation_prompt": False})


def _involves_tools(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message
