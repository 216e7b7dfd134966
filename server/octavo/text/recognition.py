"""Finds a template's reply format, by rendering sample replies and parsing them back."""

import itertools
import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from octavo.text import samples
from octavo.text.formats import (
    CALL_FORMATS,
    GEMMA_QUOTE,
    MARKER,
    THOUGHT_FORMATS,
    Call,
    CallFormat,
    ReplyFormat,
    Tags,
    ThoughtFormat,
)
from octavo.text.reply import ReplyOptions, ReplyParser
from octavo.text.samples import ANSWER, QUESTION, THOUGHT, Sampler
from octavo.text.stops import Stops, StopScanner

OWN = "the template's own"

_UNIT = re.compile(rf"{MARKER.pattern}|\s|<?[^\s<\[\]]+|.")
_SIMPLE = {"city": "Oslo", "days": 4217}
_SIMPLE_LITERAL = re.compile(r"""[{(]\s*["']?city\W+Oslo\W+days\W+4217\s*[})]""")
_HARD = {"city": ' <a> "é"\n\\b', "days": 4217, "extras": [True, {"unit": "7"}]}


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [unit for unit, _ in pairs]


def _shared_start(first: str, second: str) -> str:
    return "".join(_shared(_UNIT.findall(first), _UNIT.findall(second)))


def _shared_end(first: str, second: str) -> str:
    return "".join(_shared(_UNIT.findall(first)[::-1], _UNIT.findall(second)[::-1])[::-1])


class Recognizer:
    def __init__(self, sampler: Sampler, tokens: Collection[str], ends: Collection[str]) -> None:
        """`tokens` are the tokenizer's added ones, and `ends` those that end a reply."""
        self._sampler, self._tokens, self._ends = sampler, tokens, ends
        self._source = sampler.template.source
        self._prompt = sampler.render([samples.USER], is_open=True).rpartition(QUESTION)[2]
        self._turn_end = self._turn(sampler.answer()).partition(ANSWER)[2]
        self.thought = self._find_thought()
        self.written_calls = self._find_written_calls()

    @property
    def asked_calls(self) -> CallFormat | None:
        """For a template that tells the model how to call, and never writes a call itself."""
        hinted = (form for form in CALL_FORMATS if any(hint in self._source for hint in form.hints))
        return None if self._sampler.call_style else next(hinted, None)

    def _turn(self, message: dict[str, Any]) -> str:
        """All that the template writes after the question."""
        return self._sampler.render([samples.USER, message]).rpartition(QUESTION)[2]

    def _after_prompt(self, turn: str) -> str:
        return turn[len(_shared_start(turn, self._prompt)) :]

    def _find_thought(self) -> ThoughtFormat | None:
        sampler = self._sampler
        answer = self._turn(sampler.thinking(sampler.answer()))
        call = self._turn(sampler.thinking(sampler.calls([samples.call(0, _SIMPLE)])))
        before, shown, after = (answer if THOUGHT in answer else call).partition(THOUGHT)
        for place in self._source, self._tokens:
            for form in THOUGHT_FORMATS:
                is_around = before.rstrip().endswith(form.opener.strip())
                is_around &= after.lstrip().startswith(form.closer.strip())
                if form.sign in place and (is_around or not shown):
                    return form
        return self._infer_thought(before, answer, call) if shown else None

    def _infer_thought(self, before: str, answer: str, call: str) -> ThoughtFormat | None:
        to_answer = answer.partition(THOUGHT)[2].partition(ANSWER)[0]
        to_call = call.partition(THOUGHT)[2]
        if to_answer and to_call:
            closer = _shared_start(to_answer, to_call).rstrip(" ")
        else:
            closer = to_answer or "".join(MARKER.findall(to_call)[:1])
        opener = self._after_prompt(before)
        if not opener.strip():  # the prompt opens it, perhaps with words that history leaves out
            words = self._prompt.removeprefix(before)
            opener = "".join(MARKER.findall(before)[-1:]) if "<" in words or not words else words
        if not (opener.strip() and closer.strip()):
            return None
        form = ThoughtFormat(OWN, opener, closer)
        plain = self._after_prompt(self._turn(self._sampler.answer())).partition(ANSWER)[0]
        wrapper = to_answer.removeprefix(closer) if to_answer else plain
        if not wrapper.strip():
            return form
        end = self._turn_end.removesuffix(_shared_end(self._turn_end, call))
        return replace(form, answer_opener=wrapper, answer_closer=end.strip(), always_wraps=True)

    def _reply(self, calls: list[Call]) -> str:
        """What a model would write to make these calls."""
        turn = self._turn(self._sampler.calls(calls))
        reply = self._after_prompt(turn.removesuffix(_shared_end(turn, self._turn_end)))
        if self.thought:  # an empty one
            closer = self.thought.closer.strip()
            before, is_closed, after = reply.partition(closer)
            if is_closed and calls[0].name not in before:
                reply = after.lstrip("\n")
        for end in self._ends:
            reply = reply.partition(end)[0]
        return reply.rstrip()

    def _find_written_calls(self) -> CallFormat | None:
        if not self._sampler.call_style:
            return None
        count = 2 if self._sampler.writes_parallel_calls else 1
        simple = [samples.call(n, _SIMPLE) for n in range(count)]
        hard = [samples.call(n, _HARD) for n in range(count)]
        simple_reply, hard_reply = self._reply(simple), self._reply(hard)

        def reads(form: CallFormat) -> bool:
            # Some templates do not escape what they put between quotes. Their models do.
            is_lossy = form.arguments == "python" and str(_HARD["city"]) in hard_reply
            return self._reads(form, simple_reply, simple) and (
                is_lossy or self._reads(form, hard_reply, hard)
            )

        known = next((f for f in CALL_FORMATS if _could_be(f, simple_reply) and reads(f)), None)
        if known and (known.other_openers or simple_reply.startswith(known.write(simple))):
            return known
        # With the template's own white space, which a grammar will insist on.
        inferred = _infer_calls(simple_reply, simple)
        if not (inferred and reads(inferred)):
            return known
        return replace(inferred, name=known.name) if known else inferred

    def _reads(self, form: CallFormat, reply: str, calls: list[Call]) -> bool:
        tools = {call.name: samples.SCHEMA for call in calls}
        options = ReplyOptions(ReplyFormat(self.thought, form), tools=tools)
        parser = ReplyParser(options, StopScanner(Stops(()), include_stop=False))
        parser.feed(reply)
        parser.finish(is_cut=False)
        parts = parser.take()
        try:
            found = [(part.name, json.loads(part.arguments)) for part in parts.calls]
        except ValueError:
            return False
        is_all_read = not MARKER.sub("", parts.content).strip()
        return is_all_read and found == [(call.name, call.arguments) for call in calls]


