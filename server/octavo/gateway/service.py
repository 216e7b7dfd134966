"""What all routes share: the worker, the loaded model, admission and metrics."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from octavo.config.settings import Settings
from octavo.diagnostics.errors import NotFound, Unavailable
from octavo.gateway.admission import Admission
from octavo.gateway.metrics import Metrics
from octavo.gateway.served_model import ServedModel
from octavo.gateway.supervisor import Supervisor
from octavo.protocol.messages import Ready
from octavo.text.template import read_template_file

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings, url: str) -> None:
        self.settings, self._url = settings, url
        self.name = settings.served_model_name or settings.model
        self.started_at = int(time.time())
        self.metrics = Metrics(self.name)
        self.admission = Admission(settings.max_num_seqs + settings.max_queued_requests)
        self.supervisor = Supervisor(settings, self._load, self.metrics.record_stats)
        self.draining = False
        self.hurry = asyncio.Event()  # set by a second signal
        path = settings.chat_template
        self._template_override = read_template_file(path) if path else None
        self._model: ServedModel | None = None
        self._text_threads = ThreadPoolExecutor(2, "text")

    @property
    def state(self) -> str:
        if self.draining:
            return "draining"
        return "ready" if self.supervisor.is_ready else "restarting" if self._model else "loading"

    def model(self, name: str | None = None) -> ServedModel:
        """For a new request, which may name the model that it wants."""
        if name and name != self.name:
            message = f"The model {name[:200]!r} is not served here; {self.name!r} is."
            raise NotFound(message, param="model", code="model_not_found")
        if self.state != "ready" or not self._model:
            raise Unavailable(f"The server is {self.state}.", code=self.state)
        return self._model

    async def off_loop[Result](self, work: Callable[[], Result]) -> Result:
        """For templates, tokenizing and grammars, whose time grows with the request."""
        return await asyncio.get_running_loop().run_in_executor(self._text_threads, work)

    async def drain(self) -> None:
        """Refuse new work, let accepted work finish, and fail what is left at the deadline."""
        self.draining = True
        log.info("Draining %d sequences", self.admission.held)
        waits = [asyncio.create_task(event.wait()) for event in (self.admission.idle, self.hurry)]
        await asyncio.wait(
            waits, timeout=self.settings.drain_timeout, return_when="FIRST_COMPLETED"
        )
        for wait in waits:
            wait.cancel()
        self.supervisor.close(Unavailable("The server is shutting down.", code="draining"))

    def _load(self, ready: Ready) -> None:
        self._model = ServedModel(ready, self._template_override)
        self.metrics.record_ready(ready)
        log.info("Serving %s at %s", self.name, self._url)
