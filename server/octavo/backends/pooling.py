"""What the back ends that make embeddings and rerank scores have in common."""

from abc import abstractmethod
from typing import ClassVar

from octavo.backends.base import Backend
from octavo.backends.plan import MemoryNeeds, size_text, wanted_context
from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.engine.interfaces import Engine
from octavo.engine.pooling import Encoder, PoolingEngine
from octavo.models.description import Model

_USUAL_MOST_TOKENS = 8192  # a text is one step, and a longer one would hold up others for minutes
_PROCESS_BYTES = 300 << 20  # the worker, and the tokenizer in the gateway
_SLOWEST_PRODUCTS_PER_S = 5e9  # of multiplying and adding, on one old core


class PoolingBackend(Backend):
    weight_formats: ClassVar[tuple[str, ...]]
    step_tokens: int

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        super().__init__(settings, model, host)
        assert model.description.pooling
        self.pooling, self.threads = model.description.pooling, settings.threads or host.cores
        if settings.weights not in ("auto", *self.weight_formats):
            raise OctavoError(
                f"For embeddings and rerank, the {self.name} back end cannot use --weights "
                f"{settings.weights}. Choose from: auto, {', '.join(self.weight_formats)}."
            )
        self._most_tokens = wanted_context(settings, model.description.context_tokens)
        self.max_model_len = settings.max_model_len or min(self._most_tokens, _USUAL_MOST_TOKENS)
        config, tokens = model.description.config, self.max_model_len
        hidden, layers = config["hidden_size"] or 1024, config["num_hidden_layers"] or 24
        longest_step = layers * tokens * hidden * (16 * hidden + 4 * tokens)
        self.stall_timeout = max(self.stall_timeout, longest_step / _SLOWEST_PRODUCTS_PER_S)

    @abstractmethod
    def load(self) -> Encoder:
        """Downloads and converts the model first, unless that is cached."""

    @property
    def memory_needs(self) -> MemoryNeeds:
        return self._needs

    def start(self) -> Engine:
        engine = PoolingEngine(self.load(), self.max_model_len, self.step_tokens)
        if self.pooling.task == "rerank" and (count := engine.capacity.vector_size) != 1:
            raise OctavoError(f"{self.model.source.name} gives {count} scores, and a reranker 1.")
        return engine

    def plan_resources(self, weight_bytes: int, buffer_bytes: int) -> dict[str, str]:
        """Checks that they fit. Returns the plan's reasons."""
        host, settings, pooling = self.host, self.settings, self.pooling
        self._needs = needs = MemoryNeeds(weight_bytes, _PROCESS_BYTES + buffer_bytes)
        if needs.total_bytes > host.memory_bytes:
            raise OctavoError(
                f"Too little memory: {size_text(host.memory_bytes)} ({host.memory_reason}) cannot "
                f"hold {size_text(weight_bytes)} of weights and {size_text(needs.working_bytes)} "
                "to work in."
            )
        limit = "from --max-model-len" if settings.max_model_len else "the model's limit"
        if not settings.max_model_len and self.max_model_len < self._most_tokens:
            limit = f"the default; --max-model-len allows up to {self._most_tokens:,}"
        steps = [" and ".join(pooling.modes) + " pooling" if pooling.modes else "its classifier"]
        steps += [type(module).__name__ for module in pooling.modules]
        cores = "from --threads" if settings.threads else host.cores_reason
        return {
            "Task": f"{pooling.task}, with {', then '.join(steps)}",
            "Threads": f"{self.threads} ({cores})",
            "Weights' memory": size_text(weight_bytes)
            if weight_bytes
            else "not known until they are downloaded",
            "Longest text": f"{self.max_model_len:,} tokens ({limit})",
        }
