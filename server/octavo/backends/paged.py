"""What the back ends that run on Octavo's own engine have in common."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from octavo.backends.base import Backend
from octavo.engine import sampling_kernels
from octavo.engine.engine import PagedEngine
from octavo.engine.grammar import GrammarCompiler
from octavo.engine.interfaces import Engine, Executor
from octavo.engine.speculation import PromptLookup
from octavo.errors import OctavoError
from octavo.host import Host
from octavo.messages import Request, Sampling
from octavo.models.description import Model
from octavo.settings import Settings, flag_name
from octavo.simd.compiler import cache_machine_code


@dataclass(frozen=True)
class Loaded:
    executor: Executor
    max_model_len: int
    weight_bytes: int
    token_bytes: int  # in the cache


class PagedBackend(Backend):
    weight_formats: ClassVar[tuple[str, ...]]
    cache_formats: ClassVar[tuple[str, ...]]
    unquantized: ClassVar[dict[str, object]]  # the settings that come closest to the checkpoint
    usual_step_tokens: ClassVar[int]

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        super().__init__(settings, model, host)
        self.threads = settings.threads or host.cores
        self.step_tokens = settings.max_num_batched_tokens or self.usual_step_tokens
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
            max_model_len=loaded.max_model_len,
            max_running=settings.max_num_seqs,
            step_tokens=self.step_tokens,
            lookup=PromptLookup() if settings.speculation == "lookup" else None,
        )
        # Loads the kernels and pages the weights in, so that the first request is as quick as any.
        engine.add(Request(-1, [0], Sampling(max_tokens=1, logprobs=1)))
        while engine.has_work():
            engine.step()
        return engine
