"""Runs prompts through a worker, and shuts it down in order, so that INC completes its files."""

import asyncio
import signal

from octavo.config.settings import Settings
from octavo.diagnostics.errors import ApiError, OctavoError
from octavo.diagnostics.logs import progress
from octavo.gateway.supervisor import Supervisor
from octavo.protocol.messages import Delta, Sampling

_READY_POLL_S = 0.1


class _Tally:
    def __init__(self) -> None:
        self.tokens = 0
        self.endings: asyncio.Queue[str | None] = asyncio.Queue()  # an error, or None

    def on_delta(self, delta: Delta) -> None:
        self.tokens += len(delta.token_ids)
        if delta.finish_reason:
            self.endings.put_nowait(delta.error if delta.finish_reason == "error" else None)

    def on_failure(self, error: ApiError) -> None:
        self.endings.put_nowait(str(error))


def generate(settings: Settings, prompts: list[list[int]], sampling: Sampling) -> int:
    """How many tokens were generated. When this ends, in any way, the worker's group is gone."""
    return asyncio.run(_generate(settings, prompts, sampling))


async def _generate(settings: Settings, prompts: list[list[int]], sampling: Sampling) -> int:
    supervisor = Supervisor(settings, on_ready=lambda _: None, on_stats=lambda _: None)
    running = asyncio.create_task(supervisor.run())
    work = asyncio.create_task(_submit_all(supervisor, prompts, sampling))
    interrupted, hurry = asyncio.Event(), asyncio.Event()

    def interrupt() -> None:
        (hurry if interrupted.is_set() else interrupted).set()
        work.cancel()

    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, interrupt)
    await asyncio.wait([running, work], return_when="FIRST_COMPLETED")
    if running.done():
        running.result()  # raises why the worker could not start
    await supervisor.stop(running, hurry)
    if interrupted.is_set():
        raise OctavoError("Interrupted. Earlier measurements are as they were.")
    return work.result()


async def _submit_all(supervisor: Supervisor, prompts: list[list[int]], sampling: Sampling) -> int:
    while not supervisor.is_ready:
        await asyncio.sleep(_READY_POLL_S)
    tally = _Tally()
    with progress(f"Measuring on {len(prompts)} prompts", len(prompts)) as advance:
        for prompt in prompts:
            supervisor.submit(prompt, sampling, "", tally)
        for _ in prompts:
            if (error := await tally.endings.get()) is not None:
                raise OctavoError(f"Measuring failed, and nothing was kept: {error}")
            advance()
    return tally.tokens
