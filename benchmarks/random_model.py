"""Write random weights in a real model's shape, for timing. It has SmolLM2's tokenizer, padded.

    random_model.py FOLDER SHAPE [--layers N]

Embeddings outweigh what the layers add, so that routers spread their load as trained ones do.
"""

import argparse
import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

_LARGE = {"num_attention_heads": 32, "head_dim": 128}
SHAPES = {
    "llama-8b": _LARGE
    | {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": _LARGE
    | {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "gemma4-e2b": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_key_value_heads": 1,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "granite4-h-1b": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100_352,
        "hidden_size": 1536,
        "shared_intermediate_size": 4096,
        "num_hidden_layers": 40,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_local_experts": 0,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "tie_word_embeddings": True,
    },
    "lfm2-1.2b": {
        "model_type": "lfm2",
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
}


def config_of(shape: str, layers: int | None) -> transformers.PreTrainedConfig:
    """What a shape leaves out is transformers' default for the family."""
    fields = SHAPES[shape] | {"max_position_embeddings": 32768, "dtype": "bfloat16"}
    fields |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    layers = fields["num_hidden_layers"] = layers or fields["num_hidden_layers"]
    if shape == "gemma4-e2b":
        kinds = ["sliding_attention"] * 4 + ["full_attention"]
        fields |= {
            "layer_types": kinds * (layers // 5),
            "num_kv_shared_layers": layers * 4 // 35 * 5,
        }
    elif shape == "granite4-h-1b":
        fields["layer_types"] = ["attention" if n % 10 == 5 else "mamba" for n in range(layers)]
    return transformers.AutoConfig.for_model(**fields)


def tensor_shapes(config: transformers.PreTrainedConfig) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    return {
        n: s for n, s in shapes.items() if n != "lm_head.weight" or not config.tie_word_embeddings
    }


def write_checkpoint(folder: Path, config: transformers.PreTrainedConfig) -> None:
    _write_tokenizer(folder, config.vocab_size)
    shapes, rng = tensor_shapes(config), np.random.default_rng(0)
    noise = rng.standard_normal(2**24 + 43, np.float32)

    def tensor(name: str) -> np.ndarray:
        if len(shape := shapes[name]) == 1:
            value = -3 if "A_log" in name else 0 if "bias" in name else 1
            if "q_norm" in name and config.model_type == "gemma4_text":
                value = shape[0] ** -0.5  # its scores have no other scale
            return np.full(shape, value, ml_dtypes.bfloat16)
        scale = 2**-8 if "embed" not in name else 2**-5 if config.tie_word_embeddings else 1
        values = np.roll(noise * scale, rng.integers(len(noise))).astype(ml_dtypes.bfloat16)
        return np.resize(values.view(np.uint16), math.prod(shape)).view(values.dtype).reshape(shape)

    index = {name: ".".join(name.split(".")[:3]) for name in shapes}
    files = {
        part: f"model-{n:05}.safetensors" for n, part in enumerate(dict.fromkeys(index.values()))
    }
    for part, file in files.items():
        save_file({name: tensor(name) for name in shapes if index[name] == part}, folder / file)
    weight_map = {name: files[part] for name, part in index.items()}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    config.save_pretrained(folder)


def _write_tokenizer(folder: Path, size: int) -> None:
    files = ["tokenizer.json", "tokenizer_config.json"]
    snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", local_dir=folder, allow_patterns=files)
    tokenizer = json.loads((folder / files[0]).read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġw{n}": n for n in range(len(vocabulary), size)}
    (folder / files[0]).write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--layers", type=int, help="default: all")
    args = parser.parse_args()
    write_checkpoint(args.folder, config_of(args.shape, args.layers))
