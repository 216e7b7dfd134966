"""Routes that say what is served and how it is doing."""

from importlib.metadata import version

import prometheus_client
from fastapi import Response

from octavo.gateway.api.routing import TheService, make_router
from octavo.gateway.deployment import Deployment
from octavo.gateway.exchange import Json, json_response
from octavo.gateway.metrics import AllMetrics
from octavo.gateway.service import Service

router = make_router()


def _card(service: Service, deployment: Deployment, name: str) -> Json:
    model = deployment.model
    return {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "octavo",
        "root": deployment.settings.model,
        "task": deployment.task,
        "max_model_len": model.max_len,
        "backend": model.ready.backend,
        "weights": model.ready.weights,
        "kv_cache_dtype": model.ready.kv_cache_dtype,
    }


@router.get("/v1/models")
async def list_models(service: TheService) -> Response:
    """Each name of each model that has loaded."""
    if all(deployment.state != "ready" for deployment in service.deployments):
        service.deployments[0].check_ready()
    loaded = [deployment for deployment in service.deployments if deployment.task]
    cards = [_card(service, deployment, name) for deployment in loaded for name in deployment.names]
    return json_response({"object": "list", "data": cards})


@router.get("/v1/models/{name:path}")
async def get_model(name: str, service: TheService) -> Response:
    deployment = service.find(name)
    return json_response(_card(service, deployment, name or deployment.name))


@router.get("/health")
async def health(service: TheService) -> Response:
    """Readiness: 200 once every model has loaded, for as long as any of them serves."""
    states = {deployment.name: deployment.state for deployment in service.deployments}
    details = {"models": states} if len(states) > 1 else {}
    status = 200 if service.state in ("ready", "degraded") else 503
    return json_response({"status": service.state, **details}, status)


@router.get("/livez")
async def livez() -> Response:
    """Liveness: 200 whenever the gateway runs. It replaces a failed worker by itself."""
    return json_response({"status": "alive"})


@router.get("/metrics")
async def metrics(service: TheService) -> Response:
    """Prometheus metrics."""
    text = prometheus_client.generate_latest(
        AllMetrics([each.metrics for each in service.deployments])
    )
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


@router.get("/version")
async def get_version() -> Response:
    return json_response({"version": version("octavo")})
