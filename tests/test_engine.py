"""The engine on the `cpu` back end: nothing that it does for speed changes a single bit."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.backends.cpu.cache_layout import CacheLayout
from octavo.engine.cache.groups import Recurrent, Window
from octavo.engine.cache.manager import BlockTable, CacheManager
from octavo.engine.clock import StepClock, WeightReads
from octavo.engine.interfaces import Chunk
from octavo.engine.sequence import Sequence
from octavo.protocol.messages import Constraint, Request, Sampling
from support import models
from support.executors import joined, logits_of, run_engine
from support.models import TOKENS

samplings = st.builds(
    Sampling,
    max_tokens=st.integers(1, 40),
    temperature=st.sampled_from([0.0, 0.3, 1.0]),
    top_p=st.sampled_from([1.0, 0.8]),
    top_k=st.sampled_from([0, 3]),
    seed=st.integers(0, 9),
    frequency_penalty=st.sampled_from([0.0, -0.5]),
    logprobs=st.just(2),
    with_prompt_logprobs=st.booleans(),
    constraint=st.none() | st.just(Constraint("regex", "(ab|cd){30}")),
    stop_token_ids=st.just(frozenset([models.EOS, 7])),
)
prompts = st.builds(
    lambda shared, own: TOKENS[:shared] + own,
    st.integers(0, 140),
    st.lists(st.integers(0, 3), min_size=1, max_size=20),
)


@settings(max_examples=100)
@given(
    model=st.sampled_from(
        [
            ("llama", "int8", "fp8_e4m3"),
            ("llama", "bf16", "bf16"),
            ("mistral", "int8", "fp8_e5m2"),
            ("qwen3", "int8", "int8"),
            ("gemma2", "int8", "int8"),
            ("granitemoe", "int8", "fp8_e4m3"),
            ("qwen2_moe", "bf16", "bf16"),
            ("qwen3_5", "int8", "fp8_e4m3"),
            ("nemotron3", "bf16", "bf16"),
            ("lfm2", "int8", "fp8_e5m2"),
        ]
    ),
    work=st.lists(st.tuples(st.integers(0, 12), prompts, samplings), min_size=2, max_size=6),
    aborts=st.lists(st.tuples(st.integers(0, 30), st.integers(0, 5)), max_size=2),
    crowding=st.fixed_dictionaries(
        {
            "threads": st.sampled_from([1, 2, 5]),
            "blocks": st.sampled_from([13, 16, 200]),
            "budget": st.sampled_from([3, 17, 64, 192]),
            "running": st.sampled_from([2, 8]),
            "drafter": st.sampled_from([None, "lookup", "llama", "qwen3", "mistral", "qwen3_5"]),
            "states": st.sampled_from([1, 2, 9]),
        }
    ),
)
def test_results_do_not_depend_on_company(make_engine, model, work, aborts, crowding):
    arrivals = [(at, Request(n, prompt, sampling)) for n, (at, prompt, sampling) in enumerate(work)]
    crowding = crowding | {"blocks": crowding["blocks"] * (2 if model[0] == "gemma2" else 1)}
    together, stats = run_engine(make_engine(model, **crowding), arrivals, aborts)
    assert (stats[-1].cache_usage, stats[-1].running, stats[-1].waiting) == (0, 0, 0)
    for _, request in arrivals:
        if request.id not in [request_id for _, request_id in aborts]:
            alone, deltas = run_engine(make_engine(model), [(0, request)])[0], together[request.id]
            assert deltas[-1].finish_reason in ("stop", "length")
            for field in "token_ids", "logprobs", "prompt_logprobs":
                assert joined(deltas, field) == joined(alone[request.id], field)
            assert [bool(delta.finish_reason) for delta in deltas] == [False] * (
                len(deltas) - 1
            ) + [True]


@pytest.mark.parametrize("drafter", ["lookup", "llama"])
def test_preemption_reuse_and_drafts_together_change_nothing(make_engine, drafter):
    """The property above, in one case where all three are known to happen."""
    sampling = Sampling(90, temperature=0.2, seed=1, logprobs=3, frequency_penalty=-0.3)
    arrivals = [(0, Request(n, [*TOKENS[:50], n], sampling)) for n in range(4)]
    together, stats = run_engine(make_engine(blocks=14, budget=20, drafter=drafter), arrivals)
    accepted, drafted = (
        sum(getattr(s, name) for s in stats) for name in ("accepted_tokens", "draft_tokens")
    )
    assert 0 < accepted < drafted
    assert any(step.preemptions for step in stats)
    assert together[3][0].cached_tokens == 48
    for _, request in arrivals:
        alone, _ = run_engine(make_engine(), [(0, request)])
        assert len(joined(alone[request.id], "logprobs")) == 90
        assert joined(together[request.id], "logprobs") == joined(alone[request.id], "logprobs")


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "qwen3_moe"])
def test_a_long_context_gives_the_same_bits_however_it_is_shared_out(make_engine, family):
    """Many threads take a sequence's segments apart. Mistral's window hides whole segments."""
    request = Request(0, (TOKENS * 11)[:1530], Sampling(12, seed=1, logprobs=2))
    model = family, "int8", "int8"
    alone, *others = (
        joined(run_engine(make_engine(model, **options), [(0, request)])[0][0], "logprobs")
        for options in ({"threads": 1}, {"threads": 5, "budget": 5}, {"drafter": "lookup"})
    )
    assert len(alone) == 12
    assert others == [alone, alone]


def test_a_salt_keeps_prefixes_apart(make_engine):
    arrivals = [(9 * n, Request(n, TOKENS, Sampling(1), salt)) for n, salt in enumerate("aba")]
    deltas, _ = run_engine(make_engine(), arrivals)
    assert [deltas[n][0].cached_tokens for n in range(3)] == [0, 0, 144]


def test_long_and_short_prompts_do_not_starve_each_other(make_engine):
    engine, ended = make_engine(budget=20), {}
    engine.add(Request(0, TOKENS * 3, Sampling(1)))
    for step in range(1, 46):
        engine.add(Request(step, [step] * 10, Sampling(1)))
        ended |= {delta.id: step for delta in engine.step().deltas}
    assert ended[0] <= 45  # half the budget in every step
    assert all(ended[step] <= step + 1 for step in range(1, 45))


def test_prompts_of_like_length_are_read_one_after_the_other(make_engine):
    engine, ended = make_engine(budget=20), {}
    for number, length in enumerate([200, 180]):
        engine.add(Request(number, [number + 5] * length, Sampling(1)))
    for step in range(1, 20):
        ended |= {delta.id: step for delta in engine.step().deltas}
    assert ended == {0: 10, 1: 19}


def test_scoring_takes_few_rows_of_logits_at_a_time(make_engine):
    request = Request(0, TOKENS * 3, Sampling(0, logprobs=1, with_prompt_logprobs=True))
    deltas, _ = run_engine(make_engine(), [(0, request)])
    assert max(len(delta.prompt_logprobs) for delta in deltas[0]) == 64
    assert (len(joined(deltas[0], "prompt_logprobs")), joined(deltas[0])) == (449, [])


@pytest.mark.parametrize("cache", ["int8", "fp8_e4m3", "bf16"])
def test_non_finite_logits_fail_one_request_and_are_not_cached(cache, tmp_path, backend_for):
    poison = 299  # the tokenizer never makes it, so preparing the model does not meet it
    model = models.build("llama", tie_word_embeddings=False)
    model.model.embed_tokens.weight[poison] = np.nan
    backend_for(models.save(model, tmp_path), kv_cache_dtype=cache)
    backend = backend_for(tmp_path, load=False, kv_cache_dtype=cache, max_num_batched_tokens=32)
    sampling = Sampling(5, temperature=0, logprobs=1)
    bad, good = Request(0, [poison, *TOKENS], sampling), Request(1, TOKENS[:21], sampling)
    engine = backend.start()
    deltas, _ = run_engine(
        engine, [(0, bad), (0, good), (20, Request(2, TOKENS[:21], sampling, "new"))]
    )
    assert [(delta.finish_reason, delta.token_ids) for delta in deltas[0]] == [("error", [])]
    assert len(joined(deltas[1])) == 5
    assert joined(deltas[2], "logprobs") == joined(deltas[1], "logprobs")  # in the poisoned blocks
    assert len(engine._cache.pool._block_of) == 2  # one block from each good request


def test_a_bad_grammar_fails_only_its_request(make_engine):
    bad = Request(0, [1], Sampling(5, constraint=Constraint("grammar", "start: missing")))
    deltas, _ = run_engine(make_engine(), [(0, bad), (0, Request(1, [1], Sampling(5)))])
    assert [deltas[n][-1].finish_reason for n in range(2)] == ["error", "length"]


@pytest.mark.parametrize(("position", "rows"), [(0, 100), (2880, 48), (20_000, 24)])
def test_steps_shrink_as_a_prompt_deepens_beside_a_stream(position, rows):
    clock = StepClock(hidden_size=960)
    clock.record([Chunk([0], 0, [], range(1))], 0.012)
    clock.record([Chunk([0] * 100, 0, [], range(0))], 0.158)
    stream, prompt = (Sequence(Request(0, [0] * n, Sampling(9)), 16) for n in (1, 30_000))
    stream.tokens.append(0)
    for sequence, computed in (stream, 1), (prompt, position):
        sequence.table = BlockTable(1, sequence.block_hash)
        sequence.table.computed = computed
    assert clock.budget([stream, prompt], 192) == rows
    assert clock.budget([prompt], 192) == 192


def test_steps_beside_a_stream_stay_long_enough_to_pay_for_reading_every_expert():
    """One row reads a tenth of the weights, in 50 ms. A row's arithmetic takes 5 ms."""
    reads = WeightReads(dense_bytes=0, expert_bytes=1, active_share=0.1)
    clock = StepClock(10**9, reads)
    for rows in 1, 600, 30:  # the last is bound by memory, and says nothing of arithmetic
        clock.record(
            [Chunk([0] * rows, 0, [], range(0))], max(0.05 * reads.passes(rows), 0.005 * rows)
        )
    stream, prompt = (Sequence(Request(0, [0] * n, Sampling(9)), 16) for n in (1, 9000))
    stream.tokens.append(0)
    stream.table = BlockTable(1, stream.block_hash)
    stream.table.computed = 1
    assert clock.budget([stream, prompt], 1000) == pytest.approx(400, abs=4)


