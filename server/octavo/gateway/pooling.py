"""The life of an embeddings or rerank request: admit, tokenize, wait for the vectors, reply."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np
import numpy.typing as npt
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from octavo.diagnostics.errors import ApiError
from octavo.diagnostics.logs import about_model
from octavo.gateway.deployment import Deployment
from octavo.gateway.exchange import Json, json_response
from octavo.gateway.served_model import ServedModel
from octavo.protocol.messages import Delta, Text

log = logging.getLogger(__name__)

Vectors = npt.NDArray[np.float32]  # [texts, size]

_QUICK_CHARACTERS, _QUICK_TEXTS = 512, 2  # take less time than a hop to another thread would


class PoolingBody(Protocol):
    """One request in one API's shapes."""

    @property
    def size(self) -> int:
        """In characters or token ids."""

    def tokenize(self, model: ServedModel) -> list[Text]: ...

    def reply(self, model: ServedModel, vectors: Vectors, tokens: int) -> Json: ...


class _Result:
    def __init__(self) -> None:
        self.vectors: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()

    def on_delta(self, delta: Delta) -> None:
        if delta.finish_reason == "error":
            self.on_failure(ApiError(delta.error))
        elif not self.vectors.cancelled():
            self.vectors.set_result(delta.vectors)

    def on_failure(self, error: ApiError) -> None:
        if not self.vectors.cancelled():
            self.vectors.set_exception(error)


class PoolingExchange(Response):
    """A request holds one place in the queue. A client that disconnects frees it at once."""

    def __init__(self, deployment: Deployment, body: PoolingBody) -> None:
        super().__init__()
        self._deployment, self._body = deployment, body
        self._outcome, self._texts, self._tokens = "abort", 0, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived_at = time.monotonic()
        with self._deployment.admit(1) as free_place:
            reply = asyncio.create_task(self._reply())
            # The body has been read, so all that can come is the disconnect.
            tasks = [reply, asyncio.ensure_future(receive())]
            try:
                await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
                if reply.done():
                    free_place()
                    await reply.result()(scope, receive, send)
            finally:
                for task in tasks:
                    task.cancel()
                if self._texts:
                    self._record(scope, time.monotonic() - arrived_at)

    async def _reply(self) -> Response:
        body, model, supervisor = self._body, self._deployment.model, self._deployment.supervisor
        texts = await self._run(body.size <= _QUICK_CHARACTERS, lambda: body.tokenize(model))
        request_id = supervisor.submit_texts(texts, result := _Result())
        self._texts, self._tokens = len(texts), sum(len(text.token_ids) for text in texts)
        try:
            vectors = np.frombuffer(await result.vectors, np.float32).reshape(len(texts), -1)
            self._outcome = "stop"
        except ApiError:
            self._outcome = "error"
            raise
        finally:
            supervisor.abort(request_id)
        return await self._run(
            len(texts) <= _QUICK_TEXTS,
            lambda: json_response(body.reply(model, vectors, self._tokens)),
        )

    async def _run[Result](self, is_quick: bool, work: Callable[[], Result]) -> Result:
        return work() if is_quick else await self._deployment.off_loop(work)

    def _record(self, scope: Scope, seconds: float) -> None:
        metrics, outcome = self._deployment.metrics, self._outcome
        metrics.outcomes[outcome].inc()
        if outcome == "stop":
            metrics.latency.observe(seconds)
            metrics.prompt_tokens.inc(self._tokens)
            metrics.prompt_lengths.observe(self._tokens)
        fields = {
            "id": scope["state"]["request_id"],
            "outcome": outcome,
            "texts": self._texts,
            "prompt_tokens": self._tokens,
            "total_s": round(seconds, 3),
        }
        with about_model(self._deployment.settings.log_label):
            log.info("%s", scope["route"].path, extra={"fields": fields})
