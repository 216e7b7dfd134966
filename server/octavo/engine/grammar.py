"""Constrained output. The work is done in `grammar_process.py`, where it can hurt nothing."""

import collections
import contextlib
import copy
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
import numpy as np
import numpy.typing as npt

from octavo.engine import grammar_process
from octavo.engine.grammar_process import LARGEST, START, Allowance, Operation, Reply, Result
from octavo.protocol.messages import Constraint, Delta

Mask = npt.NDArray[np.int32]  # a bit for each token

MASK_WAIT_S = 0.05  # the longest that a step waits for grammars, before it goes on without them

_LATE_WAIT_S = 0.002  # or an engine with nothing else to do would spin
_ORDINARY = Allowance(0.3, 64 << 20)  # a usual schema takes a few milliseconds
_USUAL_BYTES = 8 << 20  # a process for a usual schema takes less
_TOTAL_BYTES = 1 << 30  # beyond the usual, for all grammars in use
_MOST_FOLLOWERS = 8  # of a process, which computes their masks one after another
_REPLIES = msgspec.msgpack.Decoder(Reply)


class GrammarError(Exception):
    def delta(self, request_id: int) -> Delta:
        message = f"The output format cannot be enforced: {self}"
        return Delta(request_id, finish_reason="error", error=message, is_bad_request=True)


class GrammarTooCostly(GrammarError):
    def __init__(self) -> None:
        super().__init__("it takes too much time or memory.")


@dataclass
class _Answer:
    """To a request for a mask."""

    is_in: bool = False
    result: Result | None = None  # `None` if the process has ended


class _Process:
    """One compiled grammar, shared by sequences that follow it. It ends with the last.

    It is sent a message only when it has replied to the one before, so neither side can block
    while writing to the other.
    """

    def __init__(self, end: socket.socket, mask_bytes: int, on_growth: Callable[[], None]) -> None:
        self.handles = itertools.count(START + 1)
        self.unsent = collections.deque[Operation]()  # they go with the next request for masks
        self.mask_bytes, self.memory_bytes, self.has_ended = mask_bytes, 0, False
        self.awaited: list[_Answer] = []
        self.followers, self._is_costly = weakref.WeakSet[Grammar](), False
        self.lock = threading.Lock()  # for a request and its reply, where threads share a process
        self._connection, self._on_growth = Connection(end.detach()), on_growth

    @property
    def is_full(self) -> bool:
        """A costly grammar is never compiled twice."""
        return not self._is_costly and len(self.followers) >= _MOST_FOLLOWERS

    def compile(self, constraint: Constraint, allowance: Allowance) -> None:
        (self.first_answer,) = self._send((constraint, allowance), 1)
        self.receive()
        self.mask_of(self.first_answer)
        self._is_costly = allowance != _ORDINARY or self.memory_bytes > 0

    def request_masks(self, handles: list[int]) -> list[_Answer]:
        self.receive()
        operations = [self.unsent.popleft() for _ in range(len(self.unsent))]
        return self._send(operations + [("mask", handle, 0) for handle in handles], len(handles))

    def receive(self, timeout_s: float | None = None) -> None:
        """Fills in the awaited answers, unless the time runs out first."""
        if not self.awaited:
            return
        try:
            if timeout_s is not None and not self._connection.poll(max(0, timeout_s)):
                return
            reply = _REPLIES.decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            reply, self.has_ended = Reply([], 0), True
        for answer, result in itertools.zip_longest(self.awaited, reply.results):
            answer.is_in, answer.result = True, result
        self.awaited = []
        before, self.memory_bytes = self.memory_bytes, max(0, reply.memory_bytes - _USUAL_BYTES)
        if self.memory_bytes > before:
            self._on_growth()

    def mask_of(self, answer: _Answer) -> Mask:
        if not answer.result:
            raise GrammarTooCostly
        if answer.result.error:
            raise GrammarError(answer.result.error)
        # A model may have more tokens than its tokenizer, or fewer.
        return np.frombuffer(bytearray(answer.result.mask.ljust(self.mask_bytes, b"\0")), np.int32)

    def end(self) -> None:
        """From any thread: shutting a socket down, unlike closing it, is safe during a read."""
        self.has_ended = True
        with socket.socket(fileno=os.dup(self._connection.fileno())) as same:
            same.shutdown(socket.SHUT_RDWR)

    def _send(self, message: object, masks: int) -> list[_Answer]:
        with contextlib.suppress(OSError):  # `receive` then finds that it has ended
            self._connection.send_bytes(msgspec.msgpack.encode(message))
        self.awaited = [_Answer() for _ in range(masks)]
        return self.awaited


