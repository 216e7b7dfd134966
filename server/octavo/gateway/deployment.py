"""One of the served models, with its own names, worker, queue and metrics."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from octavo.config.settings import Settings
from octavo.diagnostics.errors import ApiError, Unavailable
from octavo.gateway.admission import Admission, Backlog
from octavo.gateway.metrics import Metrics
from octavo.gateway.served_model import ServedModel
from octavo.gateway.supervisor import Supervisor
from octavo.protocol.messages import Ready, Task
from octavo.text.template import read_template_file


class Deployment:
    model: ServedModel  # once `task` is known

    def __init__(self, settings: Settings, on_ready: Callable[["Deployment"], None]) -> None:
        self.settings, self._on_ready = settings, on_ready
        self.names = settings.names
        self.name = self.names[0]  # for replies and metrics
        self.task: Task | None = None  # until the model has loaded
        self.metrics = Metrics(self.name)
        places = settings.max_num_seqs + settings.max_queued_requests
        self.admission = Admission(places, Backlog(settings.max_num_seqs, places))
        self.supervisor = Supervisor(settings, self._load, self.metrics.record_stats)
        self.draining = False
        path = settings.chat_template
        self._template_override = read_template_file(path) if path else None
        self._text_threads = ThreadPoolExecutor(2, "text")  # not behind another model's backlog

    @property
    def state(self) -> str:
        if self.draining:
            return "draining"
        return "ready" if self.supervisor.is_ready else "restarting" if self.task else "loading"

    def check_ready(self) -> None:
        if (state := self.state) != "ready":
            subject = "The server" if self.draining else f"The model {self.name!r}"
            with self._naming_errors():
                raise Unavailable(f"{subject} is {state}.", code=state)

    @contextlib.contextmanager
    def admit(self, sequences: int) -> Iterator[Callable[[], None]]:
        """Holds places in the queue. Errors from within count against this model."""
        with self._naming_errors(), self.admission.admit(sequences) as free_place:
            yield free_place

    async def off_loop[Result](self, work: Callable[[], Result]) -> Result:
        """For templates, tokenizing and grammars, whose time grows with the request."""
        return await asyncio.get_running_loop().run_in_executor(self._text_threads, work)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            error.model_name = self.name
            raise

    def _load(self, ready: Ready) -> None:
        self.model = ServedModel(self.name, ready, self._template_override)
        self.task = ready.task
        self.metrics.record_ready(ready)
        self._on_ready(self)
