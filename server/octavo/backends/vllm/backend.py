"""Turns settings into vLLM's engine arguments. vLLM itself is imported only by `start`."""

import functools
import importlib.util
import math
import os
from typing import Any

from octavo.backends.base import Backend
from octavo.backends.plan import MemoryNeeds, Plan, modest_cache_bytes, size_text, wanted_context
from octavo.config.host import Host
from octavo.config.settings import Settings, flag_name
from octavo.diagnostics.errors import OctavoError
from octavo.engine.grammar import GrammarCompiler
from octavo.engine.interfaces import Engine
from octavo.models.description import Model
from octavo.models.standard_folder import open_standard_folder
from octavo.protocol.messages import SHUTDOWN_TIMEOUT_S

# vLLM's arguments, and the settings that they come from.
_FROM_SETTINGS = {
    "kv_cache_dtype": "kv_cache_dtype",
    "kv_cache_memory_bytes": "kv_cache_size",
    "max_model_len": "max_model_len",
    "max_num_seqs": "max_num_seqs",
    "max_num_batched_tokens": "max_num_batched_tokens",
    "tensor_parallel_size": "tensor_parallel_size",
}
# Changing these would break a promise that the gateway makes.
_FIXED = (
    "model",
    "revision",
    "tokenizer",
    "skip_tokenizer_init",
    "trust_remote_code",
    "structured_outputs_config",
    "logprobs_mode",
    "max_logprobs",
)
_COUNTS = "block_size", "data_parallel_size", "pipeline_parallel_size"  # which plans compute with
# Each wait must end before the one around it: the gateway's, the engine core's, its workers'.
_CORE_SHUTDOWN_S = SHUTDOWN_TIMEOUT_S - 5
_WORKER_SHUTDOWN_S = _CORE_SHUTDOWN_S - 5
_WORKING_BYTES = 2 << 30  # on a CPU: the processes of a rank, each with its torch, and activations
_LONGEST_THAT_FITS = -1  # as max_model_len


class VllmBackend(Backend):
    name = "vllm"
    usual_cache = "vLLM's choice; on a CPU, under half of what the weights leave"

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        super().__init__(settings, model, host)
        if settings.weights != "auto":
            raise OctavoError(
                f"The {self.name} back end takes the weights' format from the checkpoint. "
                "Drop --weights."
            )
        context = wanted_context(settings, model.description.context_tokens)
        given = {name: getattr(settings, setting) for name, setting in _FROM_SETTINGS.items()}
        self.arguments: dict[str, Any] = {
            name: int(value) if isinstance(value, int) else value  # a ByteSize does not serialize
            for name, value in given.items()
            if value is not None
        }
        if settings.enforce_eager:
            self.arguments["enforce_eager"] = True
        self.arguments |= _checked(settings.vllm_args)
        share = settings.gpu_memory_utilization
        if share and self.arguments.setdefault("gpu_memory_utilization", share) != share:
            raise OctavoError("--gpu-memory-utilization is also in --vllm-args. Drop one.")
        # What the user has set in the environment wins over these.
        self.environment = {
            name: os.environ.get(name, value)
            for name, value in {
                "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": str(_WORKER_SHUTDOWN_S),
                "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # the worker has threads by now
                # One machine runs it all, so its processes need not listen on the network.
                "VLLM_HOST_IP": "127.0.0.1",
                "GLOO_SOCKET_IFNAME": "lo",
            }.items()
        }
        size = settings.kv_cache_size
        self._has_cache_size = bool(size) or "gpu_memory_utilization" in self.arguments
        usual = "what --gpu-memory-utilization leaves" if self._has_cache_size else self.usual_cache
        self.plan = Plan(
            "checkpoint",
            settings.kv_cache_dtype,
            {
                "Back end": f"tensor parallel size {settings.tensor_parallel_size}",
                "Weights": "as the checkpoint",
                "KV cache": settings.kv_cache_dtype,
                "Cache memory": size_text(size) if size else usual,
                "Context": f"{context:,} tokens",
            },
        )

    @property
    def memory_needs(self) -> MemoryNeeds:
        weight_bytes, size = self.model.source.weight_bytes(), self.settings.kv_cache_size
        return MemoryNeeds(weight_bytes, _WORKING_BYTES, size or 0, has_elastic_cache=not size)

    def prepare(self) -> None:
        open_standard_folder(self.settings, self.model)

    def defaults_on_a_cpu(self) -> dict[str, int]:
        """vLLM's own default takes over nine tenths of the memory."""
        if self._has_cache_size or os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            return {}
        ranks = math.prod(
            self.arguments.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline")
        )
        replicas = self.arguments.get("data_parallel_size", 1)
        # Each rank keeps to one NUMA node.
        memory_bytes = self.host.memory_bytes // max(ranks * replicas, self.host.numa_nodes)
        widening = 2 if self.arguments.get("dtype") in ("float32", "float") else 1
        weight_bytes = widening * self.model.source.weight_bytes() // ranks
        if (room_bytes := memory_bytes - weight_bytes - _WORKING_BYTES) <= 0:
            raise OctavoError(
                f"Too little memory: {size_text(memory_bytes)} ({self.host.memory_reason}) cannot "
                f"hold {size_text(weight_bytes)} of weights and {size_text(_WORKING_BYTES)} to "
                "work in, for each rank. To try anyway, set --kv-cache-size."
            )
        return {
            "kv_cache_memory_bytes": modest_cache_bytes(room_bytes, memory_bytes),
            "max_model_len": _LONGEST_THAT_FITS,
        }

    def start(self) -> Engine:
        if not importlib.util.find_spec("vllm"):
            raise OctavoError(
                f"The {self.name} back end needs vLLM, which is not installed. "
                "Install the build for your hardware beside Octavo."
            )
        folder = open_standard_folder(self.settings, self.model)
        os.environ.update(self.environment)
        from octavo.backends.vllm.engine import VllmEngine, runs_on_cpu

        defaults = self.defaults_on_a_cpu() if runs_on_cpu() else {}
        arguments = defaults | self.arguments | {"model": str(folder)}
        description = self.model.description
        make_compiler = functools.partial(
            GrammarCompiler,
            self.model.tokenizer_file,
            description.vocab_size,
            description.eos_token_ids,
        )
        return VllmEngine(
            arguments, self.settings.weights_load_device, _CORE_SHUTDOWN_S, make_compiler
        )


def _checked(extra: dict[str, Any]) -> dict[str, Any]:
    arguments = {name.lstrip("-").replace("-", "_"): value for name, value in extra.items()}
    for name, value in arguments.items():
        if name in _COUNTS and not (isinstance(value, int) and value > 0):
            raise OctavoError(f"{name} in --vllm-args must be a whole number above 0.")
        if name in _FROM_SETTINGS:
            raise OctavoError(
                f"--vllm-args cannot set {name}. Use {flag_name(_FROM_SETTINGS[name])}."
            )
        if name in _FIXED:
            raise OctavoError(f"--vllm-args cannot set {name}, which Octavo decides.")
    return arguments
