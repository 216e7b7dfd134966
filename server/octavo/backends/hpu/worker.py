"""The plugin's worker, with what it leaves out. vLLM loads it on each card, as `worker_cls`."""

from typing import Any

from vllm_gaudi.v1.worker.hpu_worker import HPUWorker

from octavo.backends.hpu.sampling import FaithfulSampling
from octavo.backends.plan import size_text
from octavo.diagnostics.errors import OctavoError


class GaudiWorker(HPUWorker):  # type: ignore[misc]
    def determine_available_memory(self) -> int:
        """For the KV cache. The plugin never reads `kv_cache_memory_bytes`."""
        free: int = super().determine_available_memory()
        wanted: int = self.cache_config.kv_cache_memory_bytes or free
        if wanted > free:
            raise OctavoError(
                f"--kv-cache-size is {size_text(wanted)}, but a card has {size_text(free)} left "
                "for it. Lower it, or raise --gpu-memory-utilization."
            )
        return wanted

    def compile_or_warm_up_model(self) -> Any:
        """vLLM calls this twice. The warm-up's made-up requests are left to the plugin."""
        runner: Any = self.model_runner
        runner.__dict__.pop("_run_sampling", None)
        times = super().compile_or_warm_up_model()
        runner._run_sampling = FaithfulSampling(runner)
        return times

    def sample_tokens(self, grammar_output: Any) -> Any:
        """The plugin runs the model here, too."""
        self._prefill_resumed_requests()
        return super().sample_tokens(grammar_output)

    def _prefill_resumed_requests(self) -> None:
        """A preempted request's output is now part of its prompt. The plugin forgets that if some
        of it was cached: it samples a token for each position, and gives them to other requests."""
        batch = self.model_runner.input_batch
        for request_id, row in batch.req_id_to_index.items():
            known_tokens = self.model_runner.requests[request_id].num_tokens
            if batch.num_computed_tokens_cpu[row] < known_tokens - 1:
                batch.num_prompt_tokens[row] = known_tokens
