"""Routes that say what is served and how it is doing."""

from importlib.metadata import version

import prometheus_client
from fastapi import Response

from octavo.gateway.api.routing import TheService, make_router
from octavo.gateway.exchange import Json, json_response
from octavo.gateway.service import Service

router = make_router()


def _card(service: Service, name: str | None = None) -> Json:
    model = service.model(name)
    return {
        "id": service.name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "octavo",
        "root": service.settings.model,
        "max_model_len": model.max_len,
        "backend": model.ready.backend,
        "weights": model.ready.weights,
        "kv_cache_dtype": model.ready.kv_cache_dtype,
    }


@router.get("/v1/models")
async def list_models(service: TheService) -> Response:
    """The one model that this server runs."""
    return json_response({"object": "list", "data": [_card(service)]})


@router.get("/v1/models/{name:path}")
async def get_model(name: str, service: TheService) -> Response:
    return json_response(_card(service, name))


@router.get("/health")
async def health(service: TheService) -> Response:
    """Readiness: 200 only while a request would be served."""
    return json_response({"status": service.state}, 200 if service.state == "ready" else 503)


@router.get("/livez")
async def livez() -> Response:
    """Liveness: 200 whenever the gateway runs. It replaces a failed worker by itself."""
    return json_response({"status": "alive"})


@router.get("/metrics")
async def metrics(service: TheService) -> Response:
    """Prometheus metrics."""
    text = prometheus_client.generate_latest(service.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


@router.get("/version")
async def get_version() -> Response:
    return json_response({"version": version("octavo")})
