"""OpenAI's embeddings API."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Response
from pydantic import Field, PositiveInt

from octavo.diagnostics.errors import BadRequest
from octavo.gateway import limits
from octavo.gateway.api.pooling_input import PoolingFields, check_characters, checked
from octavo.gateway.api.routing import TheService, make_router
from octavo.gateway.exchange import Json
from octavo.gateway.pooling import PoolingExchange, Vectors
from octavo.gateway.served_model import ServedModel
from octavo.protocol.messages import Text
from octavo.protocol.pooling import Normalize

router = make_router()

_Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]
_SEVERAL = Field(min_length=1, max_length=limits.TEXTS, fail_fast=True)


class EmbeddingsRequest(PoolingFields):
    input: str | Annotated[list[str], _SEVERAL] | _Ids | Annotated[list[_Ids], _SEVERAL]
    """One or more texts, or lists of token ids."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    """Keep the first so many of each vector. Matryoshka models are trained for that."""
    prompt_name: str | None = None
    """One of the model's prompts, such as `query`, to put before each text."""
    model_token_ids: bool = False
    """The ids in `input` are from this model's tokenizer, special tokens included."""

    @property
    def _inputs(self) -> list[Any]:
        is_one = isinstance(self.input, str) or isinstance(self.input[0], int)
        return [self.input] if is_one else list(self.input)

    @property
    def size(self) -> int:
        return sum(len(each) + 1 for each in self._inputs)

    def tokenize(self, model: ServedModel) -> list[Text]:
        inputs, limit = self._inputs, self.token_limit(model)
        if (self.dimensions or 0) > (size := model.ready.capacity.vector_size):
            raise BadRequest(f"dimensions: This model's vectors have {size}.", param="dimensions")
        if isinstance(inputs[0], str):
            if not limit:
                check_characters(model, map(len, inputs), "input")
            texts = model.pooling_tokenizer.texts(inputs, self._prompt(model), limit)
        elif not self.model_token_ids:
            raise BadRequest(
                "input holds token ids, which mean nothing to this model if they are OpenAI's. "
                "LangChain sends those unless OpenAIEmbeddings has "
                "check_embedding_ctx_length=False. If they are this model's own, add "
                '`"model_token_ids": true`.',
                param="input",
            )
        elif self.prompt_name:
            raise BadRequest("prompt_name cannot go with token ids.", param="prompt_name")
        else:
            texts = [Text(ids[:limit]) for ids in inputs]
        return checked(model, texts, "input")

    def _prompt(self, model: ServedModel) -> str:
        pooling = model.pooling
        if self.prompt_name is None:
            return pooling.default_prompt
        if self.prompt_name not in pooling.prompts:
            names = ", ".join(pooling.prompts) or "none"
            raise BadRequest(
                f"prompt_name: This model's prompts are: {names}.", param="prompt_name"
            )
        return pooling.prompts[self.prompt_name]

    def reply(self, model: ServedModel, vectors: Vectors, tokens: int) -> Json:
        if self.dimensions and self.dimensions < vectors.shape[1]:
            vectors = vectors[:, : self.dimensions]
            if Normalize() in model.pooling.modules[-1:]:
                vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        is_packed = self.encoding_format == "base64"
        encoded = (base64.b64encode(x).decode() if is_packed else x.tolist() for x in vectors)
        return {
            "object": "list",
            "model": model.name,
            "data": [
                {"object": "embedding", "index": index, "embedding": embedding}
                for index, embedding in enumerate(encoded)
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingsRequest, service: TheService) -> Response:
    """A vector for each text."""
    return PoolingExchange(service.find(body.model, "embed"), body)
