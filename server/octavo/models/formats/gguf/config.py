"""The part of config.json that all architectures share, from a GGUF file's keys."""

from typing import Annotated, Any

from msgspec import Meta

from octavo.models.builders import Config
from octavo.models.formats.gguf.file import REQUIRED, GgufFile
from octavo.models.formats.quantized import decoded

_Positive = Annotated[float, Meta(gt=0, lt=1e30)]
_YARN_KEYS = {
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}


class Keys:
    """Those under the architecture's name. A size must fit the tensors that the file holds."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.get("general.architecture", str)
        if not (table := file.infos.get("token_embd.weight")):
            raise file.damaged("it has no tensor token_embd.weight")
        self.vocab_size = table.shape[0]
        self._largest = largest = max(max(info.shape) for info in file.infos.values())
        self._size = Annotated[int, Meta(ge=0, le=largest)]
        blocks = self.get("block_count", Annotated[int, Meta(ge=1, le=len(file.infos))])
        self.layers = range(blocks - self.size("nextn_predict_layers", 0))
        self.context = self.get("context_length", Annotated[int, Meta(ge=1)])
        original = self.get("rope.scaling.original_context_length", Annotated[int, Meta(ge=0)], 0)
        self.original_context = original or self.context
        self.epsilon = self.number("attention.layer_norm_rms_epsilon", None) or self.number(
            "attention.layer_norm_epsilon"
        )
        self.hidden_size = self.size("embedding_length")
        self.heads = max(self.sizes("attention.head_count"), default=0)
        if not (self.hidden_size and self.heads):
            raise file.damaged("it has no attention heads")
        self.head_size = self.size("attention.key_length", 0) or self.hidden_size // self.heads
        self.kv_heads = self.sizes("attention.head_count_kv", self.heads)
        if not 0 < max(self.heads, *self.kv_heads) * self.head_size <= largest:
            raise file.damaged("its attention heads do not fit its tensors")

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        return self.file.get(f"{self.architecture}.{key}", kind, default)

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        return self.get(key, _Positive, default)

    def size(self, key: str, default: Any = REQUIRED) -> int:
        return int(self.get(key, self._size, default))

    def sizes(self, key: str, default: Any = REQUIRED) -> list[int]:
        """For each layer."""
        listed = Annotated[list[self._size], Meta(min_length=len(self.layers))]  # type: ignore[name-defined]
        value = self.get(key, self._size | listed, default)
        return [value[n] if isinstance(value, list) else value for n in self.layers]

    def window(self) -> int | None:
        return self.get("attention.sliding_window", Annotated[int, Meta(ge=0)], 0) or None

    def flags(self, key: str) -> list[bool] | None:
        """For each layer."""
        flags = self.get(key, Annotated[list[bool], Meta(min_length=len(self.layers))], None)
        return flags[: len(self.layers)] if flags else None

    def layers_with(self, module: str, kind: str = "weight") -> list[int]:
        return [n for n in self.layers if f"blk.{n}.{module}.{kind}" in self.file.infos]

    def kinds(self, **by_module: str) -> list[str]:
        """Each layer's, going by its modules. The others attend."""
        found = {n: kind for module, kind in by_module.items() for n in self.layers_with(module)}
        return [found.get(n, "full_attention") for n in self.layers]

    def inputs(self, module: str) -> int:
        """Of the first such matrix. Older files have no keys for some sizes."""
        layers = self.layers_with(module)
        return self.file.infos[f"blk.{layers[0]}.{module}.weight"].shape[-1] if layers else 0

    def layer_types(self, period: int) -> list[str]:
        """Unless the file says otherwise, the last layer of each `period` has no window."""
        listed = Annotated[list[bool], Meta(min_length=len(self.layers))]
        kind = Annotated[int, Meta(ge=1)] | listed
        given = self.get("attention.sliding_window_pattern", kind, period)
        slides = [given[n] if isinstance(given, list) else (n + 1) % given for n in self.layers]
        return ["sliding_attention" if x and self.window() else "full_attention" for x in slides]

    def floats(self, tensor: str) -> list[float] | None:
        if tensor not in self.file.infos:
            return None
        if self.file.infos[tensor].shape != (self.rotated // 2,):
            raise self.file.damaged(f"{tensor} has shape {self.file.infos[tensor].shape}")
        return list(decoded(self.file.view(tensor).read(None)).tolist())

    @property
    def recurrence(self) -> tuple[int, int, int, int]:
        """The number and size of value heads, and then of key heads."""
        names = "time_step_rank", "inner_size", "group_count", "state_size"
        heads, values, key_heads, key_size = (self.size(f"ssm.{name}") for name in names)
        if not (heads and key_heads and key_heads * key_size <= self._largest):
            raise self.file.damaged("its recurrent heads do not fit its tensors")
        return heads, values // heads, key_heads, key_size

    @property
    def rotated(self) -> int:
        """Of a head's channels."""
        return min(self.size("rope.dimension_count", 0), self.head_size) or self.head_size


def common_config(keys: Keys) -> Config:
    config = {
        "vocab_size": keys.vocab_size,
        "hidden_size": keys.hidden_size,
        "num_hidden_layers": len(keys.layers),
        "num_attention_heads": keys.heads,
        "num_key_value_heads": max(keys.kv_heads),
        "head_dim": keys.head_size,
        "max_position_embeddings": keys.context,
        "rms_norm_eps": keys.epsilon,
        "rope_parameters": rope_parameters(keys),
        "tie_word_embeddings": "output.weight" not in keys.file.infos,
        "intermediate_size": keys.sizes("feed_forward_length", 0)[0] or None,
        "num_experts_per_tok": keys.size("expert_used_count", 0) or None,
    }
    # A family's usual token ids need not be this file's.
    no_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    return {name: value for name, value in config.items() if value is not None} | no_tokens


def rope_parameters(keys: Keys) -> Config:
    rope = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 10000.0)}
    if keys.rotated != keys.head_size:
        rope["partial_rotary_factor"] = keys.rotated / keys.head_size
    scaled = rope | {"original_max_position_embeddings": keys.original_context}

    # Llama 3's scaling is stored as a divisor for each frequency. LongRoPE has two such lists.
    divisors = keys.floats("rope_freqs.weight")
    if long := keys.floats("rope_factors_long.weight") or divisors:
        return scaled | {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": keys.floats("rope_factors_short.weight") or long,
            "factor": keys.context / keys.original_context,
            "attention_factor": keys.number("rope.scaling.attn_factor", 1.0),
        }
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0))
    match keys.get("rope.scaling.type", str, "linear") if factor > 0 else "none":
        case "none":
            return rope
        case "linear":
            return rope | {"rope_type": "linear", "factor": factor}
        case "yarn":
            given = {name: keys.number(f"rope.scaling.{x}", None) for name, x in _YARN_KEYS.items()}
            given["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, None)
            given = {name: value for name, value in given.items() if value is not None}
            return scaled | {"rope_type": "yarn", "factor": factor} | given
        case other:
            raise keys.file.unsupported(f"{other!r:.40} RoPE scaling")
