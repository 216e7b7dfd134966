"""Driving executors and engines directly."""

import collections

import numpy as np

from octavo.backends.cpu.layer_runner import plan_in_place
from octavo.engine.interfaces import Batch, Chunk
from octavo.engine.speculation import Speculator

USUAL = "llama", "int8", "int8"
CPU_FORMATS = [(w, c) for w in ("bf16", "int8") for c in ("bf16", "fp8_e4m3", "fp8_e5m2", "int8")]
# Relative error of a tiny random model's logits: 1.3 times what the same rounding costs when it is
# simulated in PyTorch. bf16's allows for activations being rounded too, on CPUs that multiply it.
_WEIGHT_ERROR = {"bf16": 0.0, "int8": 0.076}
_CACHE_ERROR = {"bf16": 0.015, "int8": 0.035, "fp8_e4m3": 0.073, "fp8_e5m2": 0.148}


class EagerSpeculator(Speculator):
    """Takes draft tokens to be nearly free, so that it proposes them whatever the clock says."""

    _token_s = 1000.0

    def _thresholds(self, running, clock):
        self._budget_s = 1000.0
        return [0.1] * 6 if all(sequence.uncomputed == 1 for sequence in running) else []


def error_bound(weights, cache):
    return np.hypot(_WEIGHT_ERROR[weights], _CACHE_ERROR[cache])


def logits_of(executor, tokens, chunk=50, blocks=None, start=0):
    """Each cache group keeps all its blocks."""
    count, parts = -(-len(tokens) // executor.block_tokens), []
    blocks = blocks or np.arange(count * len(executor.cache_groups)).reshape(-1, count)
    assert np.max(blocks) + executor.recurrent.most_blocks < executor.block_count
    for first in range(start, len(tokens), chunk):
        part = tokens[first : first + chunk]
        states = plan_in_place(executor.recurrent, np.max(blocks) + 1, first, first + len(part))
        run = Chunk(part, first, blocks, range(len(part)), states)
        parts.append(executor.forward(Batch.of([run], executor.block_tokens)).copy())
    return np.concatenate(parts)


def run_engine(engine, arrivals, aborts=()):
    """`arrivals` and `aborts` are (step, request) and (step, id). Returns deltas and stats."""
    deltas, stats, step = collections.defaultdict(list), [], 0
    while engine.has_work() or step <= max(at for at, _ in arrivals):
        for at, request in arrivals:
            if at == step:
                engine.add(request)
        for at, request_id in aborts:
            if at == step:
                engine.abort(request_id)
        report = engine.step()
        stats.append(report.stats)
        for delta in report.deltas:
            deltas[delta.id].append(delta)
        step += 1
        assert step < 20_000
    return deltas, stats


def joined(deltas, field="token_ids"):
    return [item for delta in deltas for item in getattr(delta, field)]
