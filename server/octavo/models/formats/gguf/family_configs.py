"""What each family's config.json has beyond `common_config`, from a GGUF file's keys."""

from typing import Annotated

from msgspec import Meta

from octavo.models.builders import Config
from octavo.models.formats.gguf.config import Keys, rope_parameters


def mixtral(keys: Keys) -> Config:
    return {"num_local_experts": keys.size("expert_count")}


def ministral3(keys: Keys) -> Config:
    """Mistral Small has this architecture too, with no growth of its queries."""
    if not (growth := keys.get("attention.temperature_scale", float, 0)):
        return {"model_type": "llama"}
    rope = {"original_max_position_embeddings": keys.context} | rope_parameters(keys)
    if under := keys.get("rope.scaling.yarn_log_multiplier", float, 0):
        rope |= {"mscale": 1.0, "mscale_all_dim": under}
    return {"rope_parameters": rope | {"llama_4_scaling_beta": growth}}


def smollm3(keys: Keys) -> Config:
    usual = [n % 4 != 3 for n in keys.layers]
    return {"no_rope_layers": [*map(int, keys.flags("attention.rope_pattern") or usual)]}


def olmo2(keys: Keys) -> Config:
    if keys.window():
        raise keys.file.unsupported("OLMo 3's sliding windows")
    return {}


def phi3(keys: Keys) -> Config:
    original = keys.original_context
    return {"sliding_window": keys.window(), "original_max_position_embeddings": original}


def gpt_oss(keys: Keys) -> Config:
    return mixtral(keys) | {
        "sliding_window": keys.window(),
        "layer_types": keys.layer_types(period=2),
        "rope_parameters": {"truncate": False} | rope_parameters(keys),  # older files do not say
    }


def qwen_experts(keys: Keys) -> Config:
    return {
        "num_experts": keys.size("expert_count"),
        "norm_topk_prob": keys.architecture != "qwen2moe",
        "moe_intermediate_size": keys.inputs("ffn_down_exps"),
        "shared_expert_intermediate_size": keys.inputs("ffn_down_shexp"),
    }


def qwen3_5(keys: Keys) -> Config:
    heads, value_size, key_heads, key_size = keys.recurrence
    return (qwen_experts(keys) if keys.size("expert_count", 0) else {}) | {
        "layer_types": keys.kinds(ssm_out="linear_attention"),
        "partial_rotary_factor": keys.rotated / keys.head_size,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": value_size,
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_size,
    }


def gemma2(keys: Keys) -> Config:
    return _gemma(keys, period=2) | _query_scale(keys, layers_of_27b=46)


def gemma3(keys: Keys) -> Config:
    rope = _gemma_rope(keys, rope_parameters(keys))
    return _gemma(keys, period=6) | _query_scale(keys, layers_of_27b=62) | rope


def gemma4(keys: Keys) -> Config:
    config, inner_sizes = _gemma(keys, period=6), keys.sizes("feed_forward_length")
    kv_heads = dict(zip(config["layer_types"], keys.kv_heads, strict=True))
    sharing = keys.get(
        "attention.shared_kv_layers", Annotated[int, Meta(ge=0, lt=len(keys.layers))], 0
    )
    # A huge divisor holds a pair still.
    turning = (keys.floats("rope_freqs.weight") or []).count(1)
    rope = {
        "rope_type": "proportional",
        "rope_theta": keys.number("rope.freq_base"),
        "partial_rotary_factor": 2 * turning / keys.head_size or 1.0,
    }
    experts = keys.size("expert_count", 0)
    return (config | _gemma_rope(keys, rope)) | {
        "head_dim": keys.size("attention.key_length_swa"),
        "global_head_dim": keys.head_size,
        "num_key_value_heads": kv_heads.get("sliding_attention", keys.kv_heads[0]),
        "num_global_key_value_heads": kv_heads.get("full_attention"),
        "attention_k_eq_v": keys.layers_with("attn_k") != keys.layers_with("attn_v"),
        "num_kv_shared_layers": sharing,
        "use_double_wide_mlp": inner_sizes[-1] != inner_sizes[0],
        "hidden_size_per_layer_input": keys.inputs("proj"),
        "vocab_size_per_layer_input": keys.vocab_size,
        "enable_moe_block": experts > 0,
        "num_experts": experts,
        "top_k_experts": keys.size("expert_used_count", 0),
        "moe_intermediate_size": keys.inputs("ffn_down_exps"),
    }


