"""Each model family as a small description of the one decoder."""

from dataclasses import dataclass
from typing import Any

from octavo.backends.cpu.rope import Rope, read_rope
from octavo.diagnostics.errors import UnsupportedModel
from octavo.simd.vector import LANES

NO_WINDOW = 1 << 30


@dataclass(frozen=True)
class Family:
    head_norms: bool = False  # on queries and keys
    fused_tensors: bool = False  # qkv_proj and gate_up_proj
    gemma: bool = False  # norms weigh by 1 + w and follow each branch too; embeddings are scaled
    windows: bool = True  # transformers ignores `sliding_window` in the other families
    # The config keys that this family honours, beyond those that all do.
    score_cap: str = ""
    logit_cap: str = ""
    multipliers: bool = False


FAMILIES = {
    "llama": Family(windows=False),
    "mistral": Family(),
    "qwen2": Family(),
    "qwen3": Family(head_norms=True),
    "phi3": Family(fused_tensors=True),
    "granite": Family(windows=False, multipliers=True),
    "gemma2": Family(
        gemma=True, score_cap="attn_logit_softcapping", logit_cap="final_logit_softcapping"
    ),
    "gemma3_text": Family(gemma=True, head_norms=True, logit_cap="final_logit_softcapping"),
}
_IS_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}


def groups_in(size: int) -> int:
    return -(-size // LANES)


@dataclass(frozen=True)
class Architecture:
    family: Family
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    tied_head: bool
    gelu: bool
    norm_epsilon: float
    embedding_scale: float
    branch_scale: float
    score_scale: float
    logit_scale: float
    score_cap: float
    logit_cap: float
    ropes: tuple[Rope, ...]
    layer_ropes: tuple[int, ...]  # an index into `ropes` for each layer
    layer_windows: tuple[int, ...]
    fp8_block: tuple[int, int] | None  # of an FP8 checkpoint's scales

    @property
    def layers(self) -> int:
        return len(self.layer_windows)

    @property
    def head_groups(self) -> int:
        return groups_in(self.head_size)

    @property
    def queries_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def matrix_values(self) -> int:
        head_width = self.head_groups * LANES
        outputs = 2 * (self.heads + self.kv_heads) * head_width + 3 * self.intermediate_size
        return (self.layers * outputs + self.vocab_size) * groups_in(self.hidden_size) * LANES


def read_architecture(config: dict[str, Any]) -> Architecture:
    """Refuses whatever the decoder would not honour."""
    name = config["model_type"]
    if (family := FAMILIES.get(name)) is None:
        raise UnsupportedModel(f"the cpu back end runs {', '.join(FAMILIES)}, but not {name}")
    _check_variant(config)
    activation = config["hidden_activation" if family.gemma else "hidden_act"]
    if activation not in _IS_GELU:
        raise UnsupportedModel(f"the cpu back end has no {activation} activation")

    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    window = (family.windows and config.get("sliding_window")) or NO_WINDOW
    kinds = config.get("layer_types") if family.windows else None
    kinds = (
        kinds
        or ["sliding_attention" if window < NO_WINDOW else "full_attention"]
        * config["num_hidden_layers"]
    )
    distinct = sorted(set(kinds))
    if unknown := set(distinct) - {"full_attention", "sliding_attention"}:
        raise UnsupportedModel(f"the cpu back end has no {unknown.pop()} layers")
    rope = config["rope_parameters"]
    partial = family.fused_tensors

    score_scale = config["query_pre_attn_scalar"] ** -0.5 if family.gemma else head_size**-0.5
    multipliers = config if family.multipliers else {}
    return Architecture(
        family=family,
        hidden_size=hidden,
        intermediate_size=config["intermediate_size"],
        heads=heads,
        kv_heads=config["num_key_value_heads"],
        head_size=head_size,
        vocab_size=config["vocab_size"],
        tied_head=config["tie_word_embeddings"],
        gelu=_IS_GELU[activation],
        norm_epsilon=config["rms_norm_eps"],
        embedding_scale=hidden**0.5 if family.gemma else multipliers.get("embedding_multiplier", 1),
        branch_scale=multipliers.get("residual_multiplier", 1),
        score_scale=multipliers.get("attention_multiplier", score_scale),
        logit_scale=1 / multipliers.get("logits_scaling", 1),
        score_cap=config.get(family.score_cap) or 0,
        logit_cap=config.get(family.logit_cap) or 0,
        ropes=tuple(read_rope(rope.get(kind, rope), head_size, partial) for kind in distinct),
        layer_ropes=tuple(distinct.index(kind) for kind in kinds),
        layer_windows=tuple(window if kind == "sliding_attention" else NO_WINDOW for kind in kinds),
        fp8_block=_read_quantization(config.get("quantization_config")),
    )


def _check_variant(config: dict[str, Any]) -> None:
    for name in config.get("architectures") or []:
        if not name.endswith("ForCausalLM"):
            raise UnsupportedModel(f"{name} is not a causal language model")
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        raise UnsupportedModel("the cpu back end has no bidirectional attention")


def _read_quantization(quantization: dict[str, Any] | None) -> tuple[int, int] | None:
    """FP8 weights are widened and packed like any others. Returns their scales' block, if any."""
    if not quantization:
        return None
    method = quantization.get("quant_method")
    block = quantization.get("weight_block_size")
    if method == "compressed-tensors":
        for group in (quantization.get("config_groups") or {}).values():
            weights = group.get("weights") or {}
            if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
                method = f"{method} {weights.get('type')}{weights.get('num_bits')}"
                break
            if weights.get("strategy") not in ("tensor", "channel", "block"):
                method = f"{method} FP8 by {weights.get('strategy')}"
                break
            block = weights.get("block_structure") or block
        if quantization.get("transform_config"):
            method = f"{method} with transforms"
    if method not in ("fp8", "compressed-tensors"):
        raise UnsupportedModel(
            f"the cpu back end reads plain and FP8 checkpoints, but not {method}"
        )
    return (block[0], block[1]) if block else None
