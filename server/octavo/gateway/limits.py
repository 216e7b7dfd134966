"""Limits on a request. Each is well above what real clients send; docs/operations.md lists them."""

URL_BYTES = 8 << 10
HEAD_BYTES = 64 << 10  # the URL and the headers
HEADERS = 256
PIPELINED_REQUESTS = 32
REQUEST_SILENCE_S = 20
REQUEST_BYTES_PER_S = 1024  # the slowest upload
ALL_REQUESTS_BYTES = 128 << 20  # of those that have not been answered
BODY_BYTES = 8 << 20
JSON_DEPTH = 64
JSON_VALUES = 500_000  # token ids count
JSON_KEYS = 60_000  # validation holds the GIL, and takes microseconds for each
OBJECT_KEYS = 4096
MESSAGES = 4096
TEXTS = 2048  # to embed, or documents to rerank
PAIR_CHARACTERS = BODY_BYTES  # of all documents, counting the query once for each
CHOICES = 128
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
STOP_TOKENS = 64
TOOLS = 256
GRAMMAR_CHARACTERS = 256 << 10
TOP_LOGPROBS = 20
PROMPT_LOGPROBS = 3_000_000  # in one request: scored tokens times their entries
MARKDOWN_CHARACTERS = 64 << 10  # of a reply that the page formats
MARKDOWN_CELLS = 30_000
MARKDOWN_TEXTS = 16  # that wait to be formatted
