"""The gateway's view of the loaded model: its vocabulary, template and limits."""

import functools
from pathlib import Path

from octavo.diagnostics.errors import BadRequest
from octavo.models.description import TOKENIZER_FILE, read_description
from octavo.protocol.messages import Ready
from octavo.text.pooling import PoolingTokenizer
from octavo.text.prompt import Prompter
from octavo.text.template import ChatTemplate
from octavo.text.vocabulary import MOST_CHARACTERS_PER_TOKEN, Vocabulary


class ServedModel:
    def __init__(self, name: str, ready: Ready, template_override: str | None) -> None:
        self.name, self.ready, self.max_len = name, ready, ready.capacity.max_model_len
        self.description = read_description(Path(ready.description_dir))
        self.vocabulary = Vocabulary(Path(ready.description_dir) / TOKENIZER_FILE)
        sources = (
            {"default": template_override} if template_override else self.description.chat_templates
        )
        special_tokens = self.description.special_tokens
        self.templates = {
            use: ChatTemplate(source, special_tokens, "The model's chat template")
            for use, source in sources.items()
            if use in ("default", "tool_use")
        }
        self.prompter = functools.cache(self._prompter)  # on first use, so that starts stay quick
        if pooling := self.description.pooling:
            self.pooling = pooling
            self.pooling_tokenizer = PoolingTokenizer(pooling, self.vocabulary, special_tokens)

    def _prompter(self, with_tools: bool) -> Prompter:
        name = "tool_use" if with_tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise BadRequest(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template FILE.",
                param="messages",
            )
        return Prompter(self.templates[name], self.vocabulary, self.description.eos_token_ids)

    def encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        """Raw text, in which control tokens may be spelled."""
        self.check_characters(len(text), param)
        return self.vocabulary.encode(text, add_special_tokens)

    def check_characters(self, count: int, param: str) -> None:
        """Refuses, before any work is spent on it, text that cannot fit."""
        if count > self.max_len * MOST_CHARACTERS_PER_TOKEN:
            raise self.too_long(f"the prompt has {count} characters", param)

    def check_ids(self, token_ids: list[int], param: str) -> None:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self.description.vocab_size:
            largest = self.description.vocab_size - 1
            raise BadRequest(f"{param}: token ids must be from 0 to {largest}.", param=param)

    def reply_limit(
        self, prompt_tokens: int, asked: int | None, usual: int | None, param: str
    ) -> int:
        """The most tokens to generate. What was `asked` for, or else `usual`, is cut to fit."""
        room = self.max_len - prompt_tokens
        if not prompt_tokens:
            raise BadRequest("The prompt is empty.", param=param)
        if room < (asked != 0):
            raise self.too_long(f"the prompt has {prompt_tokens} tokens", param)
        return min(room, (usual or room) if asked is None else asked)

    def too_long(self, reason: str, param: str) -> BadRequest:
        # LiteLLM looks in the message for this wording, and LangChain for the code.
        return BadRequest(
            f"This model's maximum context length is {self.max_len} tokens, but {reason}. "
            "(context_length_exceeded)",
            param=param,
            code="context_length_exceeded",
        )
