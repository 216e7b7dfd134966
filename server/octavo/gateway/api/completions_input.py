"""A completion request, and its prompts as the ids that the model reads."""

from typing import Annotated, Any

from pydantic import Field

from octavo.diagnostics.errors import BadRequest
from octavo.gateway.api.prompts import PromptFields
from octavo.gateway.api.sampling import TopLogprobs
from octavo.gateway.served_model import ServedModel
from octavo.text.infill import Infill
from octavo.text.vocabulary import MOST_CHARACTERS_PER_TOKEN

_USUAL_MAX_TOKENS = 16  # as OpenAI's
_nonempty = Field(min_length=1, fail_fast=True)
_Ids = Annotated[list[int], _nonempty]


class CompletionRequest(PromptFields):
    prompt: str | _Ids | Annotated[list[str], _nonempty] | Annotated[list[_Ids], _nonempty]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    """For text prompts. Token ids are never added to."""
    best_of: int | None = None
    """Only equal to n."""
    suffix: str = ""
    """The text after a gap, which the model fills in."""

    @property
    def prompts(self) -> list[Any]:
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)

    @property
    def reply_tokens(self) -> int:
        return _USUAL_MAX_TOKENS if self.token_limit is None else self.token_limit


class PromptEncoder:
    def __init__(self, body: CompletionRequest, model: ServedModel) -> None:
        self._body, self._model = body, model
        self._most_tokens = body.most_prompt_tokens(model, body.reply_tokens)
        self._infill = Infill.of(model.vocabulary) if body.suffix else None
        self.end_ids = frozenset[int]()  # beside the model's own
        if body.suffix and body.echo:
            raise BadRequest("echo cannot go with suffix.", param="echo")
        if self._infill:
            self._suffix = self._infill.encode_suffix(
                self._within_reach(body.suffix, False, "suffix")
            )
            known = model.description.vocab_size  # a tokenizer may know more than its model
            self.end_ids = frozenset(n for n in self._infill.end_ids if n < known)
        elif body.suffix:
            message = "This model has no tokens for filling in the middle, so it cannot use suffix."
            raise BadRequest(message, param="suffix")

    def encode(self, prompt: str | list[int]) -> tuple[list[int], bool]:
        """The ids, and whether they spell just the prompt."""
        if not isinstance(prompt, str):
            ids = self._fitted(prompt, self._most_tokens)
            return ids, ids == prompt
        body, vocabulary, most = self._body, self._model.vocabulary, self._most_tokens
        text = self._within_reach(
            prompt, bool(self._infill) or body.truncation_side == "left", "prompt"
        )
        if most is None and not self._infill:
            return vocabulary.encode(text, body.add_special_tokens), True
        frame = vocabulary.with_special_tokens if body.add_special_tokens else list
        ids = vocabulary.encode(text, add_special_tokens=False)
        kept = self._fitted(ids, most and max(0, most - len(frame([]))))  # BOS stays
        return frame(kept), (text, kept) == (prompt, ids)

    def _fitted(self, ids: list[int], most_tokens: int | None) -> list[int]:
        if self._infill:
            return self._infill.prompt(ids, self._suffix, most_tokens)
        return self._body.truncated(ids, most_tokens)

    def _within_reach(self, text: str, keeps_end: bool, param: str) -> str:
        """Text that truncation would surely drop is not worth tokenizing."""
        if self._most_tokens is not None:
            most = self._model.max_len * MOST_CHARACTERS_PER_TOKEN
            text = text[-most:] if keeps_end else text[:most]
        self._model.check_characters(len(text), param)
        return text
