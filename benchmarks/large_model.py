"""Prepare and run random weights of Llama-3.1-8B's shape: peak memory, and share of bandwidth.

    large_model.py FOLDER

Needs 45 GB of disk in FOLDER, which keeps the checkpoint and the cache for another run.
"""

import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
from huggingface_hub import snapshot_download
from load import complete
from safetensors.numpy import save_file
from servers import octavo_command, running

from octavo.config.host import inspect_host
from octavo.simd.compiler import entry
from octavo.simd.memory import allocate, at
from octavo.simd.vector import load, splat, total

HIDDEN, INNER, KV, LAYERS, VOCAB = 4096, 14336, 1024, 32, 128_256
MATRICES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV, HIDDEN),
    "self_attn.v_proj": (KV, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
STEP_BYTES = LAYERS * sum(rows * columns for rows, columns in MATRICES.values()) + VOCAB * HIDDEN


def write_checkpoint(folder: Path) -> None:
    tokenizer_files = ["tokenizer.json", "tokenizer_config.json"]
    snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", local_dir=folder, allow_patterns=tokenizer_files
    )
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(VOCAB * HIDDEN, np.float32).astype(ml_dtypes.bfloat16)
    small, ones = noise * noise.dtype.type(2**-8), np.ones(HIDDEN, noise.dtype)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return small[rng.integers(len(small) - rows * columns + 1) :][: rows * columns].reshape(
            rows, columns
        )

    ends = {"model.embed_tokens": noise[::-1].reshape(VOCAB, HIDDEN).copy(), "model.norm": ones}
    shards = [ends, {"lm_head": matrix(VOCAB, HIDDEN)}]
    for layer in range(LAYERS):
        tensors = {name: matrix(*shape) for name, shape in MATRICES.items()}
        tensors |= {"input_layernorm": ones, "post_attention_layernorm": ones}
        shards.append({f"model.layers.{layer}.{name}": value for name, value in tensors.items()})
    index = {}
    for number, shard in enumerate(shards):
        tensors = {f"{name}.weight": value for name, value in shard.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        index |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "intermediate_size": INNER,
        "num_key_value_heads": 8,
    }
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))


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


@entry
def _read(streams: np.ndarray) -> float:
    sums = splat(0)
    for offset in range(0, streams.shape[1], 64):
        for stream in range(len(streams)):
            sums += load(at(streams, stream, offset))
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
    model, flag = Path(sys.argv[1]) / "checkpoint", f"--cache-dir={Path(sys.argv[1]) / 'cache'}"
    if not (model / "config.json").exists():
        write_checkpoint(model)
    prepare(model, flag)
    cores = inspect_host().cores
    memory = allocate((cores, 2**30 // cores // 256 * 256), np.float32)
    memory[:] = 1
    read_rates(memory)
    with running(octavo_command(str(model), f"{flag} --speculation none")) as (port, _):
        shares = []
        for _ in range(7):
            # By difference: most of these tokens have no text, so a stream does not show the first.
            one, more = (asyncio.run(complete(port, str(model), "Once", n)) for n in (1, 13))
            rate, limits = 12 * STEP_BYTES / (more.total_s - one.total_s), read_rates(memory)
            shares.append(rate / max(limits.values()))
            listed = ", ".join(f"{limit / 1e9:.1f} with {n}" for n, limit in limits.items())
            print(f"Decoding reads {rate / 1e9:.1f} GB/s; plain reads, by streams a core: {listed}")
    print(f"Median share of the best plain read: {statistics.median(shares):.0%}")


if __name__ == "__main__":
    main()
