"""Where llguidance runs: a process for each grammar, which the kernel ends if it takes too much.

llguidance is native code that cannot be interrupted. A short grammar can make it recurse, allocate
or loop without end, while compiling or at any later token. So this program indexes the vocabulary
once, and then forks for each socket that it is sent. `grammar.py` holds the other ends.
"""

import contextlib
import functools
import os
import re
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

import msgspec
import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from octavo.protocol.constraints import grammar_source
from octavo.protocol.messages import Constraint

START = 0  # the matcher that has accepted nothing, from which requests' own are copied

# An operation, the matcher that it applies to, and a source matcher, a token or a count.
Operation = tuple[Literal["copy", "accept", "rollback", "drop", "mask"], int, int]


class Allowance(msgspec.Struct, frozen=True):
    """For compiling. Time is CPU time, so a busy machine refuses nothing more than an idle one."""

    seconds: float
    memory_bytes: int


class Result(msgspec.Struct, array_like=True):
    mask: bytes
    error: str


class Reply(msgspec.Struct, array_like=True):
    results: list[Result]
    memory_bytes: int  # what the process has added to its parent's


LARGEST = Allowance(5, 512 << 20)

# Each mask earns a grammar some time, of which it may save a little.
_MASK_S, _SAVED_S = 0.02, 0.25
_SLOW_MASK_S, _SLOW_NICENESS = 0.005, 10  # a slow grammar then gives way to the model
_STACK_BYTES = 96 << 20  # llguidance recurses along chains of rules
# Time and memory are what we limit. llguidance's own counts would refuse a long list of choices.
_COUNTS = LLParserLimits(
    max_items_in_row=100_000,
    initial_lexer_fuel=1_000_000_000,
    step_lexer_fuel=100_000_000,
    step_max_items=10_000_000,
    verbose_errors=False,
)
_INTERNALS = re.compile(
    r"^ +.*|json-schema:\S*|<non-verbose/>|(:\s+\((And|Or|\w*Regex) |<backtrace>)(?s:.*)",
    re.MULTILINE,
)
_PLACE_OF_SCHEMA = re.compile(r"^at \d+\(\d+\): failed to compile JSON schema: ")


def _limit(kind: int, most: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def _data_bytes() -> int:
    """What RLIMIT_DATA counts."""
    memory = psutil.Process().memory_info()
    return int(memory.data if psutil.LINUX else memory.vms)


def _cause(error: str) -> str:
    """Without quotations from the grammar, which may be ours and not the user's."""
    return " ".join(_INTERNALS.sub("", _PLACE_OF_SCHEMA.sub("", error)).split())[:500]


def _result(matcher: LLMatcher) -> Result:
    return Result(matcher.compute_bitmask(), _cause(matcher.get_error()))


def _earn_time() -> None:
    left_s, _ = signal.getitimer(signal.ITIMER_PROF)
    signal.setitimer(signal.ITIMER_PROF, min(_SAVED_S, left_s + _MASK_S))


def _give_way() -> None:
    os.nice(max(0, _SLOW_NICENESS - os.nice(0)))


def _follow(connection: Connection, tokenizer: Callable[[], LLTokenizer]) -> None:
    """Compiles a grammar, and then answers each list of operations with its masks."""
    constraint, allowance = msgspec.msgpack.decode(
        connection.recv_bytes(), type=tuple[Constraint, Allowance]
    )
    inherited_data, inherited_peak = _data_bytes(), _peak_bytes()

    def reply(results: list[Result]) -> None:
        added = _peak_bytes() - inherited_peak
        connection.send_bytes(msgspec.msgpack.encode(Reply(results, added)))

    _limit(resource.RLIMIT_DATA, inherited_data + allowance.memory_bytes)
    signal.setitimer(signal.ITIMER_PROF, allowance.seconds)  # its signal ends the process
    try:
        start = LLMatcher(tokenizer(), grammar_source(constraint), log_level=0, limits=_COUNTS)
    except ValueError as error:
        return reply([Result(b"", _cause(str(error)))])
    reply([_result(start)])
    if start.is_error():
        return None

    _limit(resource.RLIMIT_DATA, inherited_data + LARGEST.memory_bytes)
    signal.setitimer(signal.ITIMER_PROF, _SAVED_S)
    matchers, decoder = {START: start}, msgspec.msgpack.Decoder(list[Operation])
    while True:
        operations, results = decoder.decode(connection.recv_bytes()), []
        started = time.process_time()
        for operation in operations:
            match operation:
                case "copy", handle, source:
                    matchers[handle] = matchers[source].deep_copy()
                case "accept", handle, token:
                    matchers[handle].consume_token(token)
                case "rollback", handle, count:
                    matchers[handle].rollback(count)
                case "drop", handle, _:
                    del matchers[handle]
                case "mask", handle, _:
                    results.append(_result(matchers[handle]))
                    _earn_time()
        reply(results)
        if time.process_time() - started > _SLOW_MASK_S * len(results):
            _give_way()


def main() -> None:
    tokenizer_file, *eos_token_ids = sys.argv[1:]
    # The worker says when to stop, by closing its sockets. Children need no waiting for.
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGCHLD:
        signal.signal(number, signal.SIG_IGN)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK_BYTES)
    with contextlib.suppress(OSError):  # if memory runs out, these go before the model does
        Path("/proc/self/oom_score_adj").write_text("1000")
    # Rust's last words would alarm whoever reads the log. Python's tracebacks still go there.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    @functools.cache
    def tokenizer() -> LLTokenizer:
        return LLTokenizer(tokenizer_file, eos_token=list(map(int, eos_token_ids)) or None)

    with contextlib.suppress(ValueError):  # each child then says what is wrong with it
        tokenizer()
    requests = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if os.fork() == 0:
                requests.close()
                with contextlib.suppress(EOFError, ConnectionError, MemoryError):
                    _follow(connection, tokenizer)
                os._exit(0)


if __name__ == "__main__":
    main()
