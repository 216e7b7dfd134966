"""What the back ends that run on Octavo's own engine have in common."""

import logging
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

from octavo.backends.base import Backend
from octavo.backends.plan import Footprint, MemoryNeeds, Resources, plan_resources
from octavo.config.host import Host
from octavo.config.settings import Settings, flag_name
from octavo.diagnostics.errors import OctavoError, UnsupportedModel
from octavo.engine.cache.groups import NOT_RECURRENT, CacheGroup, Full, Recurrent
from octavo.engine.clock import StepClock, WeightReads
from octavo.engine.draft_model import STEP_ROWS, DraftModel
from octavo.engine.engine import PagedEngine
from octavo.engine.grammar import GrammarCompiler
from octavo.engine.interfaces import Engine, Executor
from octavo.engine.logits_row import LogitsRow
from octavo.engine.sampling_check import check_sampling
from octavo.engine.speculation import Speculator
from octavo.models.description import Model, open_model
from octavo.protocol.messages import Request, Sampling
from octavo.simd.kernel_cache import load_kernels
from octavo.simd.linker import Kernels
from octavo.text.vocabulary import same_tokens

log = logging.getLogger(__name__)

_PREFILL_TOKENS = 64  # that a default step has room for, beside a token for every sequence


@dataclass(frozen=True)
class Loaded:
    executor: Executor
    max_model_len: int
    weight_bytes: int
    token_bytes: int  # in the cache
    is_exact: bool = True  # a row's logits do not noticeably depend on the rest of its step
    weight_reads: WeightReads | None = None


class PagedBackend(Backend):
    weight_formats: ClassVar[tuple[str, ...]]
    cache_formats: ClassVar[tuple[str, ...]]
    unquantized: ClassVar[dict[str, object]]  # the settings that come closest to the checkpoint
    usual_step_tokens: int

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        super().__init__(settings, model, host)
        self.threads = settings.threads or host.cores
        self.step_tokens = settings.max_num_batched_tokens or max(
            self.usual_step_tokens, settings.max_num_seqs + _PREFILL_TOKENS
        )
        self._draft = self._plan_draft() if settings.draft_model else None
        for name, choices in (
            ("weights", self.weight_formats),
            ("kv_cache_dtype", self.cache_formats),
        ):
            if (value := getattr(settings, name)) not in ("auto", *choices):
                raise OctavoError(
                    f"The {self.name} back end cannot use {flag_name(name)} {value}. "
                    f"Choose from: auto, {', '.join(choices)}."
                )

    @property
    def memory_needs(self) -> MemoryNeeds:
        return self._resources.needs

    @abstractmethod
    def load(self) -> Loaded:
        """Downloads and converts the model first, unless that is cached."""

    def start(self) -> Engine:
        settings, description, planned = self.settings, self.model.description, self._resources
        with ThreadPoolExecutor(1) as aside:  # on a first start, another core can compile these
            compiling = aside.submit(load_kernels, settings.cache_dir, [check_sampling])
            loaded, kernels = self.load(), compiling.result()
        if loaded.max_model_len < planned.max_model_len:
            log.warning("As prepared, the context is only %s", self._resources.reasons["Context"])
        engine = PagedEngine(
            loaded.executor,
            GrammarCompiler(
                self.model.tokenizer_file, description.vocab_size, description.eos_token_ids
            ),
            LogitsRow(description.vocab_size, kernels),
            self._clock(loaded),
            max_model_len=loaded.max_model_len,
            max_running=settings.max_num_seqs,
            step_tokens=self.step_tokens,
            speculator=Speculator(self._load_draft(kernels), loaded.is_exact)
            if settings.speculation == "lookup"
            else None,
            message_ends=description.eos_token_ids,
        )
        # Pages the weights in and times a step, ready for the first request.
        engine.add(Request(-1, [0], Sampling(max_tokens=2, seed=0, logprobs=1)))
        while engine.has_work():
            engine.step()
        return engine

    def plan_resources(
        self,
        weight_bytes: int,
        token_bytes: int,
        block_tokens: int,
        groups: tuple[CacheGroup, ...] = (Full(),),
        recurrent: Recurrent = NOT_RECURRENT,
    ) -> Resources:
        """A draft model's weights and cache count with the served model's."""
        description, draft = self.model.description, self._draft
        logits_bytes = 4 * self.step_tokens * description.vocab_size  # the largest buffer by far
        self._footprint = Footprint(
            weight_bytes,
            token_bytes,
            block_tokens,
            groups,
            self.step_tokens,
            logits_bytes,
            recurrent,
        )
        self._resources = plan_resources(
            self.settings,
            self.host,
            self._footprint,
            draft._footprint if draft else None,
            threads=self.threads,
            context_tokens=description.context_tokens,
        )
        if draft:
            self._resources.reasons["Draft model"] = draft.model.source.name
        return self._resources

    def _clock(self, loaded: Loaded) -> StepClock:
        return StepClock(self.model.description.config["hidden_size"] or 1024, loaded.weight_reads)

    def _plan_draft(self) -> "PagedBackend":
        name = self.settings.draft_model
        if self.settings.speculation == "none":
            raise OctavoError("--draft-model cannot go with --speculation none.")
        unset = dict.fromkeys(["draft_model", "revision", "kv_cache_size", "max_model_len"])
        own = {"model": name, "max_num_batched_tokens": STEP_ROWS}
        settings = self.settings.model_copy(update=unset | own)
        model = open_model(settings)
        if not same_tokens(self.model.tokenizer_file, model.tokenizer_file):
            raise OctavoError(
                f"--draft-model {name} has another tokenizer than {self.model.source.name}."
            )
        try:
            return type(self)(settings, model, self.host)
        except UnsupportedModel as refusal:
            raise UnsupportedModel(f"in --draft-model, {refusal.args[0]}") from None

    def _load_draft(self, kernels: Kernels) -> DraftModel | None:
        if not (draft := self._draft):
            return None
        share = {"kv_cache_size": self._resources.draft_cache_bytes}
        draft.settings = draft.settings.model_copy(update=share)
        loaded = draft.load()
        return DraftModel(
            loaded.executor,
            LogitsRow(self.model.description.vocab_size, kernels),
            draft._clock(loaded),
            vocab_size=draft.model.description.vocab_size,
            max_len=loaded.max_model_len,
            message_ends=self.model.description.eos_token_ids,
        )
