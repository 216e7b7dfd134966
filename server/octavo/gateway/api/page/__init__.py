"""The page at `/`, to try a model on, and Swagger UI at `/docs`. Neither needs the internet."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

from fastapi import Response
from fastapi.responses import FileResponse

from octavo.diagnostics.errors import NotFound
from octavo.gateway import limits
from octavo.gateway.admission import Admission
from octavo.gateway.api.page import markdown
from octavo.gateway.api.routing import RequestModel, TheService, make_router
from octavo.gateway.exchange import json_response

router = make_router(include_in_schema=False)

_OWN_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
_SWAGGER_FILES = "swagger-ui-bundle.js", "swagger-ui.css"
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "cache-control": "no-cache",  # or a browser could mix two versions' scripts
}
_markdown_thread = ThreadPoolExecutor(1, "markdown")
_waiting_texts = Admission(limits.MARKDOWN_TEXTS)


class Markdown(RequestModel):
    text: str


@router.get("/")
async def page() -> Response:
    return await static_file("page.html")


@router.get("/docs")
async def docs() -> Response:
    return await static_file("docs.html")


@router.get("/static/{name}")
async def static_file(name: str) -> Response:
    if name in _SWAGGER_FILES:
        return FileResponse(str(files("fastapi_offline") / "static" / name), headers=_HEADERS)
    if name not in _OWN_FILES:
        raise NotFound("The page has no such file.")
    return FileResponse(_OWN_FILES[name], headers=_HEADERS)


@router.post("/page/markdown")
async def render_markdown(body: Markdown, service: TheService) -> Response:
    with _waiting_texts.admit(1):
        html = await asyncio.wrap_future(_markdown_thread.submit(markdown.to_html, body.text))
    return json_response({"html": html})
