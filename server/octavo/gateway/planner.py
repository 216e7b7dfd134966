"""Has a worker divide the memory among several models, since planning imports their runtimes."""

import asyncio
import pickle

from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.gateway.start_watch import wait_for_failed_start
from octavo.gateway.worker_process import worker_process
from octavo.protocol.messages import Failed, Planned


async def plan_together(models: list[Settings]) -> list[Settings]:
    if len(models) == 1:
        return models
    async with worker_process(*models) as worker:
        watchdog = asyncio.create_task(wait_for_failed_start(worker.pid, models[0]))
        watchdog.add_done_callback(lambda task: None if task.cancelled() else worker.kill())
        try:
            async for event in worker.events():
                match event:
                    case Planned():
                        planned: list[Settings] = pickle.loads(event.settings)
                        return planned
                    case Failed():
                        raise OctavoError(event.reason)
            cause = watchdog.result() if watchdog.done() else "ended unexpectedly"
            raise OctavoError(f"Planning the models' memory {cause}.")
        finally:
            watchdog.cancel()