class Grammar:
    """One request's place in its grammar. When that is complete, only an end token is allowed."""

    def __init__(self, process: _Process) -> None:
        self._process = process
        process.followers.add(self)
        self._answer: _Answer | None = process.first_answer
        self._copy_matcher(START)

    @staticmethod
    def prepare(grammars: Iterable["Grammar"]) -> None:
        """Has their next masks computed side by side. Those that are late are left unready."""
        unready = collections.defaultdict[_Process, list[Grammar]](list)
        for grammar in grammars:
            if not grammar.is_ready:
                unready[grammar._process].append(grammar)
        started, waits_s = time.monotonic(), dict.fromkeys(unready, _LATE_WAIT_S)
        for process, its in unready.items():
            if not process.awaited:
                answers = process.request_masks([grammar._handle for grammar in its])
                for grammar, answer in zip(its, answers, strict=True):
                    grammar._answer = answer
                waits_s[process] = MASK_WAIT_S
        for process, wait_s in waits_s.items():
            process.receive(started + wait_s - time.monotonic())

    @property
    def is_ready(self) -> bool:
        """Whether `allowed_tokens` would return at once."""
        return bool(self._answer and self._answer.is_in)

    def allowed_tokens(self) -> Mask:
        """Raises GrammarError if the grammar cannot go on."""
        process = self._process
        with process.lock:
            if not self._answer:
                (self._answer,) = process.request_masks([self._handle])
            if not self._answer.is_in:
                process.receive()
        return process.mask_of(self._answer)

    def fork(self) -> "Grammar":
        other = copy.copy(self)
        other._copy_matcher(self._handle)
        return other

    def accept(self, token: int) -> None:
        self._process.unsent.append(("accept", self._handle, token))
        self._answer = None

    def rollback(self, count: int) -> None:
        """Takes back the last tokens."""
        self._process.unsent.append(("rollback", self._handle, count))
        self._answer = None

    def _copy_matcher(self, source: int) -> None:
        self._handle, unsent = next(self._process.handles), self._process.unsent
        unsent.append(("copy", self._handle, source))
        weakref.finalize(self, unsent.append, ("drop", self._handle, 0))


def _fulfil(future: Future[Grammar], outcome: _Process | Exception) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(outcome, _Process):
        future.set_result(Grammar(outcome))
    else:
        future.set_exception(outcome)


class GrammarCompiler:
    """Compiles beside the step loop. Nothing starts until the first grammar comes.

    A grammar that overruns a small allowance starts again in a queue of its own, so that ordinary
    ones never wait long behind it.
    """

    def __init__(self, tokenizer_file: Path, vocab_size: int, eos_token_ids: list[int]) -> None:
        self.mask_words, self.eos_token_ids = -(-vocab_size // 32), eos_token_ids
        self._arguments = [str(tokenizer_file.absolute()), *map(str, eos_token_ids)]
        self._queues = {
            _ORDINARY: ThreadPoolExecutor(2, "grammar"),
            LARGEST: ThreadPoolExecutor(1, "large-grammar"),
        }
        self._lock = threading.Lock()
        self._parent: subprocess.Popen[bytes] | None = None
        self._waiting: dict[Constraint, list[Future[Grammar]]] = {}
        self._newest = weakref.WeakValueDictionary[Constraint, _Process]()
        self._processes = weakref.WeakSet[_Process]()

    def compile(self, constraint: Constraint) -> Future[Grammar]:
        self._place(constraint, future := Future[Grammar]())
        return future

    def start(self) -> None:
        """Indexes the vocabulary in the background, unless that has been done."""
        if self._parent and self._parent.poll() is None:
            return
        self._to_parent, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", grammar_process.__name__, *self._arguments]
            self._parent = subprocess.Popen(command, stdin=theirs.fileno())

    def _place(self, constraint: Constraint, future: Future[Grammar]) -> None:
        with self._lock:
            process = self._newest.get(constraint)
            if process and not process.has_ended and not process.is_full:
                _fulfil(future, process)
            elif constraint in self._waiting:
                self._waiting[constraint].append(future)
            else:
                self._waiting[constraint] = [future]
                self._queues[_ORDINARY].submit(self._attempt, constraint, _ORDINARY)

    def _attempt(self, constraint: Constraint, allowance: Allowance) -> None:
        with self._lock:
            if all(future.cancelled() for future in self._waiting[constraint]):
                del self._waiting[constraint]
                return
        try:
            process = self._fork()
            process.compile(constraint, allowance)
        except Exception as error:
            if isinstance(error, GrammarTooCostly) and allowance != LARGEST:
                self._queues[LARGEST].submit(self._attempt, constraint, LARGEST)
            else:
                self._settle(constraint, error)
        else:
            self._settle(constraint, process)

    def _fork(self) -> _Process:
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            self.start()
            socket.send_fds(self._to_parent, [b"."], [theirs.fileno()])
        return _Process(ours, self.mask_words * 4, self._bound_memory)

    def _settle(self, constraint: Constraint, outcome: _Process | Exception) -> None:
        with self._lock:
            futures = self._waiting.pop(constraint)
            if isinstance(outcome, _Process):
                self._newest[constraint] = outcome
                self._processes.add(outcome)
        self._bound_memory()
        for future in futures:
            if isinstance(outcome, _Process) and outcome.is_full:
                self._place(constraint, future)
            else:
                _fulfil(future, outcome)

    def _bound_memory(self) -> None:
        with self._lock:
            live = [process for process in self._processes if not process.has_ended]
        if sum(process.memory_bytes for process in live) > _TOTAL_BYTES:
            max(live, key=lambda process: process.memory_bytes).end()
