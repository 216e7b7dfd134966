"""A /v1/responses request, and its translation into a chat request."""

from typing import Annotated, Any, Literal

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field

from octavo.diagnostics.errors import BadRequest
from octavo.gateway import limits
from octavo.gateway.api.blocks import History
from octavo.gateway.api.responses_tools import OfferedTool, Tools, function_name, offered
from octavo.gateway.api.routing import LooseModel, RequestModel
from octavo.gateway.api.sampling import CommonFields, Count, NamedSchema, TopLogprobs
from octavo.gateway.exchange import Json


def _refuse_state(value: object) -> object:
    if value:
        raise ValueError("This server stores nothing. Send the whole conversation in `input`")
    return value


def _default_type(item: object) -> object:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


_stateless = AfterValidator(_refuse_state)


class InputText(LooseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


_Text = str | Annotated[list[InputText], Field(fail_fast=True)]


def _joined(text: _Text) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text)


class InputMessage(LooseModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Text


class InputCall(LooseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class InputCustomCall(LooseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> str:
        return msgspec.json.encode({"input": self.input}).decode()


class InputResult(LooseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Text


class InputReasoning(LooseModel):
    type: Literal["reasoning"]
    content: _Text = ""
    summary: _Text = ""


class InputTools(LooseModel):
    type: Literal["additional_tools"]
    tools: Tools


_Item = Annotated[
    InputMessage | InputCall | InputCustomCall | InputResult | InputReasoning | InputTools,
    Field(discriminator="type"),
    BeforeValidator(_default_type),
]


class ChosenTool(LooseModel):
    type: str
    name: str | None = None
    namespace: str | None = None

    def means(self, candidate: OfferedTool) -> bool:
        if self.type == "namespace":
            return self.name == candidate.namespace
        is_named = (self.type, self.name) == (candidate.tool.type, candidate.tool.name)
        return is_named and self.namespace in (None, candidate.namespace)


class ToolChoice(ChosenTool):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field([], max_length=limits.TOOLS, fail_fast=True)
    """With `mode`, for the type allowed_tools."""


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextConfig(RequestModel):
    format: TextFormat = TextFormat()
    verbosity: str | None = None
    """Has no effect."""


class ReasoningConfig(RequestModel):
    effort: str | None = None
    summary: str | None = None
    """The summary is the whole thought."""


class ResponsesRequest(CommonFields):
    input: (
        str
        | Annotated[
            list[_Item], Field(min_length=1, max_length=limits.MESSAGES - 1, fail_fast=True)
        ]
    )
    instructions: str | None = None
    max_output_tokens: Annotated[Count, Field(ge=1)] | None = None
    tools: Tools = []
    tool_choice: Literal["auto", "required", "none"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    top_logprobs: TopLogprobs | None = None
    include: list[str] = Field([], fail_fast=True)
    truncation: Literal["disabled"] = "disabled"
    ignore_eos: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    store: Annotated[bool, _stateless] = False
    background: Annotated[bool, _stateless] = False
    previous_response_id: Annotated[str | None, _stateless] = None
    conversation: Annotated[Any, _stateless] = None
    prompt: Annotated[Any, _stateless] = None

    def offered_tools(self) -> list[OfferedTool]:
        items = [] if isinstance(self.input, str) else self.input
        added = [item.tools for item in items if isinstance(item, InputTools)]
        tools = [tool for tools in (self.tools, *added) for tool in offered(tools)]
        if len(tools) > limits.TOOLS:
            raise BadRequest(f"There are over {limits.TOOLS} tools in all.", param="tools")
        return tools

    def as_chat(self) -> Json:
        shared = {"parallel_tool_calls", "ignore_eos", "chat_template_kwargs", "top_logprobs"}
        form, (tools, choice) = self.text.format, self._tools_and_choice()
        schema = form.model_dump(by_alias=True, exclude={"type"}, exclude_unset=True)
        return self.model_dump(include={*CommonFields.model_fields, *shared}) | {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [tool.as_chat() for tool in tools],
            "tool_choice": choice,
            "response_format": {
                "type": form.type,
                "json_schema": schema if form.type == "json_schema" else None,
            },
            "reasoning_effort": self.reasoning.effort,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
        }

    def _tools_and_choice(self) -> tuple[list[OfferedTool], str | Json]:
        tools, choice = self.offered_tools(), self.tool_choice
        if isinstance(choice, str):
            return tools, choice
        if choice.type == "allowed_tools":
            allowed = [tool for tool in tools if any(one.means(tool) for one in choice.tools)]
            return allowed, choice.mode
        if choice.type not in ("function", "custom"):
            message = (
                "This server runs no hosted tools. tool_choice can name a function or custom tool."
            )
            raise BadRequest(message, param="tool_choice")
        if not (meant := [tool for tool in tools if choice.means(tool)]):
            raise BadRequest("tool_choice needs a tool that is in `tools`.", param="tool_choice")
        chosen = min(meant, key=lambda tool: tool.namespace != choice.namespace)
        return tools, {"type": "function", "function": {"name": chosen.function_name}}

    def _messages(self) -> list[Json]:
        history = History()
        if self.instructions:
            history.add_text("system", self.instructions)
        if isinstance(self.input, str):
            history.add_text("user", self.input)
            return history.messages
        for item in self.input:
            match item:
                case InputMessage():
                    history.add_text(item.role, _joined(item.content))
                case InputReasoning():
                    history.add_reasoning(_joined(item.content or item.summary))
                case InputCall() | InputCustomCall():
                    name = function_name(item.namespace, item.name)
                    history.add_call(item.call_id, name, item.arguments)
                case InputResult():
                    history.add_result(item.call_id, _joined(item.output))
        return history.messages
