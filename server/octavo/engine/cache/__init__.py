"""Which blocks of the KV cache each sequence holds, and which can be found by their prefix."""
