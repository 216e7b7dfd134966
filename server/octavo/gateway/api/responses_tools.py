"""The kinds of tool in /v1/responses. The model sees each as a function, or not at all."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Discriminator, Field, Tag

from octavo.gateway import limits
from octavo.gateway.api.conversation import Function, ToolName
from octavo.gateway.api.foreign_fields import misspelling
from octavo.gateway.api.routing import LooseModel, RequestModel
from octavo.gateway.exchange import Json

_INPUT_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]'
    r"|\\u(?i:(?!d[89a-f])[0-9a-f]{4})"
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))*"  # a surrogate pair
)


class FunctionTool(Function):
    type: Literal["function"]

    def as_function(self) -> Json:
        return self.model_dump(exclude={"type"})


class CustomFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(RequestModel):
    """Takes free text. Models know only functions, so it becomes one with a single argument."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: CustomFormat = CustomFormat()

    def as_function(self) -> Json:
        description = f"{self.description}\nGive the whole text in the argument `input`."
        if grammar := self.format.definition:
            description += f" It must follow this {self.format.syntax} grammar:\n{grammar}"
        return {"name": self.name, "description": description.strip(), "parameters": _INPUT_SCHEMA}


class NamespaceTool(RequestModel):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(
        max_length=limits.TOOLS, fail_fast=True
    )


class HostedTool(LooseModel):
    """Such as web_search, which OpenAI would run. It is left out of the prompt."""

    type: str


def _kind(tool: Any) -> str | None:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    if not isinstance(kind, str):
        return None
    ours = "function", "custom", "namespace"
    return kind if kind in ours or misspelling(kind, ours) else "hosted"


_Tool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[NamespaceTool, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_kind),
]
Tools = Annotated[list[_Tool], Field(max_length=limits.TOOLS, fail_fast=True)]


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


@dataclass(frozen=True)
class OfferedTool:
    tool: FunctionTool | CustomTool
    namespace: str | None = None
    preface: str = ""  # a namespace's description goes with its first tool

    @property
    def function_name(self) -> str:
        return function_name(self.namespace, self.tool.name)

    def as_chat(self) -> Json:
        function = self.tool.as_function() | {"name": self.function_name}
        if self.preface:
            function["description"] = f"{self.preface}\n{function['description'] or ''}".strip()
        return {"type": "function", "function": function}


def offered(tools: Iterable[_Tool]) -> Iterator[OfferedTool]:
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            for index, member in enumerate(tool.tools):
                yield OfferedTool(member, tool.name, "" if index else tool.description)
        elif not isinstance(tool, HostedTool):
            yield OfferedTool(tool)


class CustomInput:
    """A custom tool's text, out of its function's arguments as they come."""

    def __init__(self) -> None:
        self._pending = ""
        self._given: list[str] = []
        self._state: Literal["before", "inside", "after"] = "before"

    def feed(self, fragment: str) -> str:
        if self._state == "after":
            return ""
        self._pending += fragment
        if self._state == "before":
            if not (start := _INPUT_START.match(self._pending)):
                self._state = "after" if len(self._pending) > 64 else "before"
                return ""
            self._state, self._pending = "inside", self._pending[start.end() :]
        whole = _WHOLE_CHARACTERS.match(self._pending)
        assert whole
        self._pending = self._pending[whole.end() :]
        if self._pending.startswith('"') or len(self._pending) > len(r"\ud83d\ude00"):
            self._state = "after"
        self._given.append(json.loads(f'"{whole[0]}"', strict=False))
        return self._given[-1]

    def finish(self, arguments: str) -> tuple[str, str]:
        """The whole text, and the part of it that `feed` has not given."""
        given = "".join(self._given)
        text = given if self._given else arguments
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            values = msgspec.json.decode(arguments, type=Json)
            value = values.get("input") if len(values) != 1 else next(iter(values.values()))
            if isinstance(value, str) and value.startswith(given):
                text = value
        return text, text[len(given) :]
