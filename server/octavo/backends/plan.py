"""What a back end decides before it loads any weights, and the rules that back ends share."""

from dataclasses import dataclass

from pydantic import ByteSize

from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError

_WORKING_BYTES = 600 << 20  # both processes, apart from weights and cache
_USUAL_CACHE_BYTES = 4 << 30
_CONTEXT_IF_UNSTATED = 2048


@dataclass
class Plan:
    weights: str
    kv_cache_dtype: str
    reasons: dict[str, str]  # for people: each decision, and why


@dataclass(frozen=True)
class Resources:
    block_count: int
    max_model_len: int
    reasons: dict[str, str]


def size_text(size: float) -> str:
    return ByteSize(int(size)).human_readable(separator=" ")


def wanted_context(settings: Settings, context_tokens: int | None) -> int:
    wanted = settings.max_model_len or context_tokens or _CONTEXT_IF_UNSTATED
    if context_tokens and wanted > context_tokens:
        raise OctavoError(
            f"--max-model-len {wanted} is past the model's context of {context_tokens}."
        )
    return wanted


def plan_resources(
    settings: Settings,
    host: Host,
    *,
    threads: int,
    context_tokens: int | None,
    weight_bytes: int,
    token_bytes: int,
    block_tokens: int,
    block_count: int | None = None,
) -> Resources:
    """Cache size and context on this host's memory. A draft model is told its `block_count`."""
    wanted = wanted_context(settings, context_tokens)

    block_bytes = block_tokens * token_bytes
    context_bytes = -(-wanted // block_tokens) * block_bytes
    room = host.memory_bytes - weight_bytes - _WORKING_BYTES
    memory = f"{size_text(host.memory_bytes)} ({host.memory_reason})"
    size = block_count * block_bytes if block_count else settings.kv_cache_size
    if room < (size or block_bytes):
        cache = (
            f", {'a cache of' if block_count else '--kv-cache-size'} {size_text(size)}"
            if size
            else ""
        )
        raise OctavoError(
            f"Too little memory: {memory} cannot hold {size_text(weight_bytes)} of weights{cache} "
            f"and {size_text(_WORKING_BYTES)} to work in."
        )
    usual = min(_USUAL_CACHE_BYTES, room // 2, settings.max_num_seqs * context_bytes)
    cache_bytes = size or max(usual, min(context_bytes, room))

    capacity = cache_bytes // block_bytes * block_tokens
    context = "from --max-model-len" if settings.max_model_len else "the model's context"
    if capacity < wanted:
        remedy = f"--kv-cache-size {-(-context_bytes >> 20)}MiB"
        if settings.max_model_len or not capacity:
            raise OctavoError(
                f"A cache of {size_text(cache_bytes)} holds {capacity} tokens, not {wanted}. "
                f"Set {remedy}, or lower --max-model-len."
            )
        context = f"all that the cache holds; the model's {wanted} would need {remedy}"
    max_model_len = min(wanted, capacity)
    origin = "from --kv-cache-size" if settings.kv_cache_size else f"chosen to fit {memory}"
    nodes = f"; {host.numa_nodes} NUMA node{'s: run a replica on each' * (host.numa_nodes > 1)}"
    cores = "from --threads" if settings.threads else host.cores_reason
    reasons = {
        "Threads": f"{threads} ({cores}{nodes})",
        "Weights' memory": size_text(weight_bytes)
        if weight_bytes
        else "not known until they are downloaded",
        "Cache memory": f"{size_text(cache_bytes)}, {capacity:,} tokens ({origin})",
        "Context": f"{max_model_len:,} tokens ({context})",
    }
    if host.has_amx:
        reasons["AMX"] = "this CPU has it; the openvino and vllm back ends use it, and cpu does not"
    return Resources(capacity // block_tokens, max_model_len, reasons)
