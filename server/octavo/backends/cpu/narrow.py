"""From bfloat16 matrices to codes of 4, 5 or 6 bits.

Inputs are smoothed and rotated as for int8, which leaves each 64 weights bell-shaped. They get a
scale of one byte. They are rounded in turn, and each makes up for the errors before it, as far as
the calibration text shows that their inputs move together (GPTQ).
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from octavo.backends.cpu.coded_panels import BYTE_SCALES, Panel, assemble, pack
from octavo.backends.cpu.kernels.layout import NARROW, Matrix
from octavo.backends.cpu.kernels.rounding import CELLS, round_group
from octavo.backends.cpu.panels import HADAMARD, read_columns, rotated
from octavo.backends.cpu.quantize import floored, smoothing_for
from octavo.models.formats.tensors import Array
from octavo.simd.linker import Kernels
from octavo.simd.vector import LANES

# The lowest level takes a group's largest weight, whichever its sign. The table for four bits is
# Lloyd's for such groups of normal numbers, and has a fifth less squared error than even steps.
LEVELS = {
    4: np.array([-33, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28], np.int8),
    5: np.arange(-16, 16, dtype=np.int8),
    6: np.arange(-32, 32, dtype=np.int8),
}
_TOP_SCALE = 2560  # of an output's largest group, which leaves room for what is fed back
_SLICE_PANELS = 8
# Errors are fed back in so many directions of the inputs: more, if there is more text to show them.
_TOKENS_PER_DIRECTION, _MOST_DIRECTIONS = 6, 128
_DAMPING = 24  # over the root of the number of tokens
_TINY = 1e-20


class Feedback(NamedTuple):
    """For one group of inputs."""

    directions: Array  # [directions, 64]: what its errors add to an output's error in each
    response: Array  # [64, directions]: how its weights best make up for the errors so far
    within: Array  # [64, 64], as `round_group` takes it


@dataclass(frozen=True)
class Narrowing:
    """A bfloat16 matrix, ready to be rounded to any width."""

    matrix: Matrix
    smoothing: Array
    feedback: Future[list[Feedback] | None] | None  # planned while other matrices are rounded
    round_group: Callable[..., None]
    threads: Executor
    tried_scales: tuple[int, ...] = (-1, 0, 1, 2)  # in steps from the last that is too small

    @classmethod
    def of(
        cls, matrix: Matrix, energy: Array, samples: Array | None, kernels: Kernels, pool: Executor
    ) -> "Narrowing":
        """`samples` are typical inputs [tokens, channels], and `energy` their `input_energy`."""
        smoothing = smoothing_for(matrix, energy, pool)
        feedback = (
            None if samples is None else pool.submit(plan_feedback, samples, energy, smoothing)
        )
        return cls(matrix, smoothing, feedback, kernels.bind(round_group), pool)

    def panels(self, widths: Array) -> list[Panel]:
        """With so many bits in each."""
        slices = [
            own[first : first + _SLICE_PANELS]
            for own in (np.flatnonzero(widths == bits) for bits in LEVELS)
            for first in range(0, len(own), _SLICE_PANELS)
        ]
        plan = self.feedback.result() if self.feedback else None
        done = self.threads.map(lambda own: self._round(own, LEVELS[widths[own[0]]], plan), slices)
        panels = [panel for own in done for panel in own]
        return [panels[place] for place in np.argsort(np.concatenate(slices))]

    def assemble(self, panels: list[Panel]) -> Matrix:
        smoothed = replace(self.matrix, input_scales=self.matrix.input_scales / self.smoothing)
        return assemble(smoothed, NARROW, panels)

    def _round(self, panels: Array, levels: Array, plan: list[Feedback] | None) -> list[Panel]:
        turns = HADAMARD * self.smoothing.reshape(-1, 1, 1, LANES)
        weights = turns @ read_columns(self.matrix.weights[panels])  # [groups, panels, 64, 64]
        peaks = np.maximum(weights.max(0), -weights.min(0)).max(1)
        units = peaks / np.float32(_TOP_SCALE * -int(levels[0]))
        weights /= np.maximum(units, _TINY)[:, None]

        cells = (np.arange(CELLS) + 0.5) / 2 - CELLS // 4
        nearest_codes = np.abs(cells[:, None] - levels).argmin(1).astype(np.uint8)
        nearest = levels[nearest_codes].astype(np.float32)
        codes = np.empty((len(panels), LANES, len(weights), LANES), np.uint8)
        scales = np.empty(codes.shape[:3], np.uint8)
        carried: Array | int = 0  # [panels, directions, 64] each output's error so far
        for group, own in enumerate(weights):
            feedback = plan[group] if plan else None
            aims = own + feedback.response @ carried if feedback and group else own
            scales[..., group], rounded = self._round_group(aims, nearest, feedback)
            if feedback:
                carried += feedback.directions @ (own - rounded)
            cells = rounded * (2 / BYTE_SCALES[scales[:, None, :, group]]) + (CELLS // 2 + 0.5)
            codes[:, :, group] = nearest_codes.take(cells.astype(np.uint8)).swapaxes(1, 2)
        outputs = len(panels) * LANES
        return pack(codes.reshape(outputs, -1), levels, scales.reshape(outputs, -1, 1), units)

    def _round_group(
        self, aims: Array, nearest: Array, feedback: Feedback | None
    ) -> tuple[Array, Array]:
        """The best scales [panels, outputs], and what the weights become with them."""
        high, low = aims.max(1), -aims.min(1)
        fitting = BYTE_SCALES[:128].searchsorted(np.maximum(high, low) / -nearest[0]) - 1
        tried = np.add.outer(self.tried_scales, fitting).clip(0, 127) + 128 * (high > low)
        errors, losses = np.empty_like(aims), np.empty(tried.shape, np.float32)
        within = feedback.within.ctypes.data if feedback else 0

        def attempt(scales: Array, losses: Array) -> None:
            given = aims.ctypes.data, scales.ctypes.data, nearest.ctypes.data, within
            self.round_group(len(aims), *given, errors.ctypes.data, losses.ctypes.data)

        best = tried[0]
        if len(tried) > 1:
            for scales, loss in zip(BYTE_SCALES[tried], losses, strict=True):
                attempt(scales, loss)
            best = np.take_along_axis(tried, losses.argmin(0)[None], 0)[0]
        attempt(BYTE_SCALES[best], losses[0])
        return best, aims - errors


def _main_directions(samples: Array) -> Array:
    """Orthogonal mixtures of the samples that hold most of their energy, by subspace iteration."""
    count = min(len(samples) // _TOKENS_PER_DIRECTION + 1, samples.shape[1] // 2, _MOST_DIRECTIONS)
    mixtures = np.random.default_rng(0).standard_normal((len(samples), count), np.float32)
    for _ in range(2):
        spanning = (samples @ (samples.T @ mixtures)).astype(np.float64)
        sizes, turns = np.linalg.eigh(spanning.T @ spanning)  # several times quicker than QR
        mixtures = (spanning @ (turns / np.sqrt(sizes + 1e-12 * sizes[-1] + _TINY))).astype(
            np.float32
        )
    directions: Array = mixtures.T @ samples
    return directions


def plan_feedback(samples: Array, energy: Array, smoothing: Array) -> list[Feedback] | None:
    """An error e in an output's weights costs e @ (D + U.T @ U) @ e. U is the main directions of
    the samples, and D gives each channel a share for all that a short text does not show. With so
    few directions, the time grows with the weights and not with the square of the inputs."""
    if not np.isfinite(samples).all():  # the accuracy check reports that
        return None
    lengths = np.linalg.norm(samples, axis=1, keepdims=True) + _TINY
    samples = rotated(samples / (lengths * smoothing))
    spreads = (
        _DAMPING * len(samples) ** 0.5 * floored(energy) / np.square(smoothing, dtype=np.float64)
    )
    directions = _main_directions(samples)
    # Backwards: the cost of an error in those directions, if later groups make up for it.
    cost, plan = np.eye(len(directions)), []
    for first in reversed(range(0, len(smoothing), LANES)):
        own = np.ascontiguousarray(directions[:, first : first + LANES])
        pull = own.T @ cost
        hessian = HADAMARD * spreads[first : first + LANES] @ HADAMARD + pull @ own
        response = np.linalg.solve(hessian, pull)
        cost -= pull.T @ response
        root = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1].T  # hessian = root.T @ root
        within = root / root.diagonal()[:, None]
        np.fill_diagonal(within, root.diagonal() ** 2 / hessian.trace())
        plan.append(Feedback(own, response.astype(np.float32), within.astype(np.float32, "C")))
    return plan[::-1]
