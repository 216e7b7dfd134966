"""What the engine relies on from every executor."""

import numpy as np
import pytest

from octavo.engine.interfaces import Batch, Chunk
from octavo.protocol.messages import Request, Sampling
from support.executors import joined, logits_of, run_engine
from support.models import FLOAT32_OPENVINO, TOKENS


@pytest.fixture(params=[{"backend": "cpu"}, FLOAT32_OPENVINO], ids=["cpu", "openvino"])
def settings(request):
    return request.param


@pytest.fixture
def executor(settings, tiny, backend_for):
    yield (executor := backend_for(tiny(), **settings).executor)
    executor.shutdown()


def assert_same(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_chunking_and_block_order_do_not_matter(executor):
    whole = logits_of(executor, TOKENS, chunk=len(TOKENS))
    for chunk in 1, 7, 33:
        blocks = np.random.default_rng(chunk).permutation(40).tolist()
        assert_same(logits_of(executor, TOKENS, chunk, blocks), whole)


def test_only_wanted_rows_come_back_from_a_mixed_batch(executor):
    first, second = list(range(10)), list(range(10, 20))
    expected = logits_of(executor, TOKENS), logits_of(executor, TOKENS[::-1])
    runs = [Chunk(TOKENS[:70], 0, first, range(0))]
    assert len(executor.forward(Batch.of(runs, executor.block_tokens))) == 0
    runs = [
        Chunk(TOKENS[70:71], 70, first, range(1)),
        Chunk(TOKENS[::-1][:40], 0, second, range(37, 40)),
    ]
    got = executor.forward(Batch.of(runs, executor.block_tokens))
    assert_same(got, np.concatenate([expected[0][70:71], expected[1][37:40]]))


def test_blocks_can_be_shared_and_rejected_drafts_overwritten(executor):
    expected, shared = logits_of(executor, TOKENS), 2 * executor.block_tokens
    blocks = [0, 1, *range(20, 30)]
    logits_of(executor, TOKENS[:shared] + [9] * 20, blocks=blocks, start=shared)
    assert_same(logits_of(executor, TOKENS, blocks=blocks, start=shared), expected[shared:])


def test_preemption_and_reuse_keep_greedy_text(settings, tiny, backend_for):
    requests = [Request(n, [*TOKENS[:70], n], Sampling(100, temperature=0)) for n in range(5)]
    token_bytes = backend_for(tiny(), **settings).token_bytes
    tight = {"kv_cache_size": 260 * token_bytes, "max_num_batched_tokens": 24}
    crowded, stats = run_engine(
        backend_for(tiny(), load=False, **settings | tight).start(), [(0, r) for r in requests]
    )
    assert sum(step.preemptions for step in stats) > 0
    assert [crowded[n][0].cached_tokens for n in range(5)] == [0, 64, 64, 64, 64]
    for request in requests:
        alone, _ = run_engine(backend_for(tiny(), load=False, **settings).start(), [(0, request)])
        assert joined(crowded[request.id]) == joined(alone[request.id])
