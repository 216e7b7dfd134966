"""The compiled sampler against a plain one that sorts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.engine.logits_row import NonFiniteLogits
from octavo.engine.sampler import Sampler
from octavo.protocol.messages import Request, Sampling

LOGITS = (np.random.default_rng(0).standard_normal(1000) * 2.5).astype(np.float32)


def plain_distribution(temperature, top_k, top_p, min_p):
    chances = np.exp(LOGITS.astype(float) / temperature)
    chances[chances < min_p * chances.max()] = 0
    order = np.argsort(-chances)
    chances[order[top_k or len(order) :]] = 0
    chances /= chances.sum()
    chances[order[chances[order].cumsum() - chances[order] >= top_p]] = 0
    return chances / chances.sum()


@pytest.mark.parametrize(
    "filters",
    [(1, 0, 1, 0), (0.7, 40, 0.9, 0), (1.5, 0, 0.3, 0), (1, 0, 1, 0.05), (2, 700, 0.95, 0.01)],
)
def test_draws_follow_the_distribution(make_row, filters):
    (row := make_row(len(LOGITS))).load(LOGITS)
    draws = [row.draw(*filters, seed=n % 7, position=n // 7)[0] for n in range(30_000)]
    counts, expected = (
        np.bincount(draws, minlength=len(LOGITS)),
        plain_distribution(*filters) * 30_000,
    )
    assert not counts[expected == 0].any()
    common = expected >= 5
    chi_square = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_square < common.sum() + 4 * np.sqrt(2 * common.sum())


@given(
    values=st.lists(st.floats(-30, 30, width=32), min_size=1, max_size=200),
    count=st.integers(0, 20),
)
def test_ranking_and_greedy_break_ties_by_id(make_row, values, count):
    logits = np.array(values, np.float32)
    (row := make_row(len(logits))).load(logits)
    score = row.logprobs(logits, count)(0)
    expected = logits - np.logaddexp.reduce(logits.astype(float))
    assert score.top_ids == np.argsort(-logits, kind="stable")[:count].tolist()
    assert [score.logprob, *score.top_logprobs] == pytest.approx(
        expected[[0, *score.top_ids]], abs=1e-4
    )
    assert row.draw(0, 0, 1, 0, 0, 0)[0] == logits.argmax()
    assert logits[row.draw(1, 0, 0, 0, 0, 0)[0]] == logits.max()  # top_p of zero keeps the best


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_logits_are_noticed(make_row, bad):
    with pytest.raises(NonFiniteLogits):
        make_row(3).load(np.array([0, bad, 1], np.float32))


def test_penalties_and_biases_follow_their_definitions(make_row):
    prompt = np.argsort(-LOGITS)[[0, 2]].tolist()
    penalties = {"presence_penalty": 0.3, "frequency_penalty": 0.2, "repetition_penalty": 1.1}
    sampling = Sampling(60, temperature=0, logit_bias={5: 7.0}, **penalties)
    sampler, row, counts = (
        Sampler(Request(0, prompt, sampling)),
        make_row(len(LOGITS)),
        np.zeros(len(LOGITS)),
    )
    for _ in range(60):
        expected = LOGITS + 7.0 * (np.arange(len(LOGITS)) == 5)
        seen = [*prompt, *counts.nonzero()[0]]
        expected[seen] = np.where(expected > 0, expected / 1.1, expected * 1.1)[seen]
        row.load(LOGITS)
        token = sampler.choose(row)
        assert token == (expected - 0.2 * counts - 0.3 * (counts > 0)).argmax()
        counts[token] += 1
    assert counts.max() > 1
