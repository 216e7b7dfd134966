"""Prepare and run random weights in a large model's shape: peak memory, and share of bandwidth.

    large_model.py FOLDER [--shape llama-8b] [--layers N] [--prepare-only]

FOLDER keeps the checkpoint and the cache for another run. They take three bytes for each weight.
"""

import argparse
import asyncio
import contextlib
import json
import math
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numba
import numpy as np
import psutil
from huggingface_hub import snapshot_download
from load import complete
from safetensors.numpy import save_file
from servers import octavo_command, running

from octavo.config.host import inspect_host
from octavo.simd.memory import allocate
from octavo.simd.vector import load, splat, total

SHAPES = {
    "llama-8b": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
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
}
COMMON = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 8192}


def layer_shapes(config: dict, experts: int) -> dict[str, tuple[int, ...]]:
    """A layer's tensors, with so many of its experts."""
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    shapes = {f"self_attn.{name}_proj": (keys, hidden) for name in "kv"}
    shapes |= {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    shapes |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    if experts:
        shapes |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
        shapes["mlp.gate"] = config["num_experts"], hidden
    inner = config["moe_intermediate_size" if experts else "intermediate_size"]
    for mlp in [f"mlp.experts.{n}" for n in range(experts)] or ["mlp"]:
        shapes |= {f"{mlp}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        shapes[f"{mlp}.down_proj"] = hidden, inner
    return shapes


def active_weights(config: dict) -> int:
    layer = layer_shapes(config, config.get("num_experts_per_tok", 0))
    head = config["vocab_size"] * config["hidden_size"]
    return config["num_hidden_layers"] * sum(map(math.prod, layer.values())) + head


def write_checkpoint(folder: Path, config: dict) -> None:
    tokenizer_files = ["tokenizer.json", "tokenizer_config.json"]
    snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", local_dir=folder, allow_patterns=tokenizer_files
    )
    rng, table = np.random.default_rng(0), (config["vocab_size"], config["hidden_size"])
    noise = rng.standard_normal(math.prod(table), np.float32).astype(ml_dtypes.bfloat16)
    small = noise * noise.dtype.type(2**-8)

    def tensor(*shape: int) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, noise.dtype)
        size = math.prod(shape)
        return small[rng.integers(len(small) - size + 1) :][:size].reshape(shape)

    ends = {"model.embed_tokens": noise[::-1].reshape(table).copy(), "model.norm": tensor(table[1])}
    shards = [ends, {"lm_head": tensor(*table)}]
    for layer in range(config["num_hidden_layers"]):
        shapes = layer_shapes(config, config.get("num_experts", 0)).items()
        shards.append({f"model.layers.{layer}.{name}": tensor(*shape) for name, shape in shapes})
    index = {}
    for number, shard in enumerate(shards):
        tensors = {f"{name}.weight": value for name, value in shard.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        index |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config))


def prepare(model: Path, flag: str) -> None:
    start, peak = time.monotonic(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "octavo", "prepare", model, flag], stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            infos = [member.memory_info() for member in (process, *process.children(True))]
            peak = max(peak, sum(info.rss - info.shared for info in infos))
        time.sleep(0.05)
    print(f"Prepared in {time.monotonic() - start:.0f} s, peaking at {peak / 1e9:.2f} GB anonymous")


@numba.njit(nogil=True)
def _read(streams: np.ndarray) -> float:
    sums, start = splat(0), np.int64(streams.ctypes.data)
    for offset in range(0, streams.strides[0], 256):
        for stream in range(len(streams)):
            sums += load(start + stream * streams.strides[0] + offset)
    return total(sums)


def read_rates(memory: np.ndarray) -> dict[int, float]:
    """Bytes a second, when each core reads its row of `memory` as one stream or as several."""
    rates = {}
    with ThreadPoolExecutor(len(memory)) as pool:
        for streams in 1, 2, 4:
            start = time.perf_counter()
            list(pool.map(_read, memory.reshape(len(memory), streams, -1)))
            rates[streams] = memory.nbytes / (time.perf_counter() - start)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument("--prepare-only", action="store_true")
    args = parser.parse_args()
    config = (
        COMMON | SHAPES[args.shape] | ({"num_hidden_layers": args.layers} if args.layers else {})
    )
    model = args.folder / f"{args.shape}-{config['num_hidden_layers']}"
    flag = f"--cache-dir={args.folder / 'cache'}"
    if not (model / "config.json").exists():
        write_checkpoint(model, config)
    prepare(model, flag)
    if args.prepare_only:
        return
    cores = inspect_host().cores
    memory = allocate((cores, 2**30 // cores // 256 * 256), np.float32)
    memory[:] = 1
    read_rates(memory)
    with running(octavo_command(str(model), f"{flag} --speculation none")) as (port, _):
        shares, tokens = [], max(12, 40_000_000_000 // active_weights(config))
        for _ in range(7):
            # By difference: most of these tokens have no text, so a stream does not show the first.
            one, more = (
                asyncio.run(complete(port, str(model), "Once", n)) for n in (1, 1 + tokens)
            )
            rate = tokens * active_weights(config) / (more.total_s - one.total_s)
            limits = read_rates(memory)
            shares.append(rate / max(limits.values()))
            listed = ", ".join(f"{limit / 1e9:.1f} with {n}" for n, limit in limits.items())
            print(f"Decoding reads {rate / 1e9:.1f} GB/s; plain reads, by streams a core: {listed}")
    print(f"Median share of the best plain read: {statistics.median(shares):.0%}")


if __name__ == "__main__":
    main()