def _could_be(form: CallFormat, reply: str) -> bool:
    return all(marker in reply for marker in MARKER.findall(form.opener))


def _infer_calls(reply: str, calls: list[Call]) -> CallFormat | None:
    """A format that is in no table, from what stands between the parts of sample calls."""
    for call in calls:
        reply = reply.replace(call.name, "$name").replace(call.id, "$id")
    reply = re.sub(r"\b[012]\b", "$index", reply)
    arguments: Any
    if literal := _SIMPLE_LITERAL.search(reply):
        text = literal[0]
        arguments = "python" if text[0] == "(" else "gemma" if GEMMA_QUOTE in text else "json"
        around = reply.split(text)
    elif tagged := re.search(r"(?s)city(.*?)Oslo(.*?)(<[^<]*(?:<\w*)?)days(.*?)4217", reply):
        after_key, end, before_key, after_other_key = tagged.groups()
        key, other_key = (f"{before_key}$key{text}" for text in (after_key, after_other_key))
        arguments = Tags(key, end, other_key if other_key != key else "")
        whole = (
            re.escape(before_key + tagged[0]) + f"(?:{re.escape(end)}|{re.escape(end.rstrip())})"
        )
        around = re.split(whole, reply)
    else:
        return None
    if len(around) != len(calls) + 1 or "$name" not in around[0]:
        return None
    first, *between, last = around
    head = _shared_end(first, between[0]) if between else first
    if not first.removesuffix(head).strip() and (marker := MARKER.match(head := head.lstrip("\n"))):
        head = head.removeprefix(marker[0])  # which then opens and separates calls
    call_object = re.search(r'\{[^{]*"\$name",[^{]*\Z', head)
    if call_object and "$name" not in head[: call_object.start()]:
        head = call_object[0]
    if "$name" not in head:
        return None
    opener, separator = first.removesuffix(head), "".join(between).removesuffix(head)
    tail = _shared_start(separator, last) if between else ""
    if head.startswith("{"):
        tail = last[: last.find("}") + 1]
    return CallFormat(
        OWN,
        opener.lstrip("\n"),
        head,
        tail,
        separator.removeprefix(tail) if between else None,
        last.removeprefix(tail),
        arguments,
    )
