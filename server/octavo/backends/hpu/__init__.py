"""Intel Gaudi: vLLM with its Gaudi plugin, and FP8 by Intel Neural Compressor (INC)."""