def first_token_steps(engine, arrivals, steps):
    firsts = {}
    for step in range(steps):
        for request in [request for at, request in arrivals if at == step]:
            engine.add(request)
        firsts = {delta.id: step for delta in engine.step().deltas if delta.token_ids} | firsts
    return firsts


def test_a_short_prompt_passes_one_that_does_not_fit_and_does_not_delay_it(make_engine):
    holder, large = Request(0, [1] * 1000, Sampling(60)), Request(1, [2] * 1700, Sampling(1))
    ahead = [(0, holder), (10, large)]
    # These would hold their blocks long after the large one's turn has come.
    short = [(11 + n, Request(2 + n, [3 + n] * 100, Sampling(900))) for n in range(5)]
    undisturbed = first_token_steps(make_engine(blocks=128), ahead, 100)
    passed = first_token_steps(make_engine(blocks=128), ahead + short, 100)
    assert [passed[request.id] - at for at, request in short] == [0] * 5
    assert 60 < passed[1] <= undisturbed[1] + 1


def test_every_running_sequence_advances_in_every_step(tiny, backend_for):
    backend_for(tiny())
    for options, running in ({}, 250), ({"max_num_batched_tokens": 100}, 100):
        engine = backend_for(tiny(), load=False, max_num_seqs=250, **options).start()
        for number in range(250):
            engine.add(Request(number, [number], Sampling(9)))
        for _ in range(2):
            report = engine.step()
            assert len(report.deltas) == report.stats.running == running


