"""Assembles the FastAPI application."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version

from fastapi import APIRouter, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute

from octavo.gateway.api import (
    chat,
    completions,
    embeddings,
    messages,
    page,
    rerank,
    responses,
    status,
    tokens,
)
from octavo.gateway.api.openapi import describe_api
from octavo.gateway.failures import handle_failures
from octavo.gateway.middleware import AuthMiddleware
from octavo.gateway.service import Service


def create_app(
    service: Service, on_supervisor_end: Callable[[asyncio.Task[None]], None]
) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # Not awaited: the probes must answer while the model loads.
        running = asyncio.create_task(service.run())
        running.add_done_callback(on_supervisor_end)
        yield
        await service.stop(running)

    app = FastAPI(
        title="Octavo", version=version("octavo"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.openapi = functools.cache(lambda: describe_api(app))  # type: ignore[method-assign]
    app.state.service = service
    modules = chat, completions, responses, embeddings, rerank, messages, tokens, status
    routers = [module.router for module in modules]
    for router in *routers, page.router:
        app.include_router(router)
    handle_failures(app, service.refusals, [*_route_names(routers), "GET /", "GET /docs"])
    settings = service.settings
    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    app.add_middleware(AuthMiddleware, api_key=api_key, refusals=service.refusals)
    if origins := [origin.strip().rstrip("/") for origin in settings.allowed_origins if origin]:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
    return app


def _route_names(routers: list[APIRouter]) -> list[str]:
    routes = [route for router in routers for route in router.routes if isinstance(route, APIRoute)]
    return [f"{method} {route.path_format}" for route in routes for method in route.methods or ()]
