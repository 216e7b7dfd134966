"""Each of llama.cpp's architectures: its family, and how its converter names and changes things."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from octavo.diagnostics.errors import OctavoError
from octavo.models.builders import Config
from octavo.models.formats.gguf import conversions as undo
from octavo.models.formats.gguf import family_configs as configs
from octavo.models.formats.gguf.config import Keys
from octavo.models.formats.gguf.conversions import Conversion
from octavo.models.formats.gguf.file import GgufFile


@dataclass(frozen=True)
class Architecture:
    model_type: str
    conversions: tuple[Conversion, ...]  # to undo, in this order
    config: Callable[[Keys], Config] = lambda keys: {}
    names: dict[str, str] = field(default_factory=dict)  # where they are not `USUAL_NAMES`


def _mlp(suffix: str, parent: str, modules: str = "gate_proj up_proj down_proj") -> dict[str, str]:
    pairs = zip(("gate", "up", "down"), modules.split(), strict=True)
    return {f"ffn_{role}_{suffix}".rstrip("_"): f"{parent}.{module}" for role, module in pairs}


def _recurrence(parent: str) -> dict[str, str]:
    modules = {"in": "in_proj", "conv1d": "conv1d", "norm": "norm", "out": "out_proj"}
    parameters = {"a": "A_log", "d": "D", "dt.bias": "dt_bias"}
    return {f"ssm_{own}": f"{parent}.{name}" for own, name in (modules | parameters).items()}


# From llama.cpp's name for a module or a single tensor to transformers', within a layer.
USUAL_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **_mlp("", "mlp"),
    **_mlp("exps", "mlp.experts.{expert}"),
    **_mlp("shexp", "mlp.shared_expert"),
    # These are outside the layers.
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}


_AFTER_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA_NAMES = _AFTER_NORMS | {"ffn_norm": "pre_feedforward_layernorm"}
_GEMMA4_NAMES = _GEMMA_NAMES | {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **_mlp("exps", "experts.{expert}"),
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GPT_OSS_NAMES = _AFTER_NORMS | {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_up_exps": "mlp.experts.{expert}.gate_up_proj",
}
_GRANITE_NAMES = {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_up_exps": "block_sparse_moe.input_linear",
    "ffn_down_exps": "block_sparse_moe.output_linear",
}
_GRANITE4_NAMES = _GRANITE_NAMES | {
    **dict.fromkeys(["ffn_gate_up", "ffn_gate_up_shexp"], "shared_mlp.input_linear"),
    **dict.fromkeys(["ffn_down", "ffn_down_shexp"], "shared_mlp.output_linear"),
    **_recurrence("mamba"),
}
_LFM2_NAMES = {
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    **{f"shortconv.{x}": f"conv.{x}" for x in ("in_proj", "conv", "out_proj")},
    "ffn_norm": "ffn_norm",
    **_mlp("", "feed_forward", "w1 w3 w2"),
    **_mlp("exps", "feed_forward.experts.{expert}", "w1 w3 w2"),
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    "token_embd_norm": "model.embedding_norm",
}
_MIXTRAL_NAMES = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    **_mlp("exps", "block_sparse_moe.experts.{expert}", "w1 w3 w2"),
}
_NEMOTRON_NAMES = {
    "attn_norm": "norm",
    **{f"attn_{x}": f"mixer.{x[0]}_proj" for x in ("q", "k", "v", "output")},
    **_recurrence("mixer"),
    **_mlp("", "mixer"),
    **_mlp("exps", "mixer.experts.{expert}"),
    **_mlp("shexp", "mixer.shared_experts"),
    "ffn_gate_inp": "mixer.gate",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "token_embd": "model.embeddings",
    "output_norm": "model.norm_f",
}
_PHI3_NAMES = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_QWEN3_5_NAMES = _AFTER_NORMS | {
    **_recurrence("linear_attn"),
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
}

_PLAIN = undo.fused_qkv, undo.fused_experts, undo.flat_shared_gate
_LLAMA = *_PLAIN, undo.paired_rope_rows
_GEMMA = *_PLAIN, undo.norm_offsets
_GRANITE = *_LLAMA, undo.split_gate_and_up
_DELTA = *_GEMMA, undo.recurrence_shapes
_QWEN3_5 = *_DELTA, undo.merged_delta_inputs, undo.tiled_value_heads

_ARCHITECTURES = {
    "gemma2": Architecture("gemma2", _GEMMA, configs.gemma2, _GEMMA_NAMES),
    "gemma3": Architecture("gemma3_text", _GEMMA, configs.gemma3, _GEMMA_NAMES),
    "gemma4": Architecture("gemma4_text", _PLAIN, configs.gemma4, _GEMMA4_NAMES),
    "gpt-oss": Architecture(
        "gpt_oss", (*_PLAIN, undo.deinterleaved_experts), configs.gpt_oss, _GPT_OSS_NAMES
    ),
    "granite": Architecture("granite", _LLAMA, configs.granite),
    "granitemoe": Architecture("granitemoe", _GRANITE, configs.granite, _GRANITE_NAMES),
    "granitehybrid": Architecture(
        "granitemoehybrid", (*_GRANITE, undo.recurrence_shapes), configs.granite4, _GRANITE4_NAMES
    ),
    "lfm2": Architecture("lfm2", (*_PLAIN, undo.recurrence_shapes), configs.lfm2, _LFM2_NAMES),
    "llama": Architecture("llama", _LLAMA),  # and Mistral, without its window
    "mistral3": Architecture("ministral3", _LLAMA, configs.ministral3),
    "nemotron_h": Architecture(
        "nemotron_h", (*_LLAMA, undo.recurrence_shapes), configs.nemotron_h, _NEMOTRON_NAMES
    ),
    "olmo2": Architecture("olmo2", _PLAIN, configs.olmo2, _AFTER_NORMS),
    "phi3": Architecture("phi3", (), configs.phi3, _PHI3_NAMES),
    "qwen2": Architecture("qwen2", _PLAIN),
    "qwen2moe": Architecture("qwen2_moe", _PLAIN, configs.qwen_experts),
    "qwen3": Architecture("qwen3", _PLAIN),
    "qwen3moe": Architecture("qwen3_moe", _PLAIN, configs.qwen_experts),
    "qwen35": Architecture("qwen3_5_text", _QWEN3_5, configs.qwen3_5, _QWEN3_5_NAMES),
    "qwen35moe": Architecture("qwen3_5_moe_text", _QWEN3_5, configs.qwen3_5, _QWEN3_5_NAMES),
    # Read as Qwen3.5, which is the same with its matrices apart, as they are in this file.
    "qwen3next": Architecture(
        "qwen3_5_moe_text", (*_DELTA, undo.grouped_delta_inputs), configs.qwen3_5, _QWEN3_5_NAMES
    ),
    "smollm3": Architecture("smollm3", _LLAMA, configs.smollm3),
}
_ARCHITECTURES |= {
    "lfm2moe": replace(_ARCHITECTURES["lfm2"], model_type="lfm2_moe"),
    "nemotron_h_moe": _ARCHITECTURES["nemotron_h"],
    "qwen3vl": _ARCHITECTURES["qwen3"],
}
_MIXTRAL = Architecture("mixtral", _LLAMA, configs.mixtral, _MIXTRAL_NAMES)


def read_architecture(file: GgufFile) -> tuple[Architecture, Keys]:
    if (name := file.get("general.architecture", str)) not in _ARCHITECTURES:
        raise OctavoError(
            f"{file.name} has the architecture {name!r:.40}. From GGUF, Octavo reads "
            f"{', '.join(sorted(_ARCHITECTURES))}. Try the model that it was made from."
        )
    keys = Keys(file)
    if not keys.get("attention.causal", bool, True) or keys.get("pooling_type", int, 0):
        raise file.unsupported("an embedding or rerank model")
    if "prism.hadamard.version" in file.metadata:
        raise file.unsupported("weights under a Hadamard transform")
    if name == "llama" and keys.size("expert_count", 0):
        return _MIXTRAL, keys
    is_granite4 = name in ("granite", "granitemoe") and (
        keys.layers_with("ffn_down_shexp") or not keys.get("rope.scaling.finetuned", bool, True)
    )
    return _ARCHITECTURES["granitehybrid" if is_granite4 else name], keys
