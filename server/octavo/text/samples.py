"""Sample conversations, rendered to learn what a template does with each kind of message."""

from dataclasses import dataclass
from typing import Any

from octavo.diagnostics.errors import BadRequest
from octavo.text.formats import Call, to_json
from octavo.text.template import ChatTemplate, Message

# Words that no template has.
QUESTION, ANSWER, THOUGHT, RESULT, PURPOSE = "Quexion", "Anxwer", "Thoxght", "Rexult", "Purxose"
_NAMES = "lookxup", "checkxup"

USER = {"role": "user", "content": QUESTION}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "description": "How long"},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": PURPOSE, "parameters": SCHEMA}}
    for name in _NAMES
]
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking", "thought", "tool_plan"


def call(number: int, arguments: dict[str, Any]) -> Call:
    return Call(_NAMES[number], arguments, f"sampleId{'AB'[number]}")


def result(made: Call) -> Message:
    return {"role": "tool", "content": RESULT + made.id, "tool_call_id": made.id, "name": made.name}


@dataclass(frozen=True)
class CallStyle:
    """How a template wants a message that has calls."""

    arguments_as_text: bool = False
    no_content: str | None = ""

    def fields(self, content: str, calls: list[Call]) -> Message:
        def listed(made: Call) -> dict[str, Any]:
            arguments = to_json(made.arguments) if self.arguments_as_text else made.arguments
            function = {"name": made.name, "arguments": arguments}
            return {"id": made.id, "type": "function", "function": function}

        return {"content": content or self.no_content, "tool_calls": list(map(listed, calls))}


class Sampler:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.blank_thought: Message = {}  # for a template that wants one in every assistant's turn
        if not self.render([USER, self.answer()], tools=[]):
            self.blank_thought = {"reasoning_content": ""}
        self._tools = TOOLS if self.render([USER], tools=TOOLS) else None
        self.lists_tools = PURPOSE in self.render([USER], is_open=True)
        both = [call(n, {"city": "Bergen"}) for n in range(2)]
        styles = (CallStyle(as_text, empty) for empty in ("", None) for as_text in (False, True))
        self.call_style = next((style for style in styles if self._writes(style, both[:1])), None)
        self.writes_parallel_calls = bool(self.call_style and self._writes(self.call_style, both))
        self.reasoning_field = next(
            (
                field
                for field in _REASONING_FIELDS
                for message in (self.answer(), self.calls(both[:1]))
                if THOUGHT in self.render([USER, message | {field: THOUGHT}])
            ),
            None,
        )

    def render(self, messages: list[Message], is_open: bool = False, **variables: Any) -> str:
        """Empty if the template refuses."""
        usual = {"add_generation_prompt": is_open, "documents": None}
        if "tools" not in variables:
            variables["tools"] = self._tools
        messages = [self.blank_thought | m if m["role"] == "assistant" else m for m in messages]
        try:
            return self.template.render(messages, usual | variables)
        except BadRequest:
            return ""

    def keeps(self, *messages: Message) -> bool:
        """Whether the content of every message reaches the prompt."""
        text = self.render(list(messages), is_open=True)
        return bool(text) and all((message["content"] or "") in text for message in messages)

    def answer(self) -> Message:
        return {"role": "assistant", "content": ANSWER}

    def calls(self, calls: list[Call], content: str = "") -> Message:
        return {"role": "assistant"} | (self.call_style or CallStyle()).fields(content, calls)

    def thinking(self, message: Message) -> Message:
        return message | {self.reasoning_field: THOUGHT} if self.reasoning_field else message

    def _writes(self, style: CallStyle, calls: list[Call]) -> bool:
        message = {"role": "assistant"} | style.fields("", calls)
        turn = self.render([USER, message]).rpartition(QUESTION)[2]
        return turn.count("Bergen") == len(calls) and "{'city'" not in turn
