"""An `Engine` over vLLM's `AsyncLLM`, whose event loop runs only inside `step`."""

import asyncio
import contextlib
import dataclasses
import difflib
import functools
import logging
from collections.abc import Callable
from typing import Any

from vllm.config import StructuredOutputsConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from octavo.backends.vllm.grammars import install_grammars, replay
from octavo.backends.vllm.translate import delta_of, sampling_params
from octavo.diagnostics.errors import OctavoError
from octavo.engine.grammar import GrammarCompiler, GrammarError
from octavo.protocol.messages import Capacity, Delta, Report, Request, Stats

log = logging.getLogger(__name__)

_LISTEN_S = 0.005  # the longest that a new request or an abort waits to be passed on
_WAKE_S = 1
_OnStep = Callable[[SchedulerStats | None, IterationStats | None], None]


def runs_on_cpu() -> bool:
    return bool(current_platform.is_cpu())


def engine_config(arguments: dict[str, Any], load_device: str | None) -> VllmConfig:
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for name in arguments.keys() - known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise OctavoError(f"This vLLM has no engine argument {name}.{hint}")
    try:
        # This one accepts the envelope that `grammars.py` sends.
        grammars = StructuredOutputsConfig(backend="guidance")
        engine_args = AsyncEngineArgs(**arguments, structured_outputs_config=grammars)
        config = engine_args.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    except Exception as error:  # vLLM raises all kinds
        raise OctavoError(f"vLLM refuses these settings: {' '.join(str(error).split())}") from error
    if load_device:  # it has no engine argument
        config.load_config.device = load_device
    return config


class _StepListener(StatLoggerBase):  # type: ignore[misc]
    def __init__(self, on_step: _OnStep, vllm_config: VllmConfig, engine_index: int = 0) -> None:
        self._on_step = on_step

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        mm_cache_stats: object = None,
        engine_idx: int = 0,
    ) -> None:
        self._on_step(scheduler_stats, iteration_stats)

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine:
    def __init__(
        self,
        arguments: dict[str, Any],
        load_device: str | None,
        shutdown_timeout_s: float,
        make_compiler: Callable[[], GrammarCompiler],
    ) -> None:
        self._shutdown_timeout_s = shutdown_timeout_s
        self._loop = asyncio.new_event_loop()
        self._news = asyncio.Event()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._report = Report([], Stats())
        self._grammars = make_compiler()
        config = engine_config(arguments, load_device)
        install_grammars(config, make_compiler)
        try:
            self._llm = AsyncLLM.from_vllm_config(
                config,
                stat_loggers=[functools.partial(_StepListener, self._on_step)],
                disable_log_stats=False,
            )
        except RuntimeError as error:
            raise OctavoError("vLLM failed to start. Its log, above, has the cause.") from error
        cache = config.cache_config
        self.capacity = Capacity(
            config.model_config.max_model_len, cache.block_size, cache.num_gpu_blocks
        )

    def add(self, request: Request) -> None:
        self._tasks[request.id] = task = self._loop.create_task(self._follow(request))
        task.add_done_callback(lambda _: self._tasks.pop(request.id))

    def abort(self, request_id: int) -> None:
        if (task := self._tasks.get(request_id)) and not task.cancelling():
            task.cancel()  # `generate` then aborts it in the engine core
        self._news.set()  # vLLM may never have heard of it, but the gateway awaits a report

    def has_work(self) -> bool:
        stats = self._report.stats
        return bool(self._tasks or stats.running or stats.waiting or self._llm.errored)

    def step(self) -> Report | None:
        self._loop.run_until_complete(self._listen())
        if self._llm.errored:
            raise self._llm.dead_error
        if not self._news.is_set():
            return None
        self._news.clear()
        report, gauges = self._report, self._report.stats
        self._report = Report([], Stats(gauges.running, gauges.waiting, gauges.cache_usage))
        return report

    def shutdown(self) -> None:
        timeout_s, started = self._shutdown_timeout_s, self._loop.time()
        if handler := self._llm.output_handler:
            handler.cancel()  # or it would report the core's exit as a failure
        waking = self._loop.create_task(self._keep_waking())
        self._loop.run_until_complete(
            asyncio.to_thread(lambda: self._llm.shutdown(timeout=timeout_s))
        )
        waking.cancel()
        if self._loop.time() - started >= timeout_s:
            raise TimeoutError(f"vLLM was killed, since it did not shut down in {timeout_s} s.")

    async def _keep_waking(self) -> None:
        """An idle engine core can sleep through its SIGTERM. Any message makes it notice."""
        core: AsyncMPClient = self._llm.engine_core
        with contextlib.suppress(Exception):  # it has gone
            while True:
                await asyncio.sleep(_WAKE_S)
                await core.abort_requests_async(["no such request"])

    async def _listen(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LISTEN_S):
                await self._news.wait()

    async def _follow(self, request: Request) -> None:
        prompt = tokens_input(request.prompt, cache_salt=request.cache_salt or None)
        try:
            params, grammar = sampling_params(request.sampling), None
            tokens: list[int] = []
            if constraint := request.sampling.constraint:
                # First here, where its faults can be told and it holds up no thread of vLLM's.
                grammar = await asyncio.wrap_future(self._grammars.compile(constraint))
            async for output in self._llm.generate(prompt, params, request_id=str(request.id)):
                delta = delta_of(request, output)
                tokens += output.outputs[0].token_ids
                if grammar and delta.error:
                    await asyncio.to_thread(replay, grammar, tokens)
                self._tell(delta)
        except GrammarError as error:
            self._tell(error.delta(request.id))
        except (ValueError, VLLMValidationError) as error:
            message = f"vLLM refuses this request: {error}"
            self._tell(Delta(request.id, finish_reason="error", error=message, is_bad_request=True))
        except Exception:
            if not self._llm.errored:  # else `step` reports it, once
                log.exception("vLLM failed on a request")
                self._tell(Delta(request.id, finish_reason="error", error="vLLM failed."))

    def _tell(self, delta: Delta) -> None:
        self._report.deltas.append(delta)
        self._news.set()

    def _on_step(self, scheduler: SchedulerStats | None, iteration: IterationStats | None) -> None:
        stats = self._report.stats
        if iteration:
            stats.preemptions += iteration.num_preempted_reqs
        if scheduler:
            stats.running, stats.cache_usage = scheduler.num_running_reqs, scheduler.kv_cache_usage
            stats.waiting = scheduler.num_waiting_reqs + scheduler.num_skipped_waiting_reqs
            if drafted := scheduler.spec_decoding_stats:
                stats.drafts += drafted.num_drafts
                stats.draft_tokens += drafted.num_draft_tokens
                stats.accepted_tokens += drafted.num_accepted_tokens
        self._news.set()
