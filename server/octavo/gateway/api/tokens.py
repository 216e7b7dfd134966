"""The tokenizer's routes, in vLLM's shapes."""

from fastapi import Response
from pydantic import Field

from octavo.gateway.api.conversation import ConversationFields
from octavo.gateway.api.routing import RequestModel, TheService, make_router
from octavo.gateway.exchange import json_response

router = make_router()


class TokenizeText(RequestModel):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ConversationFields):
    model: str | None = None
    return_token_strs: bool = False


class Detokenize(RequestModel):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)


@router.post("/tokenize")
async def tokenize(body: TokenizeText | TokenizeChat, service: TheService) -> Response:
    """The token ids of a text, or of a conversation in the chat template."""
    deployment = service.find(body.model)
    model = deployment.model

    def reply() -> Response:
        if isinstance(body, TokenizeText):
            ids = model.encode(body.prompt, body.add_special_tokens, "prompt")
        else:
            ids = body.prompt(model, body.tools).ids
        names = list(map(model.vocabulary.name_of, ids)) if body.return_token_strs else None
        return json_response(
            {"count": len(ids), "max_model_len": model.max_len, "tokens": ids, "token_strs": names}
        )

    with deployment.admit(1):
        return await deployment.off_loop(reply)


@router.post("/detokenize")
async def detokenize(body: Detokenize, service: TheService) -> Response:
    """The text of token ids, special tokens included."""
    deployment = service.find(body.model)
    model = deployment.model
    model.check_ids(body.tokens, "tokens")
    with deployment.admit(1):
        return json_response(
            {"prompt": await deployment.off_loop(lambda: model.vocabulary.decode(body.tokens))}
        )


@router.get("/tokenizer_info")
async def tokenizer_info(service: TheService, model: str | None = None) -> Response:
    """The special tokens and the chat template."""
    served = service.find(model).model
    template = served.templates.get("default")
    facts = {"chat_template": template and template.source, "model_max_length": served.max_len}
    return json_response(served.description.special_tokens | facts)
