"""What the default cache leaves for everything else."""

import json
import shutil

import pytest

from octavo.backends import choice
from octavo.config.host import Host
from support import models

GIB = 1 << 30
# A 4B model with a context of 262,144 tokens. Its matrices are 3.75 GiB in int8, its embedding
# table 0.72 GiB, and a token 36 * 8 * 2 * (128 + 4) bytes in the cache.
LARGE = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 151_936,
    "max_position_embeddings": 262_144,
    "layer_types": None,
}
WEIGHT_BYTES = 36 * 2560 * (2 * 4096 + 2 * 1024 + 3 * 9728) + 3 * 151_936 * 2560


@pytest.fixture
def plan(tiny, tmp_path, backend_for, monkeypatch):
    def make(memory_gib, family="qwen3", changes=LARGE, **settings):
        folder = shutil.copytree(tiny(family), tmp_path / family, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        monkeypatch.setattr(
            choice, "inspect_host", lambda **_: Host(2, "", memory_gib * GIB, "", 1)
        )
        backend = backend_for(folder, load=False, max_num_seqs=64, **settings)
        return backend._footprint, backend._resources

    return make


@pytest.mark.parametrize("memory_gib", [6, 8, 14, 32])
def test_a_long_context_is_shortened_before_the_weights_starve(plan, memory_gib):
    footprint, resources = plan(memory_gib)
    cache_bytes = resources.block_count * footprint.block_bytes
    assert footprint.weight_bytes == WEIGHT_BYTES
    assert memory_gib * GIB - WEIGHT_BYTES - cache_bytes > GIB + cache_bytes
    assert 1000 < resources.max_model_len < 262_144
    assert "would need --kv-cache-size 19008MiB" in resources.reasons["Context"]


def test_a_context_that_was_asked_for_may_take_what_is_left(plan):
    assert plan(14, max_model_len=110_000)[1].max_model_len == 110_000


def test_the_plan_is_made_again_from_the_stored_weights(tiny, backend_for):
    backend = backend_for(tiny(), load=False, weights="int8")
    planned, loaded = backend._footprint.weight_bytes, backend.load()
    assert planned < backend._footprint.weight_bytes < 1.1 * planned  # and scales
    assert planned == loaded.weight_bytes + 2 * models.VOCAB * 128


def test_sliding_layers_take_little_of_a_long_context(plan):
    """Gemma 3 4B's layers, of which every sixth sees everything."""
    kinds = ["sliding_attention" if (n + 1) % 6 else "full_attention" for n in range(34)]
    changes = {"num_hidden_layers": 34, "layer_types": kinds, "sliding_window": 1024}
    footprint, _ = plan(14, "gemma3", changes)
    all_full = 32_000 * 34 * 2 * 2 * (128 + 4)
    assert footprint.context_bytes(32_000) < all_full / 5
