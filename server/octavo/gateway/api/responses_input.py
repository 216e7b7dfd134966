"""A /v1/responses request, and its translation into a chat request."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from octavo.gateway import limits
from octavo.gateway.api.chat import ChatRequest, FunctionName
from octavo.gateway.api.conversation import Function
from octavo.gateway.api.routing import LooseModel, RequestModel
from octavo.gateway.api.sampling import CommonFields, Count, NamedSchema, TopLogprobs


def _refuse_state(value: object) -> object:
    if value:
        raise ValueError("This server stores nothing. Send the whole conversation in `input`")
    return value


def _default_type(item: object) -> object:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


_stateless = AfterValidator(_refuse_state)


class InputText(LooseModel):
    type: Literal["input_text", "output_text", "reasoning_text"]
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
    arguments: str


class InputResult(LooseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Text


class InputReasoning(LooseModel):
    type: Literal["reasoning"]
    content: _Text = ""


_Item = Annotated[
    InputMessage | InputCall | InputResult | InputReasoning,
    Field(discriminator="type"),
    BeforeValidator(_default_type),
]


class FunctionTool(Function):
    type: Literal["function"]


class FunctionChoice(FunctionName):
    type: Literal["function"]


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextConfig(RequestModel):
    format: TextFormat = TextFormat()


class ReasoningConfig(RequestModel):
    effort: str | None = None


class ResponsesRequest(CommonFields):
    input: (
        str
        | Annotated[
            list[_Item], Field(min_length=1, max_length=limits.MESSAGES - 1, fail_fast=True)
        ]
    )
    instructions: str | None = None
    max_output_tokens: Annotated[Count, Field(ge=1)] | None = None
    tools: list[FunctionTool] = Field([], max_length=limits.TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "required", "none"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    top_logprobs: TopLogprobs | None = None
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        [], fail_fast=True
    )
    truncation: Literal["disabled"] = "disabled"
    ignore_eos: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    store: Annotated[bool, _stateless] = False
    background: Annotated[bool, _stateless] = False
    previous_response_id: Annotated[str | None, _stateless] = None
    conversation: Annotated[Any, _stateless] = None
    prompt: Annotated[Any, _stateless] = None

    def as_chat(self) -> ChatRequest:
        shared = {
            *CommonFields.model_fields,
            "parallel_tool_calls",
            "ignore_eos",
            "chat_template_kwargs",
        }
        form, choice = self.text.format, self.tool_choice
        return ChatRequest.model_validate(
            {
                **self.model_dump(include=shared),
                "messages": self._messages(),
                "max_tokens": self.max_output_tokens,
                "tools": [
                    {"type": "function", "function": tool.model_dump(exclude={"type"})}
                    for tool in self.tools
                ],
                "tool_choice": choice
                if isinstance(choice, str)
                else {"type": "function", "function": {"name": choice.name}},
                "response_format": {
                    "type": form.type,
                    "json_schema": {"schema": form.schema_} if form.type == "json_schema" else None,
                },
                "reasoning_effort": self.reasoning.effort,
                "logprobs": bool(self.top_logprobs)
                or "message.output_text.logprobs" in self.include,
                "top_logprobs": self.top_logprobs,
            }
        )

    def _messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []

        def assistant_turn() -> dict[str, Any]:
            """Reasoning, text and calls are separate items, but one message."""
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            return messages[-1]

        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            match item:
                case InputMessage(role="assistant") if "content" not in assistant_turn():
                    assistant_turn()["content"] = _joined(item.content)
                case InputMessage():
                    messages.append({"role": item.role, "content": _joined(item.content)})
                case InputReasoning():
                    assistant_turn()["reasoning_content"] = _joined(item.content)
                case InputCall():
                    function = {"name": item.name, "arguments": item.arguments}
                    calls = assistant_turn().setdefault("tool_calls", [])
                    calls.append({"id": item.call_id, "function": function})
                case InputResult():
                    result = {"tool_call_id": item.call_id, "content": _joined(item.output)}
                    messages.append({"role": "tool"} | result)
        return messages
