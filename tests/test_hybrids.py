"""Recurrent layers under the engine: snapshots for prefix caching, and drafts that are undone."""

import itertools

import numpy as np
import pytest

from octavo.engine.cache.states import SNAPSHOT_SPACING
from octavo.engine.speculation import Speculator
from octavo.protocol.messages import Constraint, Request, Sampling
from support import models
from support.executors import joined, run_engine
from support.models import EOS, TOKENS

HYBRID = "qwen3_5", "int8", "fp8_e4m3"
SAMPLING = Sampling(8, seed=1, logprobs=1)
OPENER, THINK = [250, 251, 252], [253, 254]


def message(seed, length):
    return [*np.random.default_rng(seed).integers(0, 250, length - 1).tolist(), EOS]


def ask(engine, *prompts, sampling=SAMPLING):
    deltas, _ = run_engine(engine, [(0, Request(n, x, sampling)) for n, x in enumerate(prompts)])
    return [deltas[n] for n in range(len(prompts))]


def shared_length(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))


class Meddler(Speculator):
    """Drafts twelve tokens, of which a few are right. Now and then it preempts a sequence."""

    def __init__(self, scheduler, replies):
        super().__init__()
        self._scheduler, self._replies, self._steps = scheduler, replies, itertools.count(1)

    def propose(self, running, clock):
        step = next(self._steps)
        for sequence in running:
            coming = self._replies[sequence.id][sequence.generated : -1][:12]
            drafts = [token ^ (n == step % 13) for n, token in enumerate(coming)]
            sequence.drafts = drafts if sequence.generated else []
        if step % 7 == 0 and running and running[-1].generated:
            self._scheduler._preempt_newest()

    def record(self, *timing):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("family", models.CPU_FAMILIES)
def test_everything_at_once_gives_the_bits_of_a_plain_run(make_engine, family):
    """Batching, chunks, shared prefixes, preemption, drafts, a grammar and the FP8 cache."""
    model, prompts = (family, "int8", "fp8_e4m3"), [TOKENS, TOKENS, [*TOKENS[:120], 1], [5] * 30]
    rules = None, None, None, Constraint("regex", "(ab|cd){60}")
    options = {"temperature": 0.2, "logprobs": 2, "frequency_penalty": -0.3}
    arrivals = [
        (0, Request(n, prompt, Sampling(110, seed=n, constraint=rule, **options)))
        for n, (prompt, rule) in enumerate(zip(prompts, rules, strict=True))
    ]
    plain = [run_engine(make_engine(model), [arrival])[0][n] for n, arrival in enumerate(arrivals)]
    engine = make_engine(model, threads=3, budget=43, states=9)
    engine._speculator = Meddler(engine._scheduler, list(map(joined, plain)))
    together, stats = run_engine(engine, arrivals)
    accepted, drafted = (
        sum(getattr(s, x) for s in stats) for x in ("accepted_tokens", "draft_tokens")
    )
    assert 100 < accepted < drafted - 100
    assert sum(step.preemptions for step in stats) > 2
    assert min(together[1][0].cached_tokens, together[2][0].cached_tokens) >= 64
    for n, alone in enumerate(plain):
        assert len(joined(alone, "logprobs")) == 110
        assert joined(together[n], "logprobs") == joined(alone, "logprobs")


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron3", "lfm2"])
def test_a_draft_model_with_states_proposes_what_it_would_say_itself(make_engine, family):
    """It runs ahead across the ends of blocks."""
    model, sampling = (family, "int8", "int8"), Sampling(120, seed=3, logprobs=1)
    request = [(0, Request(0, TOKENS[:40], sampling))]
    deltas, stats = run_engine(make_engine(model, drafter=family), request)
    assert sum(step.accepted_tokens for step in stats) > 80
    assert joined(deltas[0], "logprobs") == joined(
        run_engine(make_engine(model), request)[0][0], "logprobs"
    )


