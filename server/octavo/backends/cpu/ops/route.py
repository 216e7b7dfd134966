"""From a router's logits to each row's experts and their weights."""

import numpy as np

from octavo.backends.cpu.kernels.activations import times_sigmoid
from octavo.backends.cpu.kernels.layout import (
    Matrix,
    Step,
    count_row_tasks,
    even_share,
    is_skipped,
)
from octavo.backends.cpu.kernels.operands import ONE, TINY
from octavo.backends.cpu.program import Program
from octavo.models.formats.tensors import Array
from octavo.models.spec import Moe
from octavo.simd.compiler import entry, inline
from octavo.simd.memory import at
from octavo.simd.structs import Floats, Integers, Struct
from octavo.simd.vector import (
    LANES,
    LOG2_E,
    LOWEST,
    exp2,
    first_lane_with,
    keep_lanes,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
)

NO_EXPERT = -1  # for a row that is skipped
_TASK_ROWS = 8


class Routing(Struct):
    experts: int
    top_k: int
    choices: Integers  # [rows, top k]
    weights: Floats  # [rows, top k]
    shared_weights: Floats  # [rows]


class Router(Struct):
    routing: Routing
    logits: Floats  # [rows, width]: the experts', then a shared expert's gate if there is one
    width: int
    selection: int
    renormalize: bool
    has_shared_gate: bool
    is_sigmoid: bool
    biases: Floats  # [experts] for choosing
    scales: Floats  # [experts]
    ranks: Floats  # [threads, width] the scores of the experts that are yet to be chosen


def add_route(
    program: Program, spec: Moe, matrix: Matrix, logits: Array, selection: int
) -> Routing:
    routing = Routing(
        spec.experts,
        spec.top_k,
        program.buffer("choices", program.max_rows, spec.top_k, dtype=np.int32),
        program.buffer("choice weights", program.max_rows, spec.top_k),
        program.buffer("shared weights", program.max_rows),
    )
    width, is_gated = logits[0].size, bool(spec.shared_gate)
    flags = spec.renormalize, is_gated, spec.scoring == "sigmoid"
    biases, scales = matrix.constants.view(np.float32).reshape(2, -1)
    ranks = program.buffer("ranks", program.threads, width)
    router = Router(routing, logits, width, selection, *flags, biases, scales, ranks)
    program.add((count_tasks, router), (route, router))
    return routing


@entry
def count_tasks(router: Router, step: Step) -> int:
    return count_row_tasks(step, step.rows, _TASK_ROWS)


@entry
def route(router: Router, step: Step, thread: int, task: int) -> None:
    routing, logits, top_k = router.routing, router.logits, router.routing.top_k
    low, high = even_share(step.rows, count_row_tasks(step, step.rows, _TASK_ROWS), task)
    for row in range(low, high):
        start, first = row * router.width, row * top_k
        routing.shared_weights[row] = ONE
        if is_skipped(step, router.selection, row, 1):
            for place in range(first, first + top_k):
                routing.choices[place] = NO_EXPERT
            continue
        if router.has_shared_gate:
            odds_against = largest(exp2(splat(logits[start + routing.experts] * -LOG2_E)))
            routing.shared_weights[row] = ONE / (odds_against + ONE)
        divisor = ONE
        if router.is_sigmoid:
            for lane in range(start, start + routing.experts, LANES):
                store(at(logits, lane), times_sigmoid(splat(1), load(at(logits, lane))))
        else:
            divisor = _exponentiate(logits, start, routing.experts)
        _keep_best(router, start, first, thread * router.width)
        if router.renormalize:
            divisor = TINY
            for place in range(first, first + top_k):
                divisor += logits[start + routing.choices[place]]
        for place in range(first, first + top_k):
            expert = routing.choices[place]
            routing.weights[place] = logits[start + expert] / divisor * router.scales[expert]


@inline
def _exponentiate(logits: Floats, start: int, count: int) -> np.float32:
    """A softmax in place, but for its division. Returns the divisor."""
    best, sums = splat(-np.inf), splat(0)
    for lane in range(0, count, LANES):
        x = keep_lanes(load(at(logits, start + lane)), 0, count - lane, -np.inf)
        store(at(logits, start + lane), x)
        best = maximum(best, x)
    for lane in range(0, count, LANES):
        x = exp2((load(at(logits, start + lane)) - largest(best)) * LOG2_E)
        store(at(logits, start + lane), x)
        sums += x
    divisor: np.float32 = total(sums)
    return divisor


@inline
def _keep_best(router: Router, start: int, first: int, own: int) -> None:
    """Ties go to the lower expert, and even NaNs leave distinct, valid choices."""
    routing, ranks, count = router.routing, router.ranks, router.routing.experts
    for lane in range(0, count, LANES):
        x = load(at(router.logits, start + lane)) + load(at(router.biases, lane))
        x = keep_lanes(maximum(x, splat(LOWEST)), 0, count - lane, -np.inf)
        store(at(ranks, own + lane), x)
    for place in range(first, first + routing.top_k):
        best = load(at(ranks, own))
        for lane in range(LANES, count, LANES):
            best = maximum(best, load(at(ranks, own + lane)))
        score = largest(best)
        for lane in range(0, count, LANES):
            x = load(at(ranks, own + lane))
            found = first_lane_with(x, score)
            if found < LANES:
                routing.choices[place] = lane + found
                ranks[own + lane + found] = -np.inf
                break
