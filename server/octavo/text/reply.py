"""Splits a chat reply, as it arrives, into reasoning, content and tool calls."""

import functools
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

import regex

from octavo.protocol.schemas import Schema
from octavo.text.arguments import SPACE, SPACE_OR_COMMA, TagReader, as_json, read_key, read_value
from octavo.text.cursor import GAP, NEVER, Cursor, Match, Pattern, Reading, Sink, loosely, parts_of
from octavo.text.formats import MARKER, CallFormat, Phase, ReplyFormat, Tags, ThoughtFormat
from octavo.text.stops import StopScanner

_NAME_KEYS = '"name"', '"tool_name"'
_ARGUMENT_KEYS = '"arguments"', '"parameters"', '"args"'
_IDLE_KEYS = '"id"', '"tool_call_id"', '"type"'
_GAP = regex.compile(GAP)
_UNPACKING = regex.compile(r"\(\*\*")


@dataclass
class CallPart:
    """A call's first part has its id and name."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


@dataclass
class Parts:
    """A call's part that has no id comes before all the rest."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


@dataclass(frozen=True)
class ReplyOptions:
    format: ReplyFormat
    phase: Phase = "start"
    tools: Mapping[str, Schema] = field(default_factory=dict)
    parallel_calls: bool = True
    is_prefilled: bool = False
    is_exact: bool = False  # the answer follows the user's grammar, so none of it is trimmed
    drops_space: bool = False  # SentencePiece puts one before the first word

    def __post_init__(self) -> None:
        _patterns(self.format)  # compiled here, off the event loop


class _ThoughtPatterns:
    def __init__(self, form: ThoughtFormat | None) -> None:
        opener = closer = answer_opener = answer_end = NEVER
        if form:
            opener, closer = loosely(form.opener, *form.other_openers), loosely(form.closer)
            if form.answer_opener:
                answer_opener = loosely(form.answer_opener, *form.other_answer_openers)
            answer_end = closer if form.is_message else NEVER
            if form.answer_closer:
                answer_end += rf"|{loosely(form.answer_closer)}{GAP}\Z"
        self.opener, self.closer, self.answer_opener, self.answer_end = map(
            regex.compile, (opener, closer, answer_opener, answer_end)
        )


class _CallPatterns:
    def __init__(self, form: CallFormat) -> None:
        def opening(openers: list[str]) -> str:
            if form.is_object:  # with or without a list around the calls
                marks = loosely(*(opener.rstrip("[ \n") for opener in openers))
                return rf"{marks}(?:{GAP}\[)?{GAP}\{{"
            heads = form.head, *form.other_heads
            return loosely(*(opener + head for opener in openers for head in heads))

        def any_parts(text: str) -> str:
            return "".join(f"(?:{GAP}{part})?" for part in parts_of(text))

        openers = [form.opener, *form.other_openers]
        self.first = regex.compile(opening(openers))
        self.after_text = regex.compile(opening(list(filter(form.is_unmistakable, openers))))
        following = NEVER if form.separator is None else GAP + opening([form.separator])
        closer = any_parts(form.closer)
        if form.is_object:
            following += r"|[\s,;]{0,64}\{"
            closer = r"[\s\]}]{0,64}" + closer + any_parts("</tool_call>")
        self.following, self.closer = regex.compile(following), regex.compile(closer)
        self.tail = regex.compile(any_parts("" if form.is_object else form.tail))
        ends = (MARKER.search(text) for text in (form.tail, form.separator or "", form.closer))
        end = loosely(*{found[0] for found in ends if found})
        self.end = regex.compile(end)
        self.tags = TagReader.of(form.arguments, end) if isinstance(form.arguments, Tags) else None
        start = rf"{self.tags.key.pattern}|{end}" if self.tags else r"\("
        self.arguments = regex.compile(rf"\{{|{start}")


@functools.cache
def _patterns(form: ReplyFormat) -> tuple[_ThoughtPatterns, _CallPatterns | None, list[Pattern]]:
    """The last are what interrupts an answer: its own end, a call, or either."""
    thought = _ThoughtPatterns(form.thought)
    calls = _CallPatterns(form.calls) if form.calls else None
    end, call = thought.answer_end.pattern, calls.after_text.pattern if calls else NEVER
    return thought, calls, [regex.compile(text) for text in (NEVER, end, call, f"{end}|{call}")]


