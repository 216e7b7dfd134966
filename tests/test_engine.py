"""The engine on the `cpu` back end: nothing that it does for speed changes a single bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.engine.clock import StepClock
from octavo.engine.interfaces import Chunk
from octavo.engine.sequence import Sequence
from octavo.protocol.messages import Constraint, Request, Sampling
from support import models
from support.executors import joined, run_engine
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


@settings(max_examples=80)
@given(
    model=st.sampled_from(
        [
            ("llama", "int8", "fp8_e4m3"),
            ("llama", "bf16", "bf16"),
            ("mistral", "int8", "fp8_e5m2"),
            ("qwen3", "int8", "int8"),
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
            "guesser": st.sampled_from([None, "lookup", "llama", "qwen3"]),
        }
    ),
)
def test_results_do_not_depend_on_company(make_engine, model, work, aborts, crowding):
    arrivals = [(at, Request(n, prompt, sampling)) for n, (at, prompt, sampling) in enumerate(work)]
    together, stats = run_engine(make_engine(model, **crowding), arrivals, aborts)
    assert (stats[-1].cache_usage, stats[-1].running, stats[-1].waiting) == (0, 0, 0)
    for _, request in arrivals:
        if request.id not in [request_id for _, request_id in aborts]:
            alone, deltas = run_engine(make_engine(model), [(0, request)])[0], together[request.id]
            for field in "token_ids", "logprobs", "prompt_logprobs":
                assert joined(deltas, field) == joined(alone[request.id], field)
            assert [bool(delta.finish_reason) for delta in deltas] == [False] * (
                len(deltas) - 1
            ) + [True]


@pytest.mark.parametrize("guesser", ["lookup", "llama"])
def test_preemption_reuse_and_drafts_together_change_nothing(make_engine, guesser):
    """The property above, in one case where all three are known to happen."""
    sampling = Sampling(90, temperature=0.2, seed=1, logprobs=3, frequency_penalty=-0.3)
    arrivals = [(0, Request(n, [*TOKENS[:50], n], sampling)) for n in range(4)]
    together, stats = run_engine(make_engine(blocks=14, budget=20, guesser=guesser), arrivals)
    accepted, drafted = (
        sum(getattr(s, name) for s in stats) for name in ("accepted_tokens", "draft_tokens")
    )
    assert 0 < accepted < drafted
    assert any(step.preemptions for step in stats)
    assert together[3][0].cached_tokens == 48
    for _, request in arrivals:
        alone, _ = run_engine(make_engine(), [(0, request)])
        assert joined(together[request.id], "logprobs") == joined(alone[request.id], "logprobs")


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_long_context_gives_the_same_bits_however_it_is_shared_out(make_engine, family):
    """Many threads take a sequence's segments apart. Mistral's window hides whole segments."""
    request = Request(0, (TOKENS * 11)[:1530], Sampling(12, seed=1, logprobs=2))
    model = family, "int8", "fp8_e4m3"
    alone, *others = (
        joined(run_engine(make_engine(model, **options), [(0, request)])[0][0], "logprobs")
        for options in ({"threads": 1}, {"threads": 5, "budget": 5}, {"guesser": "lookup"})
    )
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


@pytest.mark.parametrize("cache", ["fp8_e4m3", "bf16"])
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
    assert len(engine._scheduler.pool._block_of) == 2  # one block from each good request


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
    stream.computed, prompt.computed = 1, position
    assert clock.budget([stream, prompt], 192) == rows
    assert clock.budget([prompt], 192) == 192
