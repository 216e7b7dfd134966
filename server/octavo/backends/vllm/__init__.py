"""The `vllm` back end: an `Engine` over any installed vLLM. `hpu` builds on it."""
