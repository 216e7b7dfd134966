"""Speculative decoding: what it gets right, what it costs, and that it changes nothing."""

from types import SimpleNamespace

import numpy as np
import pytest

from octavo.diagnostics.errors import OctavoError
from octavo.engine.cache.groups import Full, Recurrent
from octavo.engine.cache.manager import BlockTable
from octavo.engine.clock import StepClock, WeightReads
from octavo.engine.draft_model import DraftModel
from octavo.engine.interfaces import Chunk
from octavo.engine.sequence import Sequence
from octavo.engine.speculation import Speculator
from octavo.protocol.messages import Constraint, Request, Sampling
from support import models
from support.executors import EagerSpeculator, joined, run_engine
from support.models import TOKENS


def counts(stats):
    return [sum(getattr(s, name) for s in stats) for name in ("accepted_tokens", "draft_tokens")]


@pytest.mark.parametrize("drafter", ["lookup", "llama", "qwen3"])
def test_tokens_follow_the_served_models_distribution(make_engine, drafter):
    """Counts how often the best, second and third token come, against their own chances."""
    requests = [
        Request(n, TOKENS[:20], Sampling(100, temperature=0.5, top_k=3, seed=n, logprobs=3))
        for n in range(30)
    ]
    deltas, stats = run_engine(make_engine(drafter=drafter), [(0, r) for r in requests])
    assert counts(stats)[1] > 100
    seen, expected = np.zeros(3), np.zeros(3)
    for own in deltas.values():
        for token, score in zip(joined(own), joined(own, "logprobs"), strict=True):
            chances = np.exp(np.array(score.top_logprobs) / 0.5)
            expected += chances / chances.sum()
            seen[score.top_ids.index(token)] += 1
    assert ((seen - expected) ** 2 / expected).sum() < 13.8  # chi-square at one in a thousand


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"temperature": 0},
        {"top_p": 0.7, "frequency_penalty": 1.5, "logit_bias": {5: 4.0}},
        {"constraint": Constraint("regex", "(ab|cd|ef){60}")},
    ],
)
def test_a_close_draft_model_is_nearly_always_right(make_engine, monkeypatch, extra):
    """It is the served model in other formats, so a miss would be a fault in its cache or noise."""
    monkeypatch.setattr("octavo.engine.speculation._SURE_LOOKUP", 99)
    monkeypatch.setattr("octavo.engine.engine.MASK_WAIT_S", 99)  # for a busy machine
    request = Request(0, TOKENS, Sampling(100, seed=1, **extra))
    engine = make_engine(drafter="llama")
    for _ in range(2):  # the second time, its cache already has the prompt
        accepted, drafted = counts(run_engine(engine, [(0, request)])[1])
        assert accepted > 45
        assert accepted > drafted / 2


@pytest.mark.parametrize("settings", [{}, models.FLOAT32_OPENVINO], ids=["cpu", "openvino"])
def test_each_back_end_takes_a_draft_model(backend_for, tiny, monkeypatch, settings):
    monkeypatch.setattr("octavo.backends.paged.Speculator", EagerSpeculator)
    monkeypatch.setattr("octavo.engine.speculation._SURE_LOOKUP", 99)
    backend_for(tiny(), **settings)
    request = Request(0, TOKENS, Sampling(40, seed=1))
    (plain, _), (drafted, stats) = (
        run_engine(backend_for(tiny(), load=False, **settings | more).start(), [(0, request)])
        for more in ({"speculation": "none"}, {"draft_model": str(tiny())})
    )
    assert joined(drafted[0]) == joined(plain[0])
    accepted, proposed = counts(stats)
    assert accepted == proposed > 25  # it is the served model itself


def test_replies_that_should_repeat_get_no_drafts_in_openvinos_narrow_formats(
    backend_for, tiny, monkeypatch
):
    monkeypatch.setattr("octavo.backends.paged.Speculator", EagerSpeculator)
    backend_for(tiny(), backend="openvino")
    engine = backend_for(tiny(), load=False, backend="openvino").start()
    for extra in {}, {"seed": 0}, {"temperature": 0}, {"top_k": 1}:
        request = Request(0, [5] * 20, Sampling(20, logit_bias={5: 100.0}, **extra))
        assert bool(counts(run_engine(engine, [(0, request)])[1])[1]) == (not extra)


def test_an_unfit_draft_model_is_refused(backend_for, tiny):
    with pytest.raises(OctavoError, match="has another tokenizer"):
        backend_for(tiny(), load=False, draft_model=models.SMOL)
    with pytest.raises(OctavoError, match="cannot go with --speculation none"):
        backend_for(tiny(), load=False, draft_model=str(tiny()), speculation="none")


def test_the_cache_size_covers_a_draft_models_cache_too(backend_for, tiny):
    def blocks(**settings):
        backend = backend_for(tiny(), load=False, kv_cache_size="8MiB", **settings)
        return backend.load().executor.block_count

    backend_for(tiny())
    assert blocks(draft_model=str(tiny())) == blocks() // 2


