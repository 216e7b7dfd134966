"""Prometheus metrics. Those that routers and autoscalers read have vLLM's names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    disable_created_metrics,
)

from octavo.protocol.messages import Ready, Stats

_SECONDS = [base * 10**power for power in range(-3, 3) for base in (1, 2.5, 5, 7.5)]
_TOKENS = [base * 10**power for power in range(6) for base in (1, 2, 5)]
OUTCOMES = "stop", "length", "abort", "error"
REJECTIONS = {
    400: "bad_request",  # and any status that is not here
    401: "unauthorized",
    404: "not_found",
    429: "overloaded",
    503: "unavailable",
}


class Metrics:
    def __init__(self, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._labels = {"model_name": model_name, "engine": "0"}

        def make(kind: Any, name: str, text: str, **options: Any) -> Any:
            return self._family(kind, name, text, **options).labels(**self._labels)

        def by(label: str, values: tuple[str, ...], name: str, text: str) -> dict[str, Counter]:
            family = self._family(Counter, name, text, label)
            return {value: family.labels(**self._labels, **{label: value}) for value in values}

        def seconds(name: str, text: str) -> Any:
            return make(Histogram, f"vllm:{name}_seconds", text, buckets=_SECONDS)

        def tokens(name: str, text: str) -> Any:
            return make(Histogram, f"vllm:request_{name}_tokens", text, buckets=_TOKENS)

        self.running = make(Gauge, "vllm:num_requests_running", "Sequences being computed.")
        self.waiting = make(Gauge, "vllm:num_requests_waiting", "Sequences waiting to run.")
        self.cache_usage = make(
            Gauge, "vllm:kv_cache_usage_perc", "Share of the cache held, 0 to 1."
        )
        self.prompt_tokens = make(Counter, "vllm:prompt_tokens", "Prompt tokens.")
        self.generated_tokens = make(Counter, "vllm:generation_tokens", "Generated tokens.")
        self.prefix_queries = make(Counter, "vllm:prefix_cache_queries", "Tokens looked up.")
        self.prefix_hits = make(Counter, "vllm:prefix_cache_hits", "Tokens found in the cache.")
        self._counts = {
            "preemptions": make(Counter, "vllm:num_preemptions", "Sequences set back to waiting."),
            "drafts": make(Counter, "vllm:spec_decode_num_drafts", "Drafts of some tokens."),
            "draft_tokens": make(Counter, "vllm:spec_decode_num_draft_tokens", "Draft tokens."),
            "accepted_tokens": make(
                Counter, "vllm:spec_decode_num_accepted_tokens", "Accepted draft tokens."
            ),
        }
        self.outcomes = by("finished_reason", OUTCOMES, "vllm:request_success", "Ended sequences.")
        self.rejections = by(
            "reason", (*REJECTIONS.values(),), "octavo_rejections", "Requests with a 4xx or 503."
        )
        self.first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self.between_tokens = seconds("inter_token_latency", "From one output to the next.")
        self.per_token = seconds("request_time_per_output_token", "A sequence's mean token gap.")
        self.latency = seconds("e2e_request_latency", "From arrival to the last token.")
        self.prompt_lengths = tokens("prompt", "Tokens in each prompt.")
        self.reply_lengths = tokens("generation", "Tokens generated for each sequence.")
        self.worker_starts = make(Counter, "octavo_worker_starts", "Times a worker became ready.")
        cache_labels = "block_size", "num_gpu_blocks", "cache_dtype"
        self._cache = self._family(Gauge, "vllm:cache_config_info", "The cache.", *cache_labels)
        self._backend = self._family(
            Gauge, "octavo_backend_info", "What runs.", "backend", "weights"
        )

    def record_ready(self, ready: Ready) -> None:
        self.worker_starts.inc()
        shared, capacity = self._labels.values(), ready.capacity
        self._cache.clear()
        self._cache.labels(
            *shared, capacity.block_tokens, capacity.block_count, ready.kv_cache_dtype
        ).set(1)
        self._backend.labels(*shared, ready.backend, ready.weights).set(1)

    def record_stats(self, stats: Stats) -> None:
        self.running.set(stats.running)
        self.waiting.set(stats.waiting)
        self.cache_usage.set(stats.cache_usage)
        for name, counter in self._counts.items():
            if count := getattr(stats, name):
                counter.inc(count)

    def _family(self, kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
        return kind(name, text, [*self._labels, *labels], registry=self.registry, **options)


@dataclass
class AllMetrics:
    """Several models' series together, since Prometheus allows each family only once."""

    models: Sequence[Metrics]

    def collect(self) -> Iterator[Metric]:
        for first, *others in zip(*(each.registry.collect() for each in self.models), strict=True):
            first.samples += [sample for family in others for sample in family.samples]
            yield first
