"""An OpenAI-compatible LLM server for machines without NVIDIA GPUs."""
