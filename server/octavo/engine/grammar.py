"""Constrained output. The work is done in `grammar_process.py`, where it can hurt nothing."""

import collections
import copy
import itertools
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
import numpy as np
import numpy.typing as npt

from octavo.engine import grammar_process
from octavo.engine.grammar_process import LARGEST, START, Allowance, Operation, Reply
from octavo.protocol.messages import Constraint, Delta

Mask = npt.NDArray[np.int32]  # a bit for each token

_ORDINARY = Allowance(0.3, 64 << 20)  # a usual schema takes a few milliseconds
_TOTAL_BYTES = 1 << 30  # for all grammars in use
_REPLIES = msgspec.msgpack.Decoder(Reply)


class GrammarError(Exception):
    def delta(self, request_id: int) -> Delta:
        message = f"The output format cannot be enforced: {self}"
        return Delta(request_id, finish_reason="error", error=message, is_bad_request=True)


class GrammarTooCostly(GrammarError):
    def __init__(self) -> None:
        super().__init__("it takes too much time or memory.")


class _Process:
    """One compiled grammar, shared by the sequences that follow it. It ends with the last."""

    def __init__(self, end: socket.socket, mask_bytes: int, on_growth: Callable[[], None]) -> None:
        self.handles = itertools.count(START + 1)
        self.unsent = collections.deque[Operation]()  # they go with the next request for a mask
        self.memory_bytes, self.has_ended = 0, False
        self._connection, self._lock = Connection(end.detach()), threading.Lock()
        self._mask_bytes, self._on_growth = mask_bytes, on_growth

    def compile(self, constraint: Constraint, allowance: Allowance) -> None:
        self.first_mask = self._ask((constraint, allowance))

    def mask(self, handle: int) -> Mask:
        with self._lock:
            operations = [self.unsent.popleft() for _ in range(len(self.unsent))]
            memory_before = self.memory_bytes
            mask = self._ask([*operations, ("mask", handle, 0)])
        if self.memory_bytes > memory_before:
            self._on_growth()
        return mask

    def end(self) -> None:
        with self._lock:
            self._connection.close()
            self.has_ended = True

    def _ask(self, message: object) -> Mask:
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(message))
            reply = _REPLIES.decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            self.has_ended = True
            raise GrammarTooCostly from None
        if reply.error:
            raise GrammarError(reply.error)
        self.memory_bytes = reply.memory_bytes
        # A model may have more tokens than its tokenizer, or fewer.
        return np.frombuffer(bytearray(reply.mask.ljust(self._mask_bytes, b"\0")), np.int32)


class Grammar:
    """One request's place in its grammar. When that is complete, only an end token is allowed."""

    def __init__(self, process: _Process) -> None:
        self._process = process
        self._mask: Mask | None = process.first_mask
        self._copy_matcher(START)

    def allowed_tokens(self) -> Mask:
        """Raises GrammarError if the grammar cannot go on."""
        if self._mask is None:
            self._mask = self._process.mask(self._handle)
        return self._mask

    def fork(self) -> "Grammar":
        other = copy.copy(self)
        other._copy_matcher(self._handle)
        return other

    def accept(self, token: int) -> None:
        self._process.unsent.append(("accept", self._handle, token))
        self._mask = None

    def rollback(self, count: int) -> None:
        """Takes back the last tokens."""
        self._process.unsent.append(("rollback", self._handle, count))
        self._mask = None

    def _copy_matcher(self, source: int) -> None:
        self._handle, unsent = next(self._process.handles), self._process.unsent
        unsent.append(("copy", self._handle, source))
        weakref.finalize(self, unsent.append, ("drop", self._handle, 0))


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
        self._compiled = weakref.WeakValueDictionary[Constraint, _Process]()

    def compile(self, constraint: Constraint) -> Future[Grammar]:
        future = Future[Grammar]()
        with self._lock:
            if (process := self._compiled.get(constraint)) and not process.has_ended:
                future.set_result(Grammar(process))
            elif constraint in self._waiting:
                self._waiting[constraint].append(future)
            else:
                self._waiting[constraint] = [future]
                self._queues[_ORDINARY].submit(self._attempt, constraint, _ORDINARY)
        return future

    def start(self) -> None:
        """Indexes the vocabulary in the background, unless that has been done."""
        if self._parent and self._parent.poll() is None:
            return
        self._to_parent, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", grammar_process.__name__, *self._arguments]
            self._parent = subprocess.Popen(command, stdin=theirs.fileno())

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
                self._compiled[constraint] = outcome
        self._bound_memory()
        for future in filter(Future.set_running_or_notify_cancel, futures):
            if isinstance(outcome, _Process):
                future.set_result(Grammar(outcome))
            else:
                future.set_exception(outcome)

    def _bound_memory(self) -> None:
        with self._lock:
            live = [process for process in self._compiled.values() if not process.has_ended]
        if sum(process.memory_bytes for process in live) > _TOTAL_BYTES:
            max(live, key=lambda process: process.memory_bytes).end()
