"""vLLM's fields about the prompt itself, for completions and chat: cutting it, and scoring it."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from octavo.diagnostics.errors import BadRequest
from octavo.gateway import limits
from octavo.gateway.api.sampling import SamplingFields, TopLogprobs
from octavo.gateway.exchange import Json
from octavo.gateway.served_model import ServedModel
from octavo.protocol.messages import Logprobs
from octavo.text.vocabulary import Vocabulary

_ENTRY_WEIGHT = 4  # an entry of `prompt_logprobs` is an object, where one of `echo` is a number


class PromptFields(SamplingFields):
    prompt_logprobs: TopLogprobs | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    """The most tokens of the prompt to keep. -1 keeps what fits beside the reply."""
    truncation_side: Literal["left", "right"] = "left"

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_something(cls, count: int) -> int:
        if count == 0:
            raise ValueError("Give -1, or at least 1")
        return count

    def most_prompt_tokens(self, model: ServedModel, reply_tokens: int | None) -> int | None:
        if self.truncate_prompt_tokens != -1:
            return self.truncate_prompt_tokens
        if reply_tokens is None or reply_tokens >= model.max_len:  # which is then only a ceiling
            reply_tokens = model.max_len // 2
        return model.max_len - reply_tokens

    def truncated(self, ids: list[int], most_tokens: int | None) -> list[int]:
        if most_tokens is None or len(ids) <= most_tokens:
            return ids
        return (
            ids[:most_tokens] if self.truncation_side == "right" else ids[len(ids) - most_tokens :]
        )

    def alternatives(self, logprobs: int | None) -> int | None:
        """What to ask of the engine, which has one number for the prompt and the reply."""
        if self.prompt_logprobs and self.stream:
            raise BadRequest("prompt_logprobs cannot go with stream.", param="prompt_logprobs")
        return max(logprobs or 0, self.prompt_logprobs or 0) if self.scores_prompt else logprobs

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None and not self.stream

    def check_scored(self, prompt_tokens: int, alternatives: int | None) -> None:
        most = limits.PROMPT_LOGPROBS // (_ENTRY_WEIGHT if self.scores_prompt else 1)
        if prompt_tokens * self.n * ((alternatives or 0) + 1) > most:
            raise BadRequest(
                f"Over {most} prompt logprobs. Ask for fewer at once.",
                param="prompt_logprobs" if self.scores_prompt else "logprobs",
            )

    def prompt_scores(
        self, vocabulary: Vocabulary, prompt: list[int], scores: list[Logprobs]
    ) -> Json:
        """The reply's field, if it was asked for. A rank is known only among the alternatives."""
        if not self.scores_prompt:
            return {}

        def entry(token: int, logprob: float, rank: int | None) -> Json:
            return {"logprob": logprob, "rank": rank, "decoded_token": vocabulary.name_of(token)}

        def row(token: int, score: Logprobs) -> Json:
            best = zip(score.top_ids[: self.prompt_logprobs], score.top_logprobs, strict=False)
            return {str(token): entry(token, score.logprob, None)} | {
                str(other): entry(other, logprob, rank)
                for rank, (other, logprob) in enumerate(best, 1)
            }

        return {"prompt_logprobs": [None, *map(row, prompt[1:], scores)]}
