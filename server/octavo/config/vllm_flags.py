"""What to tell someone who types one of vLLM's flags. docs/from-vllm.md has the same."""

_ALWAYS_ON = "Drop it: this is always on."
_PASS_THROUGH = "On the hpu and vllm back ends, pass it in --vllm-args."

HINTS = {
    name: hint
    for names, hint in {
        "dtype quantization": "Use --weights; on Gaudi, --quant-config.",
        "gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override": (
            "Use --kv-cache-size, such as 2GiB."
        ),
        "enable_chunked_prefill enable_prompt_tokens_details": _ALWAYS_ON,
        "enable_prefix_caching": f"{_ALWAYS_ON} A request's cache_salt keeps its prefix apart.",
        "enable_auto_tool_choice tool_call_parser reasoning_parser": (
            "Drop it: the format is read from the chat template."
        ),
        "structured_outputs_config guided_decoding_backend": (
            "Drop it: structured output always uses llguidance."
        ),
        "speculative_config": "Use --draft-model. Prompt lookup is on already.",
        "shutdown_timeout": "Use --drain-timeout.",
        "max_num_queued_reqs": "Use --max-queued-requests.",
        "download_dir": "Set HF_HOME.",
        "hf_token": "Set HF_TOKEN.",
        "model": "Give the model with no flag before it.",
        "device": "Use --backend.",
        "seed generation_config override_generation_config": (
            "Send it in requests. Their defaults are the model's generation_config.json."
        ),
        "disable_log_requests enable_log_requests disable_log_stats uvicorn_log_level": (
            "Drop it: the log has one line for each request, and never its text."
        ),
        "ssl_keyfile ssl_certfile": "Octavo has no TLS. Put a proxy or an ingress before it.",
        "data_parallel_size": "Run several replicas behind a router.",
        "enforce_eager block_size load_format": _PASS_THROUGH,
        "pipeline_parallel_size": "On the vllm back end, pass it in --vllm-args.",
        "swap_space": "Drop it: a preempted request is computed again, in vLLM too.",
        "trust_remote_code": "Octavo never runs a model's own code.",
        "enable_lora lora_modules": "Octavo has no LoRA. Merge the adapter into the model.",
        "task runner convert": "Octavo generates text only: it has no embeddings or reranking.",
        "limit_mm_per_prompt": "Octavo takes text only: no images or audio.",
    }.items()
    for name in names.split()
}


def hint_for(name: str) -> str | None:
    """Takes any spelling: a flag, its --no- form or a config's key."""
    hint = HINTS.get(name.lstrip("-").replace("-", "_").removeprefix("no_"))
    return hint and f"It is vLLM's. {hint}"
