"""Fits any valid history to what a template accepts, so that all of it reaches the model."""

import hashlib
import itertools
from dataclasses import dataclass, field, replace
from typing import Any, Self

from octavo.text import samples
from octavo.text.formats import Call, CallFormat, ThoughtFormat, to_json
from octavo.text.samples import ANSWER, USER, CallStyle, Sampler
from octavo.text.template import Message

ToolDefinition = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""  # that a result is for
    name: str = ""


@dataclass(frozen=True)
class Abilities:
    """What a template takes. With the defaults, only users and the assistant, by turns."""

    system: bool = False
    system_before_results: bool = (
        False  # Mistral's puts it in the last message, if that is a user's
    )
    many_systems: bool = False
    developer: bool = False
    any_order: bool = False
    reasoning_field: str | None = None
    tools: bool = False
    bare_tools: bool = False  # with no description or parameters
    results: bool = False
    call_style: CallStyle | None = None
    parallel_calls: bool = False
    text_beside_calls: bool = False
    any_ids: bool = False

    @classmethod
    def of(cls, sampler: Sampler, knows_calls: bool, writes_calls: bool) -> Self:
        """`knows_calls` if the model will call in a format that can be read."""

        def keeps(*roles: str) -> bool:
            return sampler.keeps(
                *({"role": role, "content": f"Mexsage{n}"} for n, role in enumerate(roles))
            )

        def keeps_exchange(call: Call, *before: Message) -> bool:
            turn = sampler.calls([call]) if writes_calls else sampler.answer()
            return sampler.keeps(*before, USER, turn, samples.result(call))

        call = samples.call(0, {"city": "Oslo"})
        tools = sampler.lists_tools and knows_calls
        results = tools and keeps_exchange(call)
        writes_calls = writes_calls and results
        talking = sampler.thinking(sampler.calls([call], "Texxt"))
        bare = [{"type": "function", "function": {"name": call.name}}]
        return cls(
            system=keeps("system", "user"),
            system_before_results=keeps_exchange(call, {"role": "system", "content": "Syxtem"}),
            many_systems=keeps("system", "system", "user", "assistant", "system", "user"),
            developer="developer" in sampler.template.source
            and keeps("developer", "user", "assistant", "developer", "user"),
            any_order=keeps("assistant", "user", "user", "assistant", "assistant", "user"),
            reasoning_field=sampler.reasoning_field,
            tools=tools,
            bare_tools=call.name in sampler.render([USER], tools=bare),
            results=results,
            call_style=sampler.call_style if writes_calls else None,
            parallel_calls=sampler.writes_parallel_calls,
            text_beside_calls=sampler.keeps(
                USER, talking, samples.result(call), {"role": "assistant", "content": ANSWER}, USER
            ),
            any_ids=keeps_exchange(replace(call, id="c_1")),
        )


