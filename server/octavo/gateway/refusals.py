"""Counts the requests that get an error status, and logs them at a bounded rate."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Callable

from starlette.types import Scope

from octavo.diagnostics.errors import ApiError
from octavo.gateway.metrics import REJECTIONS, Metrics

log = logging.getLogger(__name__)

_MOST_LINES = 20  # for each status, so that a flood of one kind hides no other
_PERIOD_S = 10
# The start of a path to a field, up to any key that the client made up.
_FIELD = re.compile(r"[a-z_]{1,40}(\.([a-z_]{1,40}|\d{1,9})(?=\.|$)){0,8}")


class Refusals:
    def __init__(self, metrics_for: Callable[[ApiError], Metrics]) -> None:
        self._metrics_for = metrics_for
        self._counts: Counter[int] = Counter()  # in each status's present period

    def record(self, error: ApiError, request_id: str, scope: Scope) -> None:
        status = error.status
        self._metrics_for(error).rejections[REJECTIONS.get(status, "bad_request")].inc()
        self._counts[status] += 1
        if self._counts[status] == 1:
            asyncio.get_running_loop().call_later(_PERIOD_S, self._end_period, status)
        if self._counts[status] > _MOST_LINES:
            return
        field = _FIELD.match(error.param or "")
        fields = {
            "id": request_id,
            "status": status,
            "cause": error.cause,
            "param": field and field[0],
            "method": scope.get("method"),
            "path": scope["route"].path if "route" in scope else scope.get("path", "")[:100],
            "client": (scope.get("client") or [None])[0],
        }
        log.warning("Refused", extra={"fields": {k: v for k, v in fields.items() if v}})

    def _end_period(self, status: int) -> None:
        if (unlogged := self._counts.pop(status) - _MOST_LINES) > 0:
            fields = {"status": status, "count": unlogged}
            log.warning("Refused more than were logged", extra={"fields": fields})
