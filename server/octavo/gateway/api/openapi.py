"""The OpenAPI document. FastAPI knows the requests; this adds examples, replies and the key."""

from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from octavo.gateway.api import reply_schemas as replies
from octavo.gateway.exchange import Json
from octavo.gateway.failures import is_anthropic
from octavo.gateway.middleware import needs_key


@dataclass(frozen=True)
class _Route:
    group: str
    reply: Any
    example: Json | None = None
    can_stream: bool = False


_QUESTION = "Name three rivers."
_CHAT = {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 100}
_DOCUMENTS = ["Everest is the highest mountain.", "The Nile flows north."]
_ROUTES = {
    "/v1/chat/completions": _Route("OpenAI", replies.ChatCompletion, _CHAT, can_stream=True),
    "/v1/completions": _Route(
        "OpenAI", replies.Completion, {"prompt": "Once upon a time"}, can_stream=True
    ),
    "/v1/responses": _Route(
        "OpenAI", replies.Response, {"input": _QUESTION, "max_output_tokens": 100}, can_stream=True
    ),
    "/v1/models": _Route("OpenAI", replies.ModelList),
    "/v1/models/{name}": _Route("OpenAI", replies.ModelCard),
    "/v1/messages": _Route("Anthropic", replies.Message, _CHAT, can_stream=True),
    "/v1/messages/count_tokens": _Route("Anthropic", replies.TokenCount, _CHAT),
    "/v1/embeddings": _Route("Retrieval", replies.Embeddings, {"input": _DOCUMENTS}),
    "/v1/rerank": _Route(
        "Retrieval", replies.Ranking, {"query": _QUESTION, "documents": _DOCUMENTS}
    ),
    "/tokenize": _Route("Tokenizer", replies.Tokens, {"prompt": _QUESTION}),
    "/detokenize": _Route("Tokenizer", replies.Detokenized, {"tokens": [100, 101, 102]}),
    "/tokenizer_info": _Route("Tokenizer", replies.TokenizerInfo),
    "/health": _Route("Server", replies.Health),
    "/livez": _Route("Server", replies.Liveness),
    "/metrics": _Route("Server", str),
    "/version": _Route("Server", replies.Version),
}
_FAILURES = {
    "400": "The request is not valid, or its prompt does not fit the context.",
    "401": "The API key is missing or wrong.",
    "404": "No such model is served.",
    "413": "The body is too large.",
    "429": "The queue is full. `Retry-After` says when there should be room.",
    "500": "Generation failed.",
    "503": "The model is loading or restarting, or the server is shutting down.",
}
_KEY_SCHEME = {
    "type": "http",
    "scheme": "bearer",
    "description": "The server's `--api-key`. A server that has none takes any key, or none.",
}


def describe_api(app: FastAPI) -> Json:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    kinds = [route.reply for route in _ROUTES.values()]
    kinds += [replies.ErrorReply, replies.AnthropicErrorReply]
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "serialization", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    components = document["components"]
    components["schemas"] |= definitions["$defs"]
    del components["schemas"]["HTTPValidationError"], components["schemas"]["ValidationError"]
    components["securitySchemes"] = {"API key": _KEY_SCHEME}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            _describe_operation(operation, path, schemas)
    document["tags"] = [{"name": name} for name in dict.fromkeys(r.group for r in _ROUTES.values())]
    return document


def _describe_operation(operation: Json, path: str, schemas: dict[Any, Json]) -> None:
    def response(description: str, kind: Any) -> Json:
        media_type = "text/plain" if kind is str else "application/json"
        return {"description": description, "content": {media_type: {"schema": schemas[kind]}}}

    route = _ROUTES[path]
    operation["tags"] = [route.group]
    operation["responses"] = responses = {"200": response("The reply.", route.reply)}
    if route.can_stream:
        responses["200"]["description"] = "The reply, or with `stream` its server-sent events."
        responses["200"]["content"]["text/event-stream"] = {"schema": {"type": "string"}}
    if route.reply is replies.Health:
        responses["503"] = response(_FAILURES["503"], route.reply)
    if not needs_key(path):
        return
    operation["security"] = [{"API key": []}, {}]
    if route.example:
        operation["requestBody"]["content"]["application/json"]["example"] = route.example
    error = replies.AnthropicErrorReply if is_anthropic(path) else replies.ErrorReply
    statuses = ["401"] if route.reply is replies.Version else ["401", "404", "503"]
    for status in _FAILURES if route.example else statuses:
        responses[status] = response(_FAILURES[status], error)
