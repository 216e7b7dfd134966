"""What the back ends that run on Octavo's own engine have in common."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from octavo.backends.base import Backend
from octavo.backends.plan import Resources, plan_resources
from octavo.config.host import Host
from octavo.config.settings import Settings, flag_name
from octavo.diagnostics.errors import OctavoError, UnsupportedModel
from octavo.engine import sampling_kernels
from octavo.engine.draft_model import STEP_ROWS, DraftModel
from octavo.engine.engine import PagedEngine
from octavo.engine.grammar import GrammarCompiler
from octavo.engine.interfaces import Engine, Executor
from octavo.engine.speculation import Speculator
from octavo.models.description import Model, open_model
from octavo.protocol.messages import Request, Sampling
from octavo.simd.compiler import cache_machine_code
from octavo.text.vocabulary import same_tokens


@dataclass(frozen=True)
class Loaded:
    executor: Executor
    max_model_len: int
    weight_bytes: int
    token_bytes: int  # in the cache
    is_exact: bool = True  # a row's logits do not noticeably depend on the rest of its step


class PagedBackend(Backend):
    weight_formats: ClassVar[tuple[str, ...]]
    cache_formats: ClassVar[tuple[str, ...]]
    unquantized: ClassVar[dict[str, object]]  # the settings that come closest to the checkpoint
    usual_step_tokens: ClassVar[int]

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        super().__init__(settings, model, host)
        self.threads = settings.threads or host.cores
        self.step_tokens = settings.max_num_batched_tokens or self.usual_step_tokens
        self._block_count: int | None = None  # a draft model's is the served model's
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

    @abstractmethod
    def load(self) -> Loaded:
        """Downloads and converts the model first, unless that is cached."""

    def start(self) -> Engine:
        loaded, settings, description = self.load(), self.settings, self.model.description
        cache_machine_code(settings.cache_dir, *sampling_kernels.ENTRIES)
        vocab_size = description.vocab_size
        engine = PagedEngine(
            loaded.executor,
            GrammarCompiler(self.model.tokenizer_file, vocab_size, description.eos_token_ids),
            vocab_size=vocab_size,
            hidden_size=_hidden_size(self.model),
            max_model_len=loaded.max_model_len,
            max_running=settings.max_num_seqs,
            step_tokens=self.step_tokens,
            speculator=Speculator(self._load_draft(loaded), loaded.is_exact)
            if settings.speculation == "lookup"
            else None,
        )
        # Loads the kernels, pages the weights in and times a step, ready for the first request.
        engine.add(Request(-1, [0], Sampling(max_tokens=2, logprobs=1)))
        while engine.has_work():
            engine.step()
        return engine

    def plan_resources(self, weight_bytes: int, token_bytes: int, block_tokens: int) -> Resources:
        """A draft model's weights and cache count with the served model's."""
        self._weight_bytes, self._token_bytes = weight_bytes, token_bytes
        if draft := self._draft:
            weight_bytes += draft._weight_bytes
            token_bytes += draft._token_bytes
        resources = plan_resources(
            self.settings,
            self.host,
            threads=self.threads,
            context_tokens=self.model.description.context_tokens,
            weight_bytes=weight_bytes,
            token_bytes=token_bytes,
            block_tokens=block_tokens,
            block_count=self._block_count,
        )
        if draft:
            resources.reasons["Draft model"] = draft.model.source.name
        return resources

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

    def _load_draft(self, served: Loaded) -> DraftModel | None:
        if not (draft := self._draft):
            return None
        draft._block_count = served.executor.block_count
        loaded = draft.load()
        return DraftModel(
            loaded.executor,
            own_vocab_size=draft.model.description.vocab_size,
            vocab_size=self.model.description.vocab_size,
            hidden_size=_hidden_size(draft.model),
            max_len=loaded.max_model_len,
        )


def _hidden_size(model: Model) -> int:
    return model.description.config["hidden_size"] or 1024
