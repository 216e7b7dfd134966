"""What all routes share: the served models, and the way from a request to one of them."""

import asyncio
import logging
import time
from collections.abc import Sequence

from octavo.config.settings import Settings
from octavo.diagnostics.errors import ApiError, BadRequest, NotFound, OctavoError, Unavailable
from octavo.diagnostics.logs import about_model
from octavo.gateway.deployment import Deployment
from octavo.gateway.metrics import Metrics
from octavo.gateway.planner import plan_together
from octavo.gateway.refusals import Refusals
from octavo.protocol.messages import Task

log = logging.getLogger(__name__)

_RETRY_S = 60
_ABILITIES: dict[Task, tuple[str, str]] = {
    "generate": ("generate text", "/v1/chat/completions"),
    "embed": ("make embeddings", "/v1/embeddings"),
    "rerank": ("rerank", "/v1/rerank"),
}


class Service:
    def __init__(self, models: Sequence[Settings], url: str) -> None:
        self.settings = models[0]  # for those of the server, which all models have alike
        self.deployments = [Deployment(settings, self._announce) for settings in models]
        self.started_at = int(time.time())
        self.hurry = asyncio.Event()  # set by a second signal
        self.refusals = Refusals(self._metrics_for)
        self._url = url
        self._by_name = {name: each for each in self.deployments for name in each.names}
        self._running: dict[Deployment, asyncio.Task[None]] = {}

    @property
    def state(self) -> str:
        """That of every model, or else "degraded" while some restart and the others serve."""
        states = {deployment.state for deployment in self.deployments}
        if len(states) == 1:
            return states.pop()
        return "loading" if "loading" in states else "degraded"

    def find(self, name: str | None, task: Task | None = None) -> Deployment:
        """A model that is ready for a new request: the one it names, or the first that can."""
        if not name:
            able = (each for each in self.deployments if not task or each.task in (task, None))
            deployment = next(able, self.deployments[0])
        elif not (named := self._by_name.get(name)):
            served = f"{_listed(list(self._by_name))} {'are' if len(self._by_name) > 1 else 'is'}"
            message = f"The model {name[:200]!r} is not served here; {served}."
            raise NotFound(message, param="model", code="model_not_found")
        else:
            deployment = named
        if task and deployment.task and deployment.task != task:
            ability, (_, route) = _ABILITIES[task][0], _ABILITIES[deployment.task]
            others = [each.name for each in self.deployments if each.task == task]
            raise BadRequest(
                f"The model {deployment.name!r} cannot {ability}: it is for {route}. "
                f"{_listed(others) or 'No model that is loaded here'} can.",
                param="model",
                code="model_not_supported",
            )
        deployment.check_ready()
        return deployment

    def _metrics_for(self, error: ApiError) -> Metrics:
        """An error that came before a model was chosen counts against the first."""
        return self._by_name.get(error.model_name, self.deployments[0]).metrics

    async def run(self) -> None:
        """Until `stop`. Raises OctavoError when there is no point in going on."""
        planned = await plan_together([each.settings for each in self.deployments])
        self._running = {
            each: asyncio.create_task(self._keep_serving(each, settings))
            for each, settings in zip(self.deployments, planned, strict=True)
        }
        await asyncio.gather(*self._running.values())

    async def _keep_serving(self, deployment: Deployment, planned: Settings | None) -> None:
        """A model that keeps failing does not end the server while another serves."""
        with about_model(deployment.settings.log_label):
            while True:
                try:
                    return await deployment.supervisor.run(planned)
                except OctavoError as error:
                    if self.state not in ("degraded", "draining"):
                        raise
                    log.error("%s Trying again in %d s", error, _RETRY_S)
                await asyncio.sleep(_RETRY_S)
                planned = None

    async def stop(self, running: asyncio.Task[None]) -> None:
        """Ends the task that runs `run`, and every worker."""
        pairs = self._running.items()
        await asyncio.gather(*(each.supervisor.stop(task, self.hurry) for each, task in pairs))
        running.cancel()  # it may still be planning
        await asyncio.wait([running])

    async def drain(self) -> None:
        """Refuse new work, let accepted work finish, and fail what is left at the deadline."""
        for deployment in self.deployments:
            deployment.draining = True
        log.info("Draining %d sequences", sum(each.admission.held for each in self.deployments))

        async def all_idle() -> None:
            for deployment in self.deployments:
                await deployment.admission.idle.wait()

        waits = [asyncio.create_task(all_idle()), asyncio.create_task(self.hurry.wait())]
        await asyncio.wait(
            waits, timeout=self.settings.drain_timeout, return_when="FIRST_COMPLETED"
        )
        for wait in waits:
            wait.cancel()
        for deployment in self.deployments:
            deployment.supervisor.close(
                Unavailable("The server is shutting down.", code="draining")
            )

    def _announce(self, deployment: Deployment) -> None:
        log.info("Serving %s at %s", deployment.name, self._url)


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(map(repr, names[:-1])), *map(repr, names[-1:])]))