@pytest.mark.parametrize("drops_reasoning", [False, True])
@pytest.mark.parametrize(
    ("conversations", "length"), [(2, 600), pytest.param(8, 8000, marks=pytest.mark.slow)]
)
def test_the_next_turn_computes_little_more_than_what_changed(
    conversations, length, drops_reasoning, tmp_path, backend_for
):
    """With the cache's default size."""
    models.save(models.build("qwen3_5", max_position_embeddings=16384), tmp_path)
    backend_for(tmp_path)
    engine, sampling = backend_for(tmp_path, load=False).start(), Sampling(200, seed=1, logprobs=1)
    histories = [
        [token for part in range(10) for token in message(100 * n + part, length // 10)]
        for n in range(conversations)
    ]
    seen = [[] for _ in histories]
    for turn in range(3):
        prompts = [[*history, *OPENER, *THINK] for history in histories]
        for n, deltas in enumerate(ask(engine, *prompts, sampling=sampling)):
            unchanged, reply = shared_length(prompts[n], seen[n]), joined(deltas)
            assert (turn > 0) == (unchanged > length)
            assert unchanged - deltas[0].cached_tokens <= 128
            seen[n] = prompts[n] + reply
            kept = reply[150:] if drops_reasoning else THINK + reply
            histories[n] += [*OPENER, *kept, EOS, *message(turn, 90)]
    (cold,) = ask(backend_for(tmp_path, load=False).start(), prompts[-1], sampling=sampling)
    assert joined(deltas, "logprobs") == joined(cold, "logprobs")


def test_snapshots_follow_the_system_prompt_and_precede_the_last_message(make_engine):
    engine, system, earlier = make_engine(HYBRID, states=9), message(0, 200), message(1, 300)
    ask(engine, system + earlier + message(2, 300) + OPENER)
    prompts = system + message(3, 100), system + earlier + message(4, 100)
    replies = [ask(engine, prompt)[0] for prompt in prompts]
    assert [deltas[0].cached_tokens for deltas in replies] == [192, 496]
    for prompt, deltas in zip(prompts, replies, strict=True):
        assert joined(deltas, "logprobs") == joined(ask(make_engine(HYBRID), prompt)[0], "logprobs")


@pytest.mark.parametrize("cut", [0, 20, 60])
def test_a_long_reply_is_reused_though_its_end_was_cut(make_engine, cut):
    engine = make_engine(HYBRID, states=9)
    reply = joined(ask(engine, TOKENS, sampling=Sampling(500, seed=1))[0])
    kept = TOKENS + reply[: len(reply) - cut]
    (warm,), (cold,) = (ask(x, [*kept, EOS, 1]) for x in (engine, make_engine(HYBRID)))
    assert len(kept) - warm[0].cached_tokens <= 128
    assert joined(warm, "logprobs") == joined(cold, "logprobs")
    snapshots = {key[0] for key in engine._cache.pool._block_of if isinstance(key[0], bytes)}
    assert len(snapshots) <= 4  # not one for every 64 tokens


def test_a_fork_that_has_been_seen_gets_a_snapshot(make_engine):
    engine, document = make_engine(HYBRID, states=9), message(0, 401)[:-1]
    hits = [ask(engine, document + [n] * 150)[0][0].cached_tokens for n in range(3)]
    assert hits == [0, 0, 400]


def test_requests_that_arrive_together_compute_their_common_start_once(make_engine):
    document = message(0, 401)[:-1]
    prompts = [document + [n] * 150 for n in (0, 1, 2, 0)]
    hits = [deltas[0].cached_tokens for deltas in ask(make_engine(HYBRID, states=9), *prompts)]
    assert hits[:3] == [0, 400, 400]
    assert hits[3] > 550 - SNAPSHOT_SPACING


def test_a_state_that_gave_non_finite_logits_leaves_no_snapshot(tmp_path, backend_for):
    poison = 299  # the tokenizer never makes it, so preparing the model does not meet it
    model = models.build("qwen3_5")
    model.model.embed_tokens.weight[poison] = np.nan
    backend_for(models.save(model, tmp_path), kv_cache_dtype="bf16")
    engine = backend_for(tmp_path, load=False, kv_cache_dtype="bf16").start()
    (before,) = ask(engine, TOKENS[:9])
    (failed,) = ask(engine, [poison, *TOKENS])
    assert failed[-1].finish_reason == "error"
    assert len(engine._cache.pool._block_of) == 1  # a block of the good request's
    assert joined(ask(engine, TOKENS[:9])[0], "logprobs") == joined(before, "logprobs")


def test_a_model_with_no_attention_at_all_is_served(tmp_path, backend_for):
    models.save(models.build("granite4", layer_types=["mamba"] * 3), tmp_path)
    backend_for(tmp_path)
    first, second = ask(backend_for(tmp_path, load=False).start(), TOKENS, TOKENS)
    assert second[0].cached_tokens == 128
    assert joined(first, "logprobs") == joined(second, "logprobs") != []
