"""The page at `/`, to try the model on."""

import base64
import hashlib
from importlib.resources import files

from fastapi.responses import HTMLResponse

from octavo.gateway.api.routing import make_router

router = make_router()

_PAGE = files(__package__).joinpath("page.html").read_text(encoding="utf-8")


def _source(tag: str) -> str:
    """The policy's name for the page's own script or style."""
    text = _PAGE.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_POLICY = (
    f"default-src 'none'; script-src {_source('script')}; style-src {_source('style')}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
)


@router.get("/", include_in_schema=False)
async def page() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _POLICY})
