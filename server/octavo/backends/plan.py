"""What a back end decides before it loads any weights, and the rules that back ends share."""

import bisect
from dataclasses import dataclass

from pydantic import ByteSize

from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.engine.cache.groups import NOT_RECURRENT, CacheGroup, Full, Recurrent, most_blocks

_WORKING_BYTES = 600 << 20  # both processes, apart from what a `Footprint` counts
_SPARE_SHARE = 0.1  # of the memory, which a default never touches
_USUAL_CACHE_BYTES = 4 << 30
_USUAL_SNAPSHOTS = 48  # of a recurrent state, beside that: a few for each of several conversations
_CONTEXT_IF_UNSTATED = 2048


@dataclass
class Plan:
    weights: str
    kv_cache_dtype: str
    reasons: dict[str, str]  # for people: each decision, and why


@dataclass(frozen=True)
class Footprint:
    """What one model takes."""

    weight_bytes: int
    token_bytes: int  # in all the groups of its cache
    block_tokens: int
    groups: tuple[CacheGroup, ...] = (Full(),)
    step_tokens: int = 0
    buffer_bytes: int = 0
    recurrent: Recurrent = NOT_RECURRENT

    @property
    def state_bytes(self) -> int:
        return self.block_bytes * self.recurrent.state_blocks

    @property
    def block_bytes(self) -> int:
        return self.token_bytes * self.block_tokens // len(self.groups)

    def context_bytes(self, tokens: int) -> int:
        """Of cache, for one sequence."""
        paged = most_blocks(self.groups, tokens, self.block_tokens, self.step_tokens)
        return self.block_bytes * (paged + self.recurrent.most_blocks)


@dataclass(frozen=True)
class MemoryNeeds:
    """The least that a model can be served in, with the cache or context that was asked for."""

    weight_bytes: int
    working_bytes: int = _WORKING_BYTES
    cache_bytes: int = 0
    has_elastic_cache: bool = False  # it would use more

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes + self.cache_bytes


@dataclass(frozen=True)
class Resources:
    block_count: int
    max_model_len: int
    draft_cache_bytes: int
    needs: MemoryNeeds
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


def modest_cache_bytes(room_bytes: int, memory_bytes: int) -> int:
    """Prefix caching fills any cache in time, and weights that no longer fit are read from disk."""
    return int(max(room_bytes - _SPARE_SHARE * memory_bytes, room_bytes / 4) / 2)


def plan_resources(
    settings: Settings,
    host: Host,
    served: Footprint,
    draft: Footprint | None = None,
    *,
    threads: int,
    context_tokens: int | None,
) -> Resources:
    """Cache size and context on this host's memory. A draft model shares it."""
    wanted = wanted_context(settings, context_tokens)
    models = [served, draft] if draft else [served]

    def context_bytes(tokens: int) -> int:
        return sum(model.context_bytes(tokens) for model in models)

    weight_bytes = sum(model.weight_bytes for model in models)
    working_bytes = _WORKING_BYTES + sum(model.buffer_bytes for model in models)
    room = host.memory_bytes - weight_bytes - working_bytes
    memory, size = f"{size_text(host.memory_bytes)} ({host.memory_reason})", settings.kv_cache_size
    if room < (size or 2 * context_bytes(1)):
        cache = f", --kv-cache-size {size_text(size)}" if size else ""
        raise OctavoError(
            f"Too little memory: {memory} cannot hold {size_text(weight_bytes)} of weights{cache} "
            f"and {size_text(working_bytes)} to work in."
        )
    modest = modest_cache_bytes(room, host.memory_bytes)
    usual = min(_USUAL_CACHE_BYTES, settings.max_num_seqs * context_bytes(wanted))
    usual = min(usual + _USUAL_SNAPSHOTS * served.state_bytes, modest)
    most = room if settings.max_model_len else modest
    cache_bytes = size or max(usual, min(context_bytes(wanted), most), context_bytes(1))

    max_model_len = bisect.bisect(range(1, wanted + 1), cache_bytes, key=context_bytes)
    context = "from --max-model-len" if settings.max_model_len else "the model's context"
    if max_model_len < wanted:
        remedy = f"--kv-cache-size {-(-context_bytes(wanted) >> 20)}MiB"
        if settings.max_model_len or not max_model_len:
            raise OctavoError(
                f"A cache of {size_text(cache_bytes)} holds {max_model_len} tokens, not {wanted}. "
                f"Set {remedy}, or lower --max-model-len."
            )
        context = f"all that the cache holds; the model's {wanted} would need {remedy}"
    own_bytes = cache_bytes * served.context_bytes(max_model_len) // context_bytes(max_model_len)
    block_count = own_bytes // served.block_bytes
    capacity = block_count // len(served.groups) * served.block_tokens
    origin = "from --kv-cache-size" if settings.kv_cache_size else f"chosen to fit {memory}"
    count = len(host.own_nodes)
    nodes = f"; {count} NUMA node{'s: a replica on each would be faster' * (count > 1)}"
    cores = "from --threads" if settings.threads else host.cores_reason
    windows = "" if set(served.groups) == {Full()} else ", or more as they leave windows"
    reasons = {
        "Threads": f"{threads} ({cores}{nodes})",
        "Weights' memory": size_text(weight_bytes)
        if weight_bytes
        else "not known until they are downloaded",
        "Cache memory": f"{size_text(cache_bytes)}, {capacity:,} tokens{windows} ({origin})",
        "Context": f"{max_model_len:,} tokens ({context})",
    }
    if served.recurrent:
        running = size_text(served.context_bytes(0) - served.state_bytes)
        reasons["Recurrent state"] = (
            f"{running} of the cache for each running request, "
            f"and {size_text(served.state_bytes)} for each snapshot of a prefix"
        )
    least_cache = size or max(2 * context_bytes(1), context_bytes(settings.max_model_len or 1))
    needs = MemoryNeeds(weight_bytes, working_bytes, least_cache, has_elastic_cache=not size)
    return Resources(block_count, max_model_len, cache_bytes - own_bytes, needs, reasons)