class _Trimmer:
    """Holds white space until more text comes, so that what only surrounds markers is dropped."""

    def __init__(self, sink: Sink) -> None:
        self.space: list[str] = []
        self._sink = sink

    def add(self, text: str) -> None:
        if kept := text.rstrip():
            self._sink("".join(self.space) + kept)
            self.space.clear()
        self.space.append(text[len(kept) :])


class ReplyParser:
    """Stop strings count only in the content. A call stays text unless it names a tool."""

    def __init__(self, options: ReplyOptions, stops: StopScanner) -> None:
        self.calls = 0  # how many have begun
        self.is_thinking = self.is_done = False
        self._options, self._stops, self._cursor = options, stops, Cursor()
        self._thought, self._call, self._breaks = _patterns(options.format)
        thought = options.format.thought
        self._wraps = bool(thought and (thought.always_wraps or options.phase != "start"))
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._arguments: list[str] = []  # of the last call
        self._parts: list[CallPart] = []
        self._has_content = False
        self._trimmed = _Trimmer(self._content.append)
        self._show = self._trimmed.add if self._call else self._content.append
        self._reading = self._read()
        next(self._reading, None)

    @property
    def is_within_marker(self) -> bool:
        return self._cursor.has_unread

    def feed(self, text: str, is_hidden: bool = False) -> None:
        if not is_hidden:
            self._cursor.add(text)
            next(self._reading, None)
        elif not self.is_thinking:
            self._show(self._stops.feed(text, is_hidden=True))

    def finish(self, is_cut: bool) -> None:
        self._cursor.is_final, self._cursor.is_cut = True, is_cut
        next(self._reading, None)
        self._show(self._stops.flush())
        if not self.calls:
            self._content += self._trimmed.space

    def take(self) -> Parts:
        """What has become certain since the last time."""
        self._gather_arguments()
        parts = Parts("".join(self._reasoning), "".join(self._content), self._parts)
        self._reasoning.clear()
        self._content.clear()
        self._parts = []
        return parts

    def _gather_arguments(self) -> None:
        if text := "".join(self._arguments):
            if not self._parts:
                self._parts.append(CallPart(self.calls - 1, ""))
            self._parts[-1].arguments += text
        self._arguments.clear()

    def _say(self, text: str) -> None:
        self._has_content = self._has_content or bool(text)
        self._show(self._stops.feed(text))

    def _read(self) -> Reading[None]:
        cursor, options, thought = self._cursor, self._options, self._thought
        keeps_space = options.phase == "start" or options.is_exact
        if options.phase == "thought":
            yield from self._read_thought(options.is_prefilled)
            keeps_space = False
        elif options.phase == "answer":
            yield from self._read_answer()
        elif options.drops_space and (yield from cursor.next_character()) == " ":
            cursor.take(1)
        if not (options.format.thought or self._call):
            yield from self._read_answer()
        while (yield from cursor.next_character()) and not (self.is_done or self._stops.found):
            gap = yield from cursor.match(_GAP)
            space = gap[0] if gap else ""
            if self._call and (found := (yield from cursor.peek(self._call.first))):
                if not (yield from self._read_calls(found, space * keeps_space)):
                    yield from self._read_answer()
            elif (yield from cursor.match(thought.opener)):
                yield from self._read_thought(is_prefilled=False)
            else:
                is_wrapped = self._wraps and (yield from cursor.match(thought.answer_opener))
                follows_text = self._has_content and cursor.has_unread
                if not is_wrapped and (keeps_space or follows_text):
                    self._say(space)
                yield from self._read_answer()
            keeps_space = False

    def _read_thought(self, is_prefilled: bool) -> Reading[None]:
        self.is_thinking = self._wraps = True
        if not is_prefilled:
            yield from self._cursor.run(SPACE)
        yield from self._cursor.until(self._thought.closer, _Trimmer(self._reasoning.append).add)
        yield from self._cursor.match(self._thought.closer)
        self.is_thinking = False

    def _read_answer(self) -> Reading[None]:
        """Up to its end, or to the end of some calls."""
        cursor, may_call = self._cursor, bool(self._call) and not self._options.is_exact
        while found := (
            yield from cursor.until(self._breaks[self._wraps + 2 * may_call], self._say)
        ):
            if (yield from cursor.match(self._thought.answer_end)):
                return
            if (yield from self._read_calls(found)):
                return

    def _read_calls(self, found: Match, space: str = "") -> Reading[bool]:
        """From the match of a call's opening. False if that was no call, and became content."""
        cursor, patterns = self._cursor, self._call
        assert patterns and self._options.format.calls
        is_object = self._options.format.calls.is_object
        while found:
            cursor.record = record = [space]
            cursor.take(len(found[0]))
            is_call = yield from (
                self._read_object(patterns)
                if is_object
                else self._read_call(found["name"], patterns)
            )
            cursor.record, space = None, ""
            if not is_call:
                text = "".join(record)
                is_cut_off = cursor.is_cut and not cursor.has_unread and MARKER.match(text.lstrip())
                if not (is_cut_off or self.is_done):
                    self._say(text)
                return self.is_done
            yield from cursor.match(patterns.tail)
            found = yield from cursor.peek(patterns.following)
        yield from cursor.match(patterns.closer)
        return True

    def _begin_call(self, name: str) -> bool:
        if name not in self._options.tools or self._stops.found:
            return False
        if self.calls and not self._options.parallel_calls:
            self.is_done = True
            return False
        self._cursor.record = None
        self._show(self._stops.flush())
        self._gather_arguments()
        # Mistral's templates insist on ids of nine letters and digits.
        self._parts.append(CallPart(self.calls, "", secrets.token_hex(5)[:9], name))
        self.calls += 1
        return True

    def _read_call(self, name: str, patterns: _CallPatterns) -> Reading[bool]:
        cursor = self._cursor
        yield from cursor.run(SPACE)
        if not ((yield from cursor.peek(patterns.arguments)) and self._begin_call(name)):
            return False
        if patterns.tags and (yield from cursor.next_character()) != "{":
            yield from patterns.tags.read(cursor, self._arguments.append, self._options.tools[name])
        elif (yield from cursor.match(_UNPACKING)):
            yield from self._read_arguments(patterns)
            if (yield from cursor.next_character()) == ")":
                cursor.take(1)
        else:
            yield from self._read_arguments(patterns)
        return True

    def _read_arguments(self, patterns: _CallPatterns) -> Reading[None]:
        """After a fault the rest is passed on as it is, for the client to refuse."""
        emit = self._arguments.append
        if not (yield from read_value(self._cursor, emit, patterns.end, is_call=True)):
            yield from self._cursor.until(patterns.end, emit)

    def _read_object(self, patterns: _CallPatterns) -> Reading[bool]:
        """After a call's opening brace. Its arguments stream if its name comes first."""
        cursor, name, arguments, has_begun = self._cursor, "", "{}", False
        while True:
            yield from cursor.run(SPACE_OR_COMMA)
            if (last := (yield from cursor.next_character())) in ("}", "]", "<", ""):
                break
            pieces: list[str] = []
            is_key = yield from read_key(cursor, pieces.append)
            key, pieces = "".join(pieces), []
            if not is_key or key not in (*_NAME_KEYS, *_ARGUMENT_KEYS, *_IDLE_KEYS):
                return has_begun
            is_next = key in _ARGUMENT_KEYS and (yield from cursor.next_character()) == "{"
            if is_next and name and not has_begun:
                if not (has_begun := self._begin_call(name)):
                    return False
                yield from self._read_arguments(patterns)
            elif not (yield from read_value(cursor, pieces.append)):
                return has_begun
            elif key in _NAME_KEYS:
                name = "".join(pieces).strip('"')
            elif key in _ARGUMENT_KEYS:
                arguments = _as_object("".join(pieces))
        cursor.take(last == "}")
        if has_begun:
            return True
        if not arguments or (not last and cursor.is_cut) or not self._begin_call(name):
            return False
        self._arguments.append(arguments)
        return True


def _as_object(value: str) -> str:
    """Arguments may be null, or an object within a string. Empty if they are anything else."""
    if value.startswith('"'):
        value = as_json(json.loads(value) or "{}") or ""
        value = value.encode(errors="replace").decode()  # an escape can make half a character
    return "{}" if value == "null" else value if value.startswith("{") else ""