@dataclass(frozen=True)
class Fitter:
    abilities: Abilities
    thought: ThoughtFormat | None
    calls: CallFormat
    blank_thought: Message

    def fit(
        self, turns: list[Turn], tools: list[ToolDefinition]
    ) -> tuple[list[Message], list[ToolDefinition]]:
        """The template's `messages` and `tools`. `tools` come as bare functions."""
        can = self.abilities
        turns = self._fit_calls(turns)
        if tools and not can.tools:
            turns, tools = self._describe(turns, tools), []
        elif not can.bare_tools:
            usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
            tools = [tool | {k: v for k, v in usual.items() if k not in tool} for tool in tools]
        turns = self._fit_systems(turns)
        turns = [self._write_out(turn) for turn in turns]
        if not can.any_order:
            turns = _alternate(turns)
        listed = [{"type": "function", "function": tool} for tool in tools]
        return list(map(self._message, turns)), listed

    def _fit_calls(self, turns: list[Turn]) -> list[Turn]:
        fitted: list[Turn] = []
        for is_result, group in itertools.groupby(turns, lambda turn: turn.role == "tool"):
            if not is_result:
                fitted += group
            elif fitted and fitted[-1].calls:
                fitted += self._exchange(fitted.pop(), list(group), len(fitted))
            else:
                fitted.append(_as_user(list(group)))
        return [piece for turn in fitted for piece in self._split(turn)]

    def _exchange(self, turn: Turn, results: list[Turn], place: int) -> list[Turn]:
        """A turn's calls and their results, paired by id or else in order."""
        calls = [replace(c, id=c.id or f"{place}_{n}") for n, c in enumerate(turn.calls)]
        places: dict[str, list[int]] = {}
        for n, call in enumerate(calls):
            places.setdefault(call.id, []).append(n)
        answers: list[list[Turn]] = [[] for _ in calls]
        for n, result in enumerate(results):
            same = places.get(result.call_id, ())
            at = same[0] if len(same) == 1 else min(n, len(calls) - 1)
            name = result.name or calls[at].name
            answers[at].append(replace(result, call_id=calls[at].id, name=name))
        results = list(itertools.chain(*answers))  # most templates show no ids, only the order
        if not self.abilities.results:
            return [turn, _as_user(results)]
        if self.abilities.parallel_calls or not self.abilities.call_style:
            return [replace(turn, calls=calls), *results]
        exchange = []
        for call, its_results in zip(calls, answers, strict=True):
            exchange += [replace(turn, calls=[call]), *its_results]
            turn = Turn("assistant")
        return exchange

    def _split(self, turn: Turn) -> list[Turn]:
        can, pieces = self.abilities, [turn]
        if not can.call_style:
            return pieces
        if len(turn.calls) > 1 and not can.parallel_calls:  # they have no results
            pieces = [replace(turn, calls=turn.calls[:1])]
            pieces += [Turn("assistant", calls=[call]) for call in turn.calls[1:]]
        if turn.calls and turn.content.strip() and not can.text_beside_calls:
            pieces[:1] = [Turn("assistant", turn.content), replace(pieces[0], content="")]
        return pieces

    def _describe(self, turns: list[Turn], tools: list[ToolDefinition]) -> list[Turn]:
        listing = "\n".join(map(to_json, tools))
        example = self.calls.write([Call("NAME", {"ARGUMENT": "VALUE"}, "a" * 9)])
        text = f"You can use these tools:\n{listing}\n\nTo use one, write:\n{example}"
        first, *rest = turns
        if first.role in ("system", "developer"):
            return [replace(first, content=f"{first.content}\n\n{text}"), *rest]
        # Not in a system message of its own, which would displace the template's.
        if first.role == "user":
            return [replace(first, content=f"{text}\n\n{first.content}"), *rest]
        return [Turn("user", text), *turns]

    def _fit_systems(self, turns: list[Turn]) -> list[Turn]:
        can = self.abilities
        if not can.developer:
            turns = [replace(t, role="system") if t.role == "developer" else t for t in turns]
        takes_one = can.system and (can.system_before_results or turns[-1].role != "tool")
        if takes_one and can.many_systems:
            return turns
        leading = list(itertools.takewhile(lambda turn: turn.role == "system", turns))
        rest = turns[len(leading) :]
        rest = [replace(turn, role="user") if turn.role == "system" else turn for turn in rest]
        if not leading:
            return rest
        return [replace(_merged(leading), role="system" if takes_one else "user"), *rest]

    def _write_out(self, turn: Turn) -> Turn:
        """Into the content goes whatever the template would not write."""
        can, thought = self.abilities, self.thought
        if turn.calls and not can.call_style:
            content = "\n".join(filter(None, [turn.content, self.calls.write(turn.calls)]))
            turn = replace(turn, content=content, calls=[])
        elif thought and turn.reasoning and turn.content and not can.reasoning_field:
            turn = replace(
                turn, content=thought.answer_opener + turn.content + thought.answer_closer
            )
        if thought and turn.reasoning and not can.reasoning_field:
            return replace(turn, content=thought.write(turn.reasoning) + turn.content, reasoning="")
        return turn

    def _message(self, turn: Turn) -> Message:
        can = self.abilities

        def fit_id(given: str) -> str:
            fits = can.any_ids or (len(given) == 9 and given.isalnum())
            return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]

        message: Message = {"role": turn.role, "content": turn.content}
        if turn.role == "assistant":
            message |= self.blank_thought
        if turn.name:
            message["name"] = turn.name
        if turn.reasoning:
            message[can.reasoning_field or "reasoning_content"] = turn.reasoning
        if turn.role == "tool":
            message["tool_call_id"] = fit_id(turn.call_id)
        if turn.calls and can.call_style:
            calls = [replace(call, id=fit_id(call.id)) for call in turn.calls]
            message |= can.call_style.fields(turn.content, calls)
        return message


def _as_user(results: list[Turn]) -> Turn:
    texts = (f"<tool_response>\n{result.content}\n</tool_response>" for result in results)
    return Turn("user", "\n".join(texts))


def _merged(turns: list[Turn]) -> Turn:
    return replace(
        turns[0],
        content="\n\n".join(turn.content for turn in turns if turn.content),
        reasoning="\n\n".join(turn.reasoning for turn in turns if turn.reasoning),
    )


def _alternate(turns: list[Turn]) -> list[Turn]:
    """Users and the assistant speak by turns. Calls and their results go before an answer."""
    fitted: list[Turn] = []
    is_users_turn = True
    for (role, has_calls), group in itertools.groupby(turns, lambda t: (t.role, bool(t.calls))):
        if role not in ("user", "assistant"):
            fitted += group
            continue
        if is_users_turn != (role == "user"):  # an empty message may be refused
            fitted.append(Turn("user" if is_users_turn else "assistant", " "))
        is_users_turn = role == "assistant" and not has_calls
        if has_calls:
            fitted += group
        else:
            turn = _merged(list(group))
            fitted.append(replace(turn, content=turn.content or " ") if is_users_turn else turn)
    return fitted
