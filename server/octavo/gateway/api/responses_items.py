"""The kinds of item in a response's output."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from octavo.gateway.api.blocks import new_id
from octavo.gateway.api.responses_tools import CustomInput
from octavo.gateway.exchange import Json


class Item(ABC):
    """One item of the output. Each step yields the events that describe its change to `json`."""

    def __init__(self, index: int, id_prefix: str, **fields: Any) -> None:
        self.json: Json = {"id": new_id(id_prefix), **fields, "status": "in_progress"}
        self._place = {"item_id": self.json["id"], "output_index": index}

    def open(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def add(self, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, text: str) -> Iterator[Json]: ...

    def event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", **self._place, **fields}


class MessageItem(Item):
    def __init__(self, index: int, pending_logprobs: list[Json]) -> None:
        super().__init__(index, "msg", type="message", role="assistant", content=[])
        self._part: Json = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        self._pending_logprobs = pending_logprobs

    def open(self) -> Iterator[Json]:
        self.json["content"].append(self._part)
        yield self.event("content_part.added", content_index=0, part=self._part)

    def add(self, text: str) -> Iterator[Json]:
        logprobs = self._take_logprobs()
        yield self.event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def close(self, text: str) -> Iterator[Json]:
        self._take_logprobs()
        self._part["text"], logprobs = text, self._part["logprobs"]
        yield self.event("output_text.done", content_index=0, text=text, logprobs=logprobs)
        yield self.event("content_part.done", content_index=0, part=self._part)

    def _take_logprobs(self) -> list[Json]:
        taken, self._pending_logprobs[:] = self._pending_logprobs[:], []
        self._part["logprobs"] += taken
        return taken


class ReasoningItem(Item):
    """Streams as content, or as the summary for a client that shows only that."""

    def __init__(self, index: int, as_summary: bool) -> None:
        super().__init__(index, "rs", type="reasoning", summary=[], content=[])
        self._field = "summary" if as_summary else "content"
        self._part = {"type": "summary_text" if as_summary else "reasoning_text", "text": ""}
        self._part_event = "reasoning_summary_part" if as_summary else "content_part"
        self._text_event = "reasoning_summary_text" if as_summary else "reasoning_text"
        self._index = {f"{self._field}_index": 0}

    def open(self) -> Iterator[Json]:
        self.json[self._field].append(self._part)
        yield self.event(f"{self._part_event}.added", **self._index, part=self._part)

    def add(self, text: str) -> Iterator[Json]:
        yield self.event(f"{self._text_event}.delta", **self._index, delta=text)

    def close(self, text: str) -> Iterator[Json]:
        self._part["text"] = text
        self.json["content"] = [{"type": "reasoning_text", "text": text}]
        yield self.event(f"{self._text_event}.done", **self._index, text=text)
        yield self.event(f"{self._part_event}.done", **self._index, part=self._part)


class FunctionCallItem(Item):
    def __init__(self, index: int, call: Json) -> None:
        super().__init__(index, "fc", type="function_call", arguments="", **call)

    def add(self, text: str) -> Iterator[Json]:
        yield self.event("function_call_arguments.delta", delta=text)

    def close(self, text: str) -> Iterator[Json]:
        self.json["arguments"] = text
        yield self.event("function_call_arguments.done", name=self.json["name"], arguments=text)


class CustomCallItem(Item):
    def __init__(self, index: int, call: Json) -> None:
        super().__init__(index, "ctc", type="custom_tool_call", input="", **call)
        self._input = CustomInput()

    def add(self, text: str) -> Iterator[Json]:
        if delta := self._input.feed(text):
            yield self.event("custom_tool_call_input.delta", delta=delta)

    def close(self, text: str) -> Iterator[Json]:
        self.json["input"], rest = self._input.finish(text)
        if rest:
            yield self.event("custom_tool_call_input.delta", delta=rest)
        yield self.event("custom_tool_call_input.done", input=self.json["input"])
