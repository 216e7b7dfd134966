"""vLLM's engine arguments on Gaudi: those that Octavo fixes, and those that cannot work there."""

from typing import Any

from octavo.diagnostics.errors import OctavoError

DEFAULTS = {"block_size": 128}
FIXED = {
    "dtype": "bfloat16",  # the plugin computes in nothing else
    "worker_cls": "octavo.backends.hpu.worker.GaudiWorker",
    "async_scheduling": True,  # `FaithfulSampling` relies on it
}
# As of vllm-gaudi 0.26.
REFUSALS = {
    name: reason
    for names, reason in {
        "quantization": "Use --quant-config.",
        "pipeline_parallel_size decode_context_parallel_size prefill_context_parallel_size": (
            "The plugin does not split a model in that way. Use --tensor-parallel-size."
        ),
        "speculative_config spec_method spec_model spec_tokens": (
            "The plugin's speculative decoding fails on any request that is not greedy."
        ),
        "attention_backend compilation_config cpu_offload_gb cudagraph_capture_sizes enable_dbo "
        "enable_eplb enable_return_routed_experts kv_sharing_fast_prefill logits_processors "
        "max_cudagraph_capture_size offload_backend offload_group_size override_attention_dtype "
        "use_fp64_gumbel": "The plugin would ignore it.",
    }.items()
    for name in names.split()
}


def check_arguments(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        is_off = not value or (name.endswith("_parallel_size") and value == 1)
        if name in REFUSALS and not is_off:
            raise OctavoError(f"--vllm-args cannot set {name} on Gaudi. {REFUSALS[name]}")
        if FIXED.get(name, value) != value and value != "auto":
            raise OctavoError(f"--vllm-args cannot set {name} on Gaudi, where it is {FIXED[name]}.")