@pytest.mark.parametrize("window", [1, 16, 17, 40])
def test_a_window_holds_the_blocks_that_its_next_token_sees_and_no_earlier_one(window):
    executor = SimpleNamespace(
        block_tokens=16, block_count=9, cache_groups=(Window(window),), recurrent=Recurrent()
    )
    cache, table = CacheManager(executor, step_tokens=1), BlockTable(1, lambda block: block)
    for position in range(200):
        assert cache.reserve(table, position + 1)
        seen = range(max(0, position - window + 1), position + 1)
        assert list(table.held[0]) == sorted({token // 16 for token in seen})
        cache.commit(table, position + 1)


@pytest.mark.parametrize(("family", "full_blocks"), [("mistral", 0), ("gemma2", 90)])
def test_a_window_frees_its_old_blocks_and_its_prefixes_are_still_reused(
    make_engine, family, full_blocks
):
    model, prompt = (family, "int8", "fp8_e4m3"), (TOKENS * 10)[:1400]
    sampling = Sampling(20, seed=1, logprobs=1)
    engine = make_engine(model, blocks=full_blocks + 12, budget=64)  # 192 tokens for the window
    first, _ = run_engine(engine, [(0, Request(0, prompt, sampling))])
    turn = Request(1, [*prompt, *joined(first[0]), 5, 6], sampling)
    second, _ = run_engine(engine, [(0, turn)])
    cold, _ = run_engine(make_engine(model), [(0, turn)])
    assert (second[1][0].cached_tokens, cold[1][0].cached_tokens) == (1408, 0)
    assert len(joined(cold[1])) == 20
    assert joined(second[1], "logprobs") == joined(cold[1], "logprobs")


def test_a_prefix_is_not_reused_past_an_evicted_window(make_engine):
    """The full layer's blocks are all still cached, but the sliding layer's early ones are not."""
    model, sampling = ("gemma2", "int8", "fp8_e4m3"), Sampling(5, seed=1, logprobs=1)
    prompt, engine = (TOKENS * 5)[:640], make_engine(model, blocks=50, budget=32)
    run_engine(engine, [(0, Request(0, prompt, sampling))])
    fork = Request(1, [*prompt[:200], 9], sampling)
    (warm, _), (cold, _) = (run_engine(x, [(0, fork)]) for x in (engine, make_engine(model)))
    assert warm[1][0].cached_tokens == 0
    assert len(joined(cold[1])) == 5
    assert joined(warm[1], "logprobs") == joined(cold[1], "logprobs")


def test_a_fault_in_sampling_fails_only_its_request(make_engine, caplog):
    bad = Request(0, [1], Sampling(5, logit_bias={10**6: 1.0}))
    deltas, _ = run_engine(make_engine(), [(0, bad), (0, Request(1, [1], Sampling(5)))])
    assert [deltas[n][-1].finish_reason for n in range(2)] == ["error", "length"]
    assert "IndexError" in caplog.text


def test_a_block_that_a_group_of_another_format_left_is_harmless(tiny, backend_for, monkeypatch):
    """In mixed formats, an int8 page's bytes may be NaN to the bf16 layer that gets its block."""
    backend = backend_for(tiny("gemma2"), load=False)
    layout = CacheLayout(backend._spec.layers, ["int8", "bf16"])
    monkeypatch.setattr(backend, "_cache_layout", lambda _: layout)
    backend_for(tiny("gemma2"))
    executor = backend.load().executor
    clean = logits_of(executor, TOKENS)
    executor._blocks[:] = 0xFF
    assert np.array_equal(logits_of(executor, TOKENS), clean)
