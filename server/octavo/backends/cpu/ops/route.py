"""From a router's logits to each row's experts and their weights."""

import numpy as np

from octavo.backends.cpu.kernels.activations import times_sigmoid
from octavo.backends.cpu.kernels.layout import Matrix, Step, ceil_divide, is_skipped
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
    exp2,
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
    router = Router(routing, logits, width, selection, *flags, biases, scales)
    program.add((count_tasks, router), (route, router))
    return routing


@entry
def count_tasks(router: Router, step: Step) -> int:
    return ceil_divide(step.rows, _TASK_ROWS)


@entry
def route(router: Router, step: Step, thread: int, task: int) -> None:
    routing, logits, top_k = router.routing, router.logits, router.routing.top_k
    for row in range(task * _TASK_ROWS, min(step.rows, (task + 1) * _TASK_ROWS)):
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
        _keep_best(router, start, first)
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
def _keep_best(router: Router, start: int, first: int) -> None:
    """By insertion. Ties go to the lower expert, and even NaNs leave distinct, valid choices."""
    routing, scores, biases = router.routing, router.logits, router.biases
    choices, weights, last = routing.choices, routing.weights, first + routing.top_k - 1
    for expert in range(routing.experts):
        score, place = scores[start + expert] + biases[expert], min(first + expert, last)
        if expert < routing.top_k or score > weights[last]:
            while place > first and score > weights[place - 1]:
                choices[place], weights[place] = choices[place - 1], weights[place - 1]
                place -= 1
            choices[place], weights[place] = expert, score
