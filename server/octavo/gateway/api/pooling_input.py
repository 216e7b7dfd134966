"""What the embeddings and rerank routes share: the limit on a text, and cutting it to fit."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from octavo.diagnostics.errors import BadRequest
from octavo.gateway.api.routing import RequestModel
from octavo.gateway.served_model import ServedModel
from octavo.protocol.messages import Text
from octavo.text.vocabulary import MOST_CHARACTERS_PER_TOKEN


class PoolingFields(RequestModel):
    model: str | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """Cut each text to this many tokens, or with -1 to the model's limit."""
    truncation_side: Literal["right"] = "right"
    truncate: bool = False
    """The same as `truncate_prompt_tokens: -1`."""
    user: str | None = None

    def token_limit(self, model: ServedModel) -> int | None:
        """What texts are cut to, if that was asked for."""
        asked = self.truncate_prompt_tokens
        if asked == 0:
            name = "truncate_prompt_tokens"
            raise BadRequest(f"{name}: Input should be -1, or at least 1.", param=name)
        if asked and asked > 0:
            return min(asked, model.max_len)
        return model.max_len if asked or self.truncate else None


def check_characters(model: ServedModel, counts: Iterable[int], param: str) -> None:
    """Refuses, before any work is spent on it, text that cannot fit."""
    for index, count in enumerate(counts):
        if count > model.max_len * MOST_CHARACTERS_PER_TOKEN:
            raise _too_long(model, f"{count} characters", param, index)


def checked(model: ServedModel, texts: list[Text], param: str) -> list[Text]:
    for index, text in enumerate(texts):
        if len(text.token_ids) <= text.unpooled:
            raise BadRequest(f"{param}.{index} is empty.", param=param)
        if len(text.token_ids) > model.max_len:
            raise _too_long(model, f"{len(text.token_ids)} tokens", param, index)
        model.check_ids(text.token_ids, param)  # a tokenizer may know more tokens than its model
    return texts


def _too_long(model: ServedModel, size: str, param: str, index: int) -> BadRequest:
    subject = f"{param}.{index}" + (", with the query," if param == "documents" else "")
    remedy = 'Split it, or send `"truncate_prompt_tokens": -1` to have its end cut off'
    return model.too_long(f"{subject} has {size}. {remedy}", param)
