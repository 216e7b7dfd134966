apiVersion: v2
name: octavo
description: An OpenAI-compatible LLM server for machines without NVIDIA GPUs
version: 0.2.0
kubeVersion: ">=1.30.0-0"  # for the pre-stop sleep