def decoding(request):
    """A running sequence, with no cache behind it."""
    sequence = Sequence(request, 16)
    sequence.table = BlockTable(1, sequence.block_hash)
    return sequence


def speed_up(plain_s, draft_row_s, is_right, first_s=0.0):
    """Of one stream that repeats itself, on a pretend clock that has prompts' rows take 1 ms."""
    clock, speculator = StepClock(hidden_size=10**6), Speculator()
    clock.record([Chunk([0] * 100, 0, [], range(0))], 0.1)
    sequence, total_s = decoding(Request(0, [1, 2, 3] * 9, Sampling(10**6))), 0.0
    if first_s:
        speculator.record(first_s, 1, 1, 1)
    while total_s < 300:
        sequence.table.computed = len(sequence.tokens) - 1
        speculator.propose([sequence], clock)
        drafts = len(sequence.drafts)
        new = 1 + drafts * is_right
        sequence.tokens += [sequence.tokens[-3:][n % 3] for n in range(new)]
        total_s += (seconds := plain_s + drafts * draft_row_s)
        speculator.record(seconds, 1, 1 + drafts, new)
    return sequence.generated * plain_s / total_s


def test_a_slow_first_step_does_not_end_speculation():
    assert speed_up(0.1, 0.001, is_right=True, first_s=30) > 8


def test_drafts_are_proposed_only_when_rows_are_cheap():
    assert speed_up(0.1, 0.001, is_right=True) > 8
    assert speed_up(0.0015, 0.001, is_right=True) == pytest.approx(1)


@pytest.mark.parametrize(("draft_row_s", "is_right"), [(0.01, False), (0.3, True)])
def test_speculation_that_does_not_pay_is_stopped_by_its_budget(draft_row_s, is_right):
    """Both look cheap and likely beforehand: the first always misses, the second is slow."""
    assert 0.97 < speed_up(0.1, draft_row_s, is_right) < 0.995


def draft_speed_up(monkeypatch, make_row, pass_seconds, is_right):
    """Over many short replies that count upwards, on a pretend clock. Steps take 100 ms, and the
    draft model's passes take `pass_seconds`, the last of which repeats."""
    time = SimpleNamespace(now=0.0, perf_counter=lambda: time.now)
    for module in "draft_model", "speculation":
        monkeypatch.setattr(f"octavo.engine.{module}.time", time)

    def forward(batch):
        time.now += pass_seconds.pop(0) if len(pass_seconds) > 1 else pass_seconds[0]
        return 9 * np.eye(99, dtype=np.float32)[(batch.token_ids[batch.logit_rows] + 1) * is_right]

    executor = SimpleNamespace(
        block_tokens=16,
        block_count=3,
        cache_groups=(Full(),),
        recurrent=Recurrent(),
        forward=forward,
    )
    draft = DraftModel(executor, make_row(99), StepClock(10**6), vocab_size=99, max_len=99)
    clock, speculator = StepClock(hidden_size=10**6), Speculator(draft)
    clock.record([Chunk([0] * 100, 0, [], range(0))], 0.1)
    for _ in range(100):
        sequence = decoding(Request(0, [1], Sampling(30, temperature=0)))
        while sequence.generated < 30:
            sequence.table.computed = len(sequence.tokens) - 1
            speculator.propose([sequence], clock)
            drafts = len(sequence.drafts)
            new = 1 + drafts * is_right
            sequence.tokens += [len(sequence.tokens) + 1 + n for n in range(new)]
            time.now += (seconds := 0.1 + 0.001 * drafts)
            speculator.record(seconds, 1, 1 + drafts, new)
    return 300 / time.now


@pytest.mark.parametrize("pass_s", [0.005, 0.03, 0.5])
def test_a_draft_model_that_is_always_wrong_costs_under_three_percent(
    monkeypatch, make_row, pass_s
):
    assert 0.97 < draft_speed_up(monkeypatch, make_row, [pass_s], is_right=False) < 0.999


def test_slow_first_passes_do_not_retire_a_draft_model(monkeypatch, make_row):
    usual = draft_speed_up(monkeypatch, make_row, [0.005], is_right=True)
    assert usual > 3
    assert draft_speed_up(monkeypatch, make_row, [0.1] * 14 + [0.005], is_right=True) > 0.8 * usual


def test_a_draft_token_must_pay_for_the_experts_that_its_row_adds():
    def thresholds(reads, users=1):
        clock, speculator = StepClock(10**6, reads), Speculator()
        clock.record([Chunk([0] * 500, 0, [], range(0))], 0.05)
        running = [decoding(Request(0, [1], Sampling(9))) for _ in range(users)]
        speculator.record(0.1, users, users, users)
        return speculator._thresholds(running, clock)

    # Experts are half of what one row reads, and each row takes a quarter of them.
    experts = WeightReads(dense_bytes=1, expert_bytes=4, active_share=0.25)
    assert thresholds(None)[:3] == [0.08] * 3
    assert thresholds(experts)[:3] == pytest.approx([0.5 * 0.75, 0.5 * 0.75**2, 0.5 * 0.75**3])
    assert thresholds(experts, users=16)[0] == 0.08  # they read nearly every expert anyway
