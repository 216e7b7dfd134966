"""Embedding and rerank models on `openvino`: any that optimum-intel converts."""

import numpy as np
import openvino as ov

from octavo.backends.openvino.runtime import Runtime
from octavo.backends.plan import Plan
from octavo.backends.pooling import PoolingBackend
from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.engine.pooling import Encoder, Vectors
from octavo.models.description import Model
from octavo.models.pooler import Pooler
from octavo.models.pooler_weights import read_pooler
from octavo.protocol.messages import Text

_STEP_TOKENS = 256


class OpenVinoPoolingBackend(PoolingBackend):
    name = "openvino"
    weight_formats = "int8", "int4"

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        super().__init__(settings, model, host)
        self.step_tokens = settings.max_num_batched_tokens or _STEP_TOKENS
        self._runtime = runtime = Runtime(settings, model, self.threads)
        config, tokens = model.description.config, self.max_model_len
        row = 16 * (config["hidden_size"] or 1024) + tokens  # with one head's scores
        resources = self.plan_resources(runtime.weight_bytes, 4 * tokens * row)
        self.plan = Plan(runtime.weights, "none", runtime.reasons | resources)

    def load(self) -> Encoder:
        pooler = read_pooler(self.model, self.pooling) if self.pooling.modes else None
        return OpenVinoEncoder(self._runtime.compile(), pooler)


class OpenVinoEncoder:
    """Runs a text at a time: padding would waste work, and let a batch change the rounding."""

    def __init__(self, compiled: ov.CompiledModel, pooler: Pooler | None) -> None:
        """With no pooler, the graph ends in the model's classifier."""
        self._request, self._pooler = compiled.create_infer_request(), pooler
        self._names = [port.any_name for port in compiled.inputs]

    def forward(self, texts: list[Text]) -> list[Vectors]:
        return [self._vector(text) for text in texts]

    def shutdown(self) -> None:
        pass

    def _vector(self, text: Text) -> Vectors:
        positions = np.arange(len(text.token_ids))
        inputs = {
            "input_ids": text.token_ids,
            "attention_mask": np.ones_like(positions),
            "token_type_ids": positions >= len(positions) - text.second_tokens,
            "position_ids": positions,
        }
        given = {name: np.array([inputs[name]], np.int64) for name in self._names}
        output: Vectors = self._request.infer(given)[0][0]
        return self._pooler.pool(text, output) if self._pooler else output
