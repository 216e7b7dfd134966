"""What the gateway and the worker say to each other: token ids in, token deltas out."""

import struct
from typing import Literal

import msgspec
from msgspec import Struct

FinishReason = Literal["stop", "length", "error"]
Task = Literal["generate", "embed", "rerank"]


class Constraint(Struct, frozen=True):
    kind: Literal["json_schema", "regex", "grammar"]
    source: str
    param: str = ""  # the request's field that it came from
    frame: str = ""  # a Lark grammar for the whole reply, in which this one is the rule `answer`


class Sampling(Struct, frozen=True, omit_defaults=True):
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # zero means all
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: frozenset[int] = frozenset()  # with the model's own, unless they are ignored
    logprobs: int | None = None  # how many alternatives to report beside each token
    with_prompt_logprobs: bool = False
    constraint: Constraint | None = None


class Request(Struct, tag=True):
    id: int
    prompt: list[int]
    sampling: Sampling
    cache_salt: str = ""


class Text(Struct, array_like=True):
    token_ids: list[int]
    second_tokens: int = 0  # how many at the end have the second token type, as a document does
    unpooled: int = 0  # how many at the start are a prompt that pooling leaves out


class PoolingRequest(Struct, tag=True):
    """For an embedding or rerank model, which answers with one delta."""

    id: int
    texts: list[Text]


class Abort(Struct, tag=True):
    id: int


class Stop(Struct, tag=True):
    """Shut the engine down and exit."""


class Logprobs(Struct, array_like=True):
    """A token's log-probability and the best alternatives, before any sampling setting applies."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class Delta(Struct, omit_defaults=True):
    """News of one request. The last one has a `finish_reason`."""

    id: int
    token_ids: list[int] = []
    logprobs: list[Logprobs] = []
    prompt_logprobs: list[Logprobs] = []  # continues from the prompt's second token
    cached_tokens: int = 0
    vectors: bytes = b""  # float32 [texts, size]
    finish_reason: FinishReason | None = None
    error: str = ""
    is_bad_request: bool = False  # the error lies in what was asked


class Stats(Struct):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    # Counts since the last report.
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class Report(Struct, tag=True):
    """One step. It is sent even when empty, to show progress."""

    deltas: list[Delta]
    stats: Stats


class Capacity(Struct, frozen=True):
    max_model_len: int
    block_tokens: int
    block_count: int
    vector_size: int = 0  # of an embedding or rerank model


class Ready(Struct, tag=True):
    description_dir: str
    capacity: Capacity
    backend: str
    weights: str
    kv_cache_dtype: str
    stall_timeout: float
    settings: bytes = b""  # pickled, with the models that they led to: for the next worker
    task: Task = "generate"


class Planned(Struct, tag=True):
    """From a worker that was given several models, and loads none."""

    settings: bytes  # pickled: each model's, with its share of the memory


class Failed(Struct, tag=True):
    """The worker cannot start, and trying again will not help."""

    reason: str


Command = Request | PoolingRequest | Abort | Stop
Event = Ready | Planned | Failed | Report

SHUTDOWN_TIMEOUT_S = 60  # for an engine, after Stop or the loss of the gateway

HEADER = struct.Struct("<I")  # each message's length goes before it
COMMANDS = msgspec.msgpack.Decoder(Command)
EVENTS = msgspec.msgpack.Decoder(Event)


def frame(message: Command | Event) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
