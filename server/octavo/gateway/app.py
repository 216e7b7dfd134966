"""Assembles the FastAPI application."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from octavo.gateway.api import chat, completions, messages, page, responses, status, tokens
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

    app = FastAPI(title="Octavo", version=version("octavo"), lifespan=lifespan, redoc_url=None)
    app.state.service = service
    for module in completions, chat, responses, messages, tokens, status, page:
        app.include_router(module.router)
    handle_failures(app, service)
    settings = service.settings
    app.add_middleware(
        AuthMiddleware, api_key=settings.api_key.get_secret_value() if settings.api_key else None
    )
    if origins := [origin.strip().rstrip("/") for origin in settings.allowed_origins if origin]:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
    return app
