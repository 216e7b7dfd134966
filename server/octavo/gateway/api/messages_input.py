"""A request to Anthropic's /v1/messages, and its translation into a chat request."""

from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field, model_validator

from octavo.diagnostics.errors import BadRequest
from octavo.gateway import limits
from octavo.gateway.api.blocks import History
from octavo.gateway.api.conversation import ToolName
from octavo.gateway.api.routing import LooseModel, RequestModel
from octavo.gateway.api.sampling import CommonFields, Count
from octavo.gateway.exchange import Json

# Claude Code puts this first, with a hash that would spoil the prefix cache on every request.
_BILLING_NOTE = "x-anthropic-billing-header"
_by_type = Field(discriminator="type")


class TextBlock(LooseModel):
    type: Literal["text"]
    text: str


class TextSource(LooseModel):
    type: Literal["text"]
    data: str


class DocumentBlock(LooseModel):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


_Text = str | Annotated[list[Annotated[TextBlock | DocumentBlock, _by_type]], Field(fail_fast=True)]


def _texts(content: _Text) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]


class ThinkingBlock(LooseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(LooseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResultBlock(LooseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Text = ""
    is_error: bool = False


_Block = Annotated[
    TextBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, _by_type
]


class Turn(LooseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], Field(fail_fast=True)]

    def add_to(self, history: History) -> None:
        texts, blocks = (
            ([self.content], []) if isinstance(self.content, str) else ([], self.content)
        )
        for block in blocks:
            match block:
                case ThinkingBlock():
                    history.add_reasoning(block.thinking)
                case ToolUseBlock():
                    arguments = msgspec.json.encode(block.input).decode()
                    history.add_call(block.id, block.name, arguments)
                case ToolResultBlock():
                    result = "Error: " * block.is_error + "\n".join(_texts(block.content))
                    history.add_result(block.tool_use_id, result)
                case _:
                    texts.append(block.text)
        if texts or not any(isinstance(block, ToolUseBlock | ToolResultBlock) for block in blocks):
            history.add_text(self.role, "\n".join(texts))


class MessagesTool(RequestModel):
    type: Annotated[str, Field(pattern=r"^custom$|_")] = "custom"
    """Any other, such as web_search_20250305, is one of Anthropic's own, and is left out."""
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> "MessagesTool":
        if self.type == "custom" and not self.name:
            raise ValueError("A tool needs a name")
        return self

    def as_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"})
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class MessagesToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class OutputFormat(RequestModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestModel):
    effort: str = "medium"
    format: OutputFormat | None = None


class MessagesRequest(CommonFields):
    messages: list[Turn] = Field(min_length=1, max_length=limits.MESSAGES - 1, fail_fast=True)
    system: _Text = ""
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    stop_sequences: list[Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]] = Field(
        [], max_length=limits.STOP_STRINGS, fail_fast=True
    )
    tools: list[MessagesTool] = Field([], max_length=limits.TOOLS, fail_fast=True)
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    ignore_eos: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    thread: dict[str, Any] | None = None
    """Refused, since a later turn would come without its history."""

    def as_chat(self) -> Json:
        if self.thread is not None:
            # At this code, the SDK's tool runner goes on without a thread.
            message = "This server stores nothing. Send the whole conversation, with no `thread`."
            raise BadRequest(message, param="thread", code="thread_unsupported_request")
        shared = {*CommonFields.model_fields, "max_tokens", "ignore_eos", "chat_template_kwargs"}
        messages, form = self._messages(), self.output_config.format
        is_prefill = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        thinks = self.thinking.type != "disabled"
        return self.model_dump(include=shared) | {
            "messages": messages,
            "continue_final_message": is_prefill,
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in self.tools if tool.type == "custom"],
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort if thinks else "none",
            "thinking_token_budget": self.thinking.budget_tokens if thinks else None,
            "response_format": form
            and {"type": form.type, "json_schema": {"schema": form.schema_}},
        }

    def _messages(self) -> list[Json]:
        history, turns = History(), self.messages
        system = [text for text in _texts(self.system) if not text.startswith(_BILLING_NOTE)]
        if any(system):
            history.add_text("system", "\n".join(system))
        is_empty_prefill = (
            len(turns) > 1 and turns[-1].role == "assistant" and not turns[-1].content
        )
        for turn in turns[:-1] if is_empty_prefill else turns:
            turn.add_to(history)
        return history.messages

    def _tool_choice(self) -> str | Json:
        choice = self.tool_choice
        if choice.type != "tool":
            return "required" if choice.type == "any" else choice.type
        if not choice.name:
            raise BadRequest("tool_choice.name: Field required.", param="tool_choice.name")
        if any(tool.name == choice.name and tool.type != "custom" for tool in self.tools):
            raise BadRequest("This server cannot run a hosted tool.", param="tool_choice")
        return {"type": "function", "function": {"name": choice.name}}