def _gemma(keys: Keys, period: int) -> Config:
    return {
        "sliding_window": keys.window(),
        "layer_types": keys.layer_types(period),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 0) or None,
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
    }


def _query_scale(keys: Keys, layers_of_27b: int) -> Config:
    """The file does not hold it. Only the largest model has an unusual one."""
    is_27b = len(keys.layers) == layers_of_27b
    return {"query_pre_attn_scalar": keys.hidden_size // keys.heads if is_27b else keys.head_size}


def _gemma_rope(keys: Keys, whole: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000.0)}
    return {"rope_parameters": {"sliding_attention": local, "full_attention": whole}}


def granite(keys: Keys) -> Config:
    return {
        "attention_multiplier": keys.number("attention.scale", keys.head_size**-0.5),
        "embedding_multiplier": keys.number("embedding_scale", 1.0),
        "residual_multiplier": keys.number("residual_scale", 1.0),
        "logits_scaling": keys.number("logit_scale"),
        "num_local_experts": keys.size("expert_count", 0),
    }


def granite4(keys: Keys) -> Config:
    has_rope = keys.get("rope.scaling.finetuned", bool, True)
    config = granite(keys) | {
        "layer_types": keys.kinds(ssm_out="linear_attention"),
        "position_embedding_type": "rope" if has_rope else "nope",
        "shared_intermediate_size": keys.inputs("ffn_down_shexp") or keys.inputs("ffn_down"),
        "mamba_n_heads": 1,  # transformers checks this even where no layer needs it
    }
    if not keys.layers_with("ssm_out"):
        return config
    heads, value_size, groups, state_size = keys.recurrence
    return config | {
        "mamba_expand": heads * value_size // keys.hidden_size,
        "mamba_n_heads": heads,
        "mamba_d_head": value_size,
        "mamba_n_groups": groups,
        "mamba_d_state": state_size,
        "mamba_d_conv": keys.size("ssm.conv_kernel"),
        "mamba_conv_bias": bool(keys.layers_with("ssm_conv1d", "bias")),
    }


def nemotron_h(keys: Keys) -> Config:
    heads, value_size, groups, state_size = keys.recurrence
    kinds = keys.kinds(ssm_out="linear_attention", ffn_down_exps="moe", ffn_down="mlp")
    return {
        "layers_block_type": kinds,
        "rope_parameters": None,
        "layer_norm_epsilon": keys.epsilon,
        "intermediate_size": keys.inputs("ffn_down"),
        "mamba_num_heads": heads,
        "mamba_head_dim": value_size,
        "n_groups": groups,
        "ssm_state_size": state_size,
        "conv_kernel": keys.size("ssm.conv_kernel"),
        "use_conv_bias": bool(keys.layers_with("ssm_conv1d", "bias")),
        "n_routed_experts": keys.size("expert_count", 0),
        "moe_intermediate_size": keys.inputs("ffn_down_exps"),
        "moe_shared_expert_intermediate_size": keys.inputs("ffn_down_shexp"),
        "moe_latent_size": keys.inputs("ffn_latent_up") or None,
        "n_group": keys.size("expert_group_count", 1),
        "topk_group": keys.size("expert_group_used_count", 1),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, True),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1.0),
    }


def lfm2(keys: Keys) -> Config:
    return {
        "layer_types": keys.kinds(**{"shortconv.conv": "conv"}),
        "norm_eps": keys.epsilon,
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": bool(keys.layers_with("shortconv.conv", "bias")),
        "num_experts": keys.size("expert_count", 0),
        "num_dense_layers": len(keys.layers_with("ffn_down")),
        "moe_intermediate_size": keys.inputs("ffn_down_exps"),
        "use_expert_bias": bool(keys.layers_with("exp_probs_b", "bias")),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1.0),
    }
