"""What is read from each family's config, with no weights."""

import json

import pytest
import transformers

from octavo.backends.cpu.cache_layout import CacheLayout
from octavo.engine.cache.manager import BlockTable, CacheManager
from octavo.models.families import read_spec
from support import models


def spec_of(config):
    fields = json.loads(config.to_json_string(use_diff=False))
    return read_spec(fields | {"num_hidden_layers": config.num_hidden_layers})


@pytest.mark.parametrize("family", models.CPU_FAMILIES)
def test_a_server_reads_the_model_that_the_tests_compare(family, tiny, open_model):
    """Under `make test-newest`, a later transformers fills in the server's config."""
    served = read_spec(open_model(tiny(family)).description.config)
    assert served == spec_of(transformers.AutoConfig.from_pretrained(tiny(family)))


GEMMAS = {  # in the shapes of Gemma 3 4B and Gemma 4 26B
    "gemma3_text": {"num_hidden_layers": 34},
    "gemma4_text": {"num_attention_heads": 16, "num_key_value_heads": 8}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2},
}


@pytest.mark.parametrize(("family", "share"), [("gemma3_text", 0.19), ("gemma4_text", 0.14)])
def test_a_gemma_at_32000_tokens_holds_a_small_share_of_what_full_layers_would(family, share):
    spec = spec_of(transformers.AutoConfig.for_model(family, sliding_window=1024, **GEMMAS[family]))
    layout = CacheLayout(spec.layers, ["fp8_e4m3"] * len(spec.layers))

    class Executor:
        block_tokens, block_count = 16, 10**6
        cache_groups, recurrent = layout.groups, layout.recurrent

    cache, table, most = CacheManager(Executor, 192), BlockTable(len(layout.groups), int), 0
    for computed in range(160, 32_001, 160):
        assert cache.reserve(table, 32_000)
        most = max(most, table.size)
        cache.commit(table, computed)
    heads = [layer[0].module for layer in spec.layers]
    whole = 32_000 * sum(2 * attention.kv_heads * (attention.head_size + 4) for attention in heads)
    assert most * layout.block_bytes / whole < share
