"""From a conversation to a prompt, for one template and with all that was learnt about it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from octavo.diagnostics.errors import BadRequest
from octavo.text.controls import ControlTokens
from octavo.text.formats import HERMES, MARKER, Call, Phase, ReplyFormat
from octavo.text.history import Abilities, Fitter, ToolDefinition, Turn
from octavo.text.recognition import Recognizer
from octavo.text.samples import USER, Sampler
from octavo.text.template import ChatTemplate
from octavo.text.vocabulary import Vocabulary

# "open" adds the start of the assistant's turn, and "unfinished" leaves the last message open.
Ending = Literal["open", "closed", "unfinished"]

_SWITCHES = [  # a variable, and its values for off and on
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("thinking_mode", "disabled", "enabled"),
]
_NO_EFFORT = "none", "no_think"
_EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"


@dataclass(frozen=True)
class Prompt:
    text: str  # with users' text escaped
    phase: Phase


class Prompter:
    def __init__(
        self, template: ChatTemplate, vocabulary: Vocabulary, end_ids: Collection[int]
    ) -> None:
        self._template, sampler = template, Sampler(template)
        ends = [token for token, n in vocabulary.added_ids.items() if n in end_ids]
        found = Recognizer(sampler, vocabulary.added_ids, ends)
        calls = found.written_calls or found.asked_calls
        if calls and not sampler.lists_tools:  # DeepSeek's template, which its distillations share
            markers = MARKER.findall(calls.opener + calls.head)
            calls = calls if all(marker in vocabulary.added_ids for marker in markers) else None
        self.format = ReplyFormat(found.thought, calls or HERMES)
        abilities = Abilities.of(sampler, bool(calls), bool(calls and found.written_calls))
        self._fitter = Fitter(abilities, found.thought, calls or HERMES, sampler.blank_thought)
        self.controls = ControlTokens(vocabulary, {*template.literals, *self.format.texts})
        self._no_tools: list[ToolDefinition] | None = (
            None if sampler.render([USER], tools=None) else []
        )

        def prompt(**variables: Any) -> str:
            return sampler.render([USER], is_open=True, tools=self._no_tools, **variables)

        self._switches = [
            (name, off, on)
            for name, off, on in _SWITCHES
            if name in template.variables and "" != prompt(**{name: off}) != prompt(**{name: on})
        ]
        self._efforts: list[str] = []
        if "reasoning_effort" in template.variables:
            named = [level for level in (*_NO_EFFORT, *_EFFORTS) if level in template.literals]
            levels = named if len(named) > 1 else ["low", "medium", "high"]
            self._efforts = [level for level in levels if prompt(reasoning_effort=level)]

    @property
    def summary(self) -> dict[str, str]:
        """For `octavo check`."""
        fitter, thought = self._fitter, self.format.thought
        calls = fitter.calls.name + " format"
        if not fitter.abilities.tools:
            calls += ", which Octavo explains to the model in the first message"
        reasoning = thought and f"{thought.name} format"
        return {"Tool calls": calls, "Reasoning": reasoning or "none"}

    def render(
        self,
        turns: list[Turn],
        tools: list[ToolDefinition],
        variables: dict[str, Any],
        effort: str | None,
        ending: Ending,
    ) -> Prompt:
        escape, given = self.controls.escape, turns[-1]
        turns = [self._escaped(self._with_thought_apart(turn)) for turn in turns]
        variables = {"documents": None} | self._effort_variables(effort) | escape(variables)
        tools = [{key: escape(value) for key, value in tool.items()} for tool in tools]
        if ending == "unfinished":
            last, has_thought = turns[-1], turns[-1].reasoning or self._begins_with_thought(given)
            if last.role != "assistant" or not turns[:-1] or (last.content and not has_thought):
                text = self._render(turns, tools, variables, ending)
                before = text[: text.rfind(last.content.strip())]
                if self._phase(before) != "thought" or not turns[:-1]:
                    return Prompt(text, "answer")
            # Templates drop, close or reopen the last message's thought, so it is written here.
            text = self._render(turns[:-1], tools, variables, "open")
            return self._prefill(text, last, given.content if has_thought else None)
        text = self._render(turns, tools, variables, ending)
        skips_thought = effort == "none" and ending == "open"
        if skips_thought and (closing := self._closing(text, must_skip=not self._can_switch_off)):
            return Prompt(text + closing, "after_thought")
        return Prompt(text, self._phase(text))

    def _render(
        self,
        turns: list[Turn],
        tools: list[ToolDefinition],
        variables: dict[str, Any],
        ending: Ending,
    ) -> str:
        template = self._template
        render = template.render_unfinished if ending == "unfinished" else template.render

        def attempt(fitter: Fitter) -> str:
            messages, listed = fitter.fit(turns, tools)
            usual = {"tools": listed or self._no_tools, "add_generation_prompt": ending == "open"}
            return render(messages, variables | usual)

        try:
            return attempt(self._fitter)
        except BadRequest:  # for what no sample showed, such as a schema that it cannot write
            return attempt(replace(self._fitter, abilities=Abilities()))

    def _prefill(self, text: str, last: Turn, given: str | None) -> Prompt:
        """If the message has a thought, `given` is its content before that was taken out."""
        thought = self.format.thought
        if not thought or (given is None and not last.content):
            return Prompt(text + last.content, "answer" if last.content else self._phase(text))
        if given is not None:
            if self._phase(text) == "after_thought":
                text = text.rstrip().removesuffix(thought.closer.strip()).rstrip() + "\n"
            text += (thought.opener if self._phase(text) != "thought" else "") + last.reasoning
            if not (last.content or thought.closer.strip() in given):
                return Prompt(text, "thought")
        text += thought.closer
        if not last.content:
            return Prompt(text, "after_thought")
        return Prompt(text + thought.answer_opener + last.content, "answer")

    def _phase(self, text: str) -> Phase:
        thought, end = self.format.thought, text[-200:].rstrip()
        if thought and end.endswith(thought.opener.strip()):
            return "thought"
        is_closed = thought and not thought.is_message and end.endswith(thought.closer.strip())
        return "after_thought" if is_closed else "start"

    def _closing(self, text: str, must_skip: bool) -> str:
        """What closes an open thought or, if the model `must_skip` one, makes an empty one."""
        thought, phase = self.format.thought, self._phase(text)
        if thought and phase == "thought":
            return thought.closer
        return thought.write("") if thought and phase == "start" and must_skip else ""

    @property
    def _can_switch_off(self) -> bool:
        """Also true of a model whose thought markers are only in its vocabulary."""
        thought = self.format.thought
        is_unused = thought and thought.sign not in self._template.source
        return bool(self._switches or set(_NO_EFFORT) & set(self._efforts) or is_unused)

    def _effort_variables(self, effort: str | None) -> dict[str, Any]:
        if effort is None:
            return {}
        is_on = effort != "none"
        variables = {name: on if is_on else off for name, off, on in self._switches}
        if not is_on and self._efforts:
            variables["reasoning_effort"] = self._efforts[0]
        elif levels := [level for level in self._efforts if level in _EFFORTS]:
            rank = _EFFORTS.index(effort if effort in _EFFORTS else "medium")
            variables["reasoning_effort"] = min(  # the nearest, and of two the higher
                reversed(levels), key=lambda level: abs(_EFFORTS.index(level) - rank)
            )
        return variables

    def _begins_with_thought(self, turn: Turn) -> bool:
        """Some clients send one back within the content."""
        thought = self.format.thought
        if not thought or turn.role != "assistant" or turn.reasoning:
            return False
        return turn.content.lstrip().startswith(thought.opener.strip())

    def _with_thought_apart(self, turn: Turn) -> Turn:
        if not (self._begins_with_thought(turn) and (thought := self.format.thought)):
            return turn
        text = turn.content.lstrip().removeprefix(thought.opener.strip())
        reasoning, _, content = text.partition(thought.closer.strip())
        content = content.lstrip("\n").removeprefix(thought.answer_opener)
        return replace(
            turn,
            reasoning=reasoning.strip("\n"),
            content=content.removesuffix(thought.answer_closer),
        )

    def _escaped(self, turn: Turn) -> Turn:
        escape = self.controls.escape
        calls = [Call(*escape([call.name, call.arguments, call.id])) for call in turn.calls]
        content, reasoning, call_id, name = escape(
            [turn.content, turn.reasoning, turn.call_id, turn.name]
        )
        return Turn(turn.role, content, reasoning, calls, call_id, name)
