"""Limits on a request. Each is well above what real clients send; docs/operations.md lists them."""

BODY_BYTES = 8 << 20
JSON_DEPTH = 64
JSON_VALUES = 500_000  # token ids count
JSON_KEYS = 60_000  # validation holds the GIL, and takes microseconds for each
OBJECT_KEYS = 4096
MESSAGES = 4096
CHOICES = 128
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
STOP_TOKENS = 64
TOOLS = 256
GRAMMAR_CHARACTERS = 256 << 10
TOP_LOGPROBS = 20
PROMPT_LOGPROBS = 3_000_000  # in one request: scored tokens times their entries
