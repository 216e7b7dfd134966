"""The rerank API that vLLM, Jina and Cohere share."""

import uuid

import numpy as np
from fastapi import Response
from pydantic import Field, NonNegativeInt, PositiveInt

from octavo.diagnostics.errors import TooLarge
from octavo.gateway import limits
from octavo.gateway.api.pooling_input import PoolingFields, check_characters, checked
from octavo.gateway.api.routing import RequestModel, TheService, make_router
from octavo.gateway.exchange import Json
from octavo.gateway.pooling import PoolingExchange, Vectors
from octavo.gateway.served_model import ServedModel
from octavo.models.pooler import FUNCTIONS
from octavo.protocol.messages import Text

router = make_router()


class Document(RequestModel):
    text: str


class RerankRequest(PoolingFields):
    query: str
    documents: list[str | Document] = Field(min_length=1, max_length=limits.TEXTS, fail_fast=True)
    top_n: NonNegativeInt = 0
    """How many of the best to return. Zero means all."""
    return_documents: bool = True
    max_tokens_per_doc: PositiveInt | None = None
    """Cut each document to this many tokens, and further if the model's limit needs that."""
    instruction: str | None = None
    """In place of the model's own prompt."""
    use_activation: bool = True
    """With false, scores are logits even if the model's files ask for a sigmoid."""

    @property
    def _texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    @property
    def _sizes(self) -> list[int]:
        shared = len(self.instruction or "") + len(self.query) + 1
        return [shared + len(text) for text in self._texts]

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def tokenize(self, model: ServedModel) -> list[Text]:
        if self.size > limits.PAIR_CHARACTERS:
            raise TooLarge(
                f"The documents, each with the query, have over {limits.PAIR_CHARACTERS} "
                "characters. Send fewer at a time.",
                param="documents",
            )
        tokenizer, texts, limit = model.pooling_tokenizer, self._texts, self.token_limit(model)
        if most := self.max_tokens_per_doc:
            limit = limit or model.max_len
            texts = [tokenizer.shortened(text, most) for text in texts] if most < limit else texts
        if not limit:
            check_characters(model, self._sizes, "documents")
        prompt = self.instruction or model.pooling.default_prompt
        return checked(model, tokenizer.pairs(self.query, texts, prompt, limit), "documents")

    def reply(self, model: ServedModel, vectors: Vectors, tokens: int) -> Json:
        logits, texts = vectors[:, 0].astype(np.float64), self._texts
        activation = model.pooling.score_activation if self.use_activation else "Identity"
        scores = FUNCTIONS[activation](logits).tolist()
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in np.argsort(-logits, kind="stable")[: self.top_n or None].tolist()
        ]
        return {
            "id": f"rerank-{uuid.uuid4().hex}",
            "model": model.name,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


@router.post("/v1/rerank")
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
async def rerank(body: RerankRequest, service: TheService) -> Response:
    """The documents, from the most relevant to the query to the least."""
    return PoolingExchange(service.find(body.model, "rerank"), body)
