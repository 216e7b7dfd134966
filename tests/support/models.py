"""Tiny random checkpoints, and logits from transformers and from an executor."""

import functools
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
PROSE = " ".join(topics["execmodel"].split())
# vLLM's FP8 cache needs AVX-512.
VLLM_CACHE = "fp8_e5m2" if "avx512f" in Path("/proc/cpuinfo").read_text() else "auto"
ON_VLLM = {
    "backend": "vllm",
    "kv_cache_dtype": VLLM_CACHE,
    "kv_cache_size": "1GiB",
    "vllm_args": {"enforce_eager": True, "dtype": "float32", "block_size": 32},
}
FLOAT32_OPENVINO = {
    "backend": "openvino",
    "kv_cache_dtype": "f32",
    "openvino_properties": {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    },
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
BOS, EOS, VOCAB = 256, 257, 300
TOKENS = np.random.default_rng(0).integers(0, 256, 150).tolist()

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_GATED = {"intermediate_size": 200, "num_key_value_heads": 2}
_EXPERTS = _GATED | {"head_dim": 64, "moe_intermediate_size": 100}
_SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_LINEAR = {"rope_type": "linear", "rope_theta": 1e5, "factor": 4.0}
_MIXED = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = _SCALED | {"rope_type": "yarn"}
_GEMMA4 = _GATED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 40,
    "head_dim": 64,
    "global_head_dim": 128,
    "final_logit_softcapping": 4.0,
}
_DELTA = _GATED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 48,
}
_SHARED_EXPERT = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 100}
_SHARED_EXPERT |= {"shared_expert_intermediate_size": 90}
_CONVOLVED = _GATED | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
TINY = {
    "llama": ("llama", _GATED | {"head_dim": 64, "tie_word_embeddings": True}),
    "llama2": ("llama", {"intermediate_size": 128, "attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        _GATED
        | {
            "head_dim": 128,
            "rope_parameters": _SCALED
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "linear": ("llama", _GATED | {"hidden_size": 100, "head_dim": 80, "rope_parameters": _LINEAR}),
    "mistral": ("mistral", _GATED | {"head_dim": 64, "sliding_window": 40}),
    "qwen2": ("qwen2", _GATED | {"rope_parameters": _SCALED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", _GATED | {"head_dim": 128, "num_key_value_heads": 1}),
    "phi3": ("phi3", _GATED | {"hidden_size": 384, "sliding_window": 70}),
    "phi3_partial": ("phi3", _GATED | {"hidden_size": 256, "partial_rotary_factor": 0.75}),
    "granite": (
        "granite",
        _GATED
        | {
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "attention_multiplier": 0.1,
            "logits_scaling": 2.0,
        },
    ),
    "gemma2": (
        "gemma2",
        _GATED
        | _MIXED
        | {
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 200,
        },
    ),
    "gemma3": (
        "gemma3_text",
        _GATED
        | _MIXED
        | {
            "vocab_size": 256_000,
            "hidden_size": 64,
            "head_dim": 96,
            "query_pre_attn_scalar": 96,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
                "full_attention": _LINEAR,
            },
        },
    ),
    "granitemoe": (
        "granitemoe",
        _GATED
        | {"num_local_experts": 6, "num_experts_per_tok": 3}
        | {"residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0},
    ),
    "mixtral": ("mixtral", _GATED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": (
        "qwen3_moe",
        _EXPERTS
        | {"hidden_size": 256}
        | {"num_experts": 70, "num_experts_per_tok": 8, "norm_topk_prob": True},
    ),
    "qwen2_moe": (
        "qwen2_moe",
        _EXPERTS
        | {"num_experts": 5, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 90}
        | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "phi3_longrope": (
        "phi3",
        _GATED
        | {"hidden_size": 256, "original_max_position_embeddings": 128}
        | {
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "short_factor": np.linspace(1, 1.5, 32).tolist(),
                "long_factor": np.linspace(1.2, 8, 32).tolist(),
            }
        },
    ),
    "ministral3": (
        "ministral3",
        _GATED | {"head_dim": 64, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1}},
    ),
    "smollm3": ("smollm3", _GATED | {"no_rope_layer_interval": 2}),
    "olmo2": ("olmo2", _GATED | {"hidden_size": 512}),
    "gpt_oss": (
        "gpt_oss",
        _GATED
        | _MIXED
        | {"head_dim": 64, "num_local_experts": 6, "num_experts_per_tok": 2}
        | {"rope_parameters": _YARN | {"truncate": False}},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 40, "vocab_size_per_layer_input": VOCAB}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True, "moe_intermediate_size": 100}
        | {"num_experts": 6, "top_k_experts": 2},
    ),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA4 | {"attention_k_eq_v": True}),
    "qwen3_5": (
        "qwen3_5_text",
        _DELTA | {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _SHARED_EXPERT | {"linear_num_value_heads": 2}),
    "qwen3_next": ("qwen3_next", _DELTA | _SHARED_EXPERT | {"linear_key_head_dim": 40}),
    "lfm2": ("lfm2", _CONVOLVED | {"conv_bias": True, "block_multiple_of": 32}),
    "lfm2_moe": (
        "lfm2_moe",
        _CONVOLVED
        | {"num_dense_layers": 1, "moe_intermediate_size": 100, "routed_scaling_factor": 1.5}
        | {"num_experts": 6, "num_experts_per_tok": 2},
    ),
    "granite4": (
        "granitemoehybrid",
        _GATED
        | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
        | {"mamba_n_heads": 8, "mamba_d_state": 64, "shared_intermediate_size": 90}
        | {"num_local_experts": 6, "num_experts_per_tok": 3}
        | {"residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0},
    ),
    "nemotron3": (
        "nemotron_h",
        _EXPERTS
        | {"num_hidden_layers": 5, "hybrid_override_pattern": "ME*M-", "time_step_min": 1e-6}
        | {"mamba_num_heads": 6, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 80}
        | {"n_routed_experts": 6, "num_experts_per_tok": 2, "routed_scaling_factor": 1.5}
        | {"moe_shared_expert_intermediate_size": 90},
    ),
    "gemma": ("gemma", _GATED | {"head_dim": 32}),
    "glm": ("glm", _GATED | {"head_dim": 32}),
    "gpt_neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 40}),
    "opt": ("opt", {"ffn_dim": 256, "word_embed_proj_dim": 128}),
    "gptj": ("gptj", {"rotary_dim": 16}),
}
TINY["nemotron3_latent"] = "nemotron_h", TINY["nemotron3"][1] | {"moe_latent_size": 40}
MOE_FAMILIES = [
    name
    for name, (_, fields) in TINY.items()
    if {"num_experts_per_tok", "top_k_experts"} & fields.keys()
]
CPU_FAMILIES = [name for name in TINY if name not in ("gemma", "glm", "gpt_neo", "opt", "gptj")]


def byte_tokenizer():
    """A token for each byte. Like Llama 3's, it adds BOS, and so does its template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def _rule_out_ties(model):
    """Rounding can tip a near tie between experts, and send a token another way. So routers read
    channels that hold well-spaced levels for each token, and that no layer writes to."""
    config = model.config
    count = getattr(config, "num_experts", None) or config.num_local_experts
    levels = torch.linspace(-2, 2, count).bfloat16().float()
    for name, parameter in model.state_dict().items():
        if re.search("embed_tokens|embeddings", name):
            parameter[:, :count] = levels[torch.rand(len(parameter), count).argsort()]
        elif re.search(r"(\.gate|router(\.proj)?)\.weight", name):
            parameter[:] = torch.eye(count, config.hidden_size)[torch.randperm(count)]
        elif re.search("expert_bias|correction_bias", name):
            parameter[:] = torch.tensor([2, -2] + [0] * (count - 2))
        elif re.search(r"(o_proj|down_proj|router)[._]bias", name):
            parameter[..., :count] = 0
        elif re.search("o_proj|out_proj|down_proj|output_linear|w2|fc2_latent", name):
            is_transposed = config.model_type == "gpt_oss" and "experts" in name
            (parameter.mT if is_transposed else parameter)[..., :count, :] = 0
        elif re.search(r"post_attention_layernorm|ffn_norm|router\.scale|\d\.norm", name):
            parameter[:count] = parameter[0].item()


def build(name, has_ties=False, **changes):
    """Every parameter matters, and is exact in bfloat16 and (nearly) in float16."""
    model_type, fields = TINY[name]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | fields | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    stored_buffers = [pair for pair in model.named_buffers() if pair[0] in model.state_dict()]
    for key, tensor in [*model.named_parameters(), *stored_buffers]:
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        if key.endswith("A_log"):  # so that some heads remember hundreds of tokens
            tensor[:] = torch.linspace(-6, -1, len(tensor))
        if config.model_type.startswith("gemma4") and "q_norm" in key:
            tensor *= len(tensor) ** -0.5  # its scores have no other scale
        tensor.copy_(tensor.bfloat16())
    if name in MOE_FAMILIES and not has_ties:
        _rule_out_ties(model)
    return model


def save(model, folder, more_tokens=(), **options):
    (build(model) if isinstance(model, str) else model).save_pretrained(folder, **options)
    (tokenizer := byte_tokenizer()).add_tokens(list(more_tokens))
    tokenizer.save_pretrained(folder)
    return folder


@functools.lru_cache(2)
def reference_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    ).requires_grad_(False)


class TruncatedE5m2Cache(transformers.DynamicCache):
    """vLLM's CPU kernels keep the high byte of a float16, where Octavo's round to the nearest."""

    def update(self, keys, values, *rest, **options):
        keys, values = (
            (x.half().view(torch.int16) & -256).view(torch.half).float() for x in (keys, values)
        )
        return super().update(keys, values, *rest, **options)


def expected_logits(name, tokens, cache=None):
    return reference_model(name)(torch.tensor([tokens]), past_key_values=cache).logits[0].numpy()


def prose_tokens(name, count):
    return transformers.AutoTokenizer.from_pretrained(name)(PROSE[: 8 * count]).input_ids[:count]


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def row_errors(got, expected):
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)


def kl(got, expected):
    expected, got = (torch.tensor(np.array(x)).double().log_softmax(-1) for x in (expected, got))
    return float((expected.exp() * (expected - got)).sum(-1).mean())
