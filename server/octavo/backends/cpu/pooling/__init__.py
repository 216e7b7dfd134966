"""Embedding and rerank models on `cpu`: the same ops as decoders, on whole texts, with no cache."""
