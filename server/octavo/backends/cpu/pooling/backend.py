"""Plans and loads an embedding or rerank model on `cpu`."""

import logging
import pickle
from dataclasses import dataclass
from pathlib import Path

from octavo.backends.cpu.entry import weights_key
from octavo.backends.cpu.numa import interleave_memory
from octavo.backends.cpu.pooling.checks import check_encoder
from octavo.backends.cpu.pooling.encoder import CpuEncoder, Unquantized
from octavo.backends.cpu.pooling.spread import SpreadEncoder
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.recipes import recipes
from octavo.backends.cpu.weights import Weights
from octavo.backends.plan import Plan
from octavo.backends.pooling import PoolingBackend
from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import UnsupportedModel
from octavo.engine.pooling import Encoder
from octavo.models import encoders
from octavo.models.description import Model
from octavo.models.formats.quantization import check_readable
from octavo.models.store import code_digest, ensure_entry
from octavo.simd.kernel_cache import expected_instruction_set, load_kernels

log = logging.getLogger(__name__)

PREPARED_FILE = "prepared.pickle"

_AUTO_WEIGHTS = "the default; layers that it would harm stay in bf16"
# A step gives each thread about this many products, or 50 ms, but no more or fewer tokens than:
_STEP_PRODUCTS, _LEAST_THREAD_TOKENS, _MOST_THREAD_TOKENS = 6 * 10**9, 96, 512
_HERE, _MODELS = Path(__file__).parent, Path(encoders.__file__).parent
_MADE_BY = [*_HERE.glob("*.py"), _MODELS / "encoders.py", *_MODELS.glob("pooler*.py")]


@dataclass(frozen=True)
class Prepared:
    """What an entry of the disk cache holds beside its weights."""

    small: Unquantized
    bf16_layers: list[int]
    error: float  # from the bf16 model: of 1 - cosine, or of a score's logit


class CpuPoolingBackend(PoolingBackend):
    name = "cpu"
    weight_formats = "int8", "bf16"

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        if model.source.is_openvino_ir:
            raise UnsupportedModel("the model is OpenVINO IR")
        config, weights = model.description.config, settings.weights
        self._spec = spec = encoders.read_encoder_spec(config)
        check_readable(config)
        super().__init__(settings, model, host)
        products = sum(recipe.size for layer in spec.layers for recipe in recipes(layer).values())
        each = min(max(_STEP_PRODUCTS // products, _LEAST_THREAD_TOKENS), _MOST_THREAD_TOKENS)
        self.step_tokens = settings.max_num_batched_tokens or each * self.threads
        self._max_rows = max(self.step_tokens, self.max_model_len)

        weight_bytes = products * (2 if weights == "bf16" else 1)
        weight_bytes += 2 * spec.vocab_size * spec.hidden_size
        widths = (len(x.inputs) + len(x.outputs) for x in recipes(spec.layers[0]).values())
        kernels = expected_instruction_set(settings.cache_dir, [check_encoder])
        self.plan = plan = Plan("int8" if weights == "auto" else weights, "none", {})
        reason = _AUTO_WEIGHTS if weights == "auto" else "from --weights"
        plan.reasons = {
            "Back end": f"with {kernels.name} kernels",
            "Weights": f"{plan.weights} ({reason})",
            **self.plan_resources(
                weight_bytes, 4 * sum(widths) * (self._max_rows + self.step_tokens)
            ),
        }

    def load(self) -> Encoder:
        settings, model, spec = self.settings, self.model, self._spec
        interleave_memory(self.host.own_nodes)
        kernels = load_kernels(settings.cache_dir, [check_encoder])
        key = weights_key(settings.weights), code_digest(_MADE_BY), model.description_dir.name
        builder = "octavo.backends.cpu.pooling.prepare:build"
        job = model, settings.weights, self.threads, settings.cache_dir
        folder = ensure_entry(settings, model.source, f"cpu-{settings.weights}", key, builder, *job)
        prepared: Prepared = pickle.loads((folder / PREPARED_FILE).read_bytes())
        if settings.weights != "bf16":
            log.info(
                "Measured cost of int8 weights%s: %s %.2g",
                f" (layers {prepared.bf16_layers} in bf16)" if prepared.bf16_layers else "",
                "1 - cosine" if self.pooling.task == "embed" else "logit error",
                prepared.error,
            )
        weights = Weights(spec, folder)

        def encoder(threads: int, rows: int) -> Encoder:
            return CpuEncoder(spec, weights, prepared.small, Workspace(kernels, threads, rows))

        together, rows = encoder(self.threads, self._max_rows), self.step_tokens // self.threads + 1
        if self.threads == 1:
            return together
        return SpreadEncoder(together, [encoder(1, rows) for _ in range(self.threads)], rows)
