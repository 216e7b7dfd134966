"""From a quantized checkpoint's codes to panels that hold the same codes.

Only scales and offsets are rounded, to 16 bits of their output's largest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octavo.backends.cpu.coded_panels import Panel, pack
from octavo.backends.cpu.orders import gather
from octavo.backends.cpu.recipes import Recipe
from octavo.models.formats.quantized import Quantized, even_levels
from octavo.models.formats.tensors import Array
from octavo.simd.coded_tiles import OFFSET_UNIT, TABLE_BITS, WIDTHS
from octavo.simd.vector import LANES

_SPANS = 64, 32, 16
_SLICE_PANELS = 4
_TOP_SCALE = 32767


class _Run(NamedTuple):
    """Panels whose outputs all come from one part of a matrix."""

    part: Quantized
    places: Array  # [panels]
    outputs: Array  # [panels, 64] of the part, or -1 for padding
    groups: Array  # the part's group for each span of inputs, or -1


def imported_panels(recipe: Recipe, parts: Sequence[Array | Quantized]) -> list[Panel] | None:
    """Of one expert. None if its parts are not codes, or not such as panels can hold."""
    if not (runs := _runs(recipe, parts)):
        return None
    panels: dict[int, Panel] = {}
    for run in runs:
        for first in range(0, len(run.places), _SLICE_PANELS):
            some = slice(first, first + _SLICE_PANELS)
            packed = _pack(run, run.outputs[some].ravel(), recipe.inputs)
            panels.update(zip(run.places[some], packed, strict=True))
    return [panels[place] for place in range(len(panels))]


def _runs(recipe: Recipe, parts: Sequence[Array | Quantized]) -> list[_Run] | None:
    outputs, runs, first = recipe.outputs.reshape(-1, LANES), [], 0
    for part in parts:
        if not isinstance(part, Quantized) or (groups := _span_groups(part, recipe.inputs)) is None:
            return None
        inside = (outputs >= first) & (outputs < first + part.shape[0])
        places = np.flatnonzero(inside.any(1))
        runs.append(_Run(part, places, np.where(inside, outputs - first, -1)[places], groups))
        first += part.shape[0]
    places = np.sort(np.concatenate([run.places for run in runs]))
    return runs if np.array_equal(places, np.arange(len(outputs))) else None


def _span_groups(part: Quantized, inputs: Array) -> Array | None:
    """For the longest spans that each lie within one of its groups."""
    has_levels = part.bits <= TABLE_BITS or np.array_equal(part.levels, even_levels(part.bits))
    if part.input_order is not None or part.bits not in WIDTHS or not has_levels:
        return None
    for span in _SPANS:
        groups = (inputs // part.group_size).reshape(-1, span)
        own: Array = groups.max(1)
        if ((groups == own[:, None]) | (groups < 0)).all():
            return own
    return None


def _pack(run: _Run, outputs: Array, inputs: Array) -> list[Panel]:
    """Padding has an input scale of zero, so its codes do not matter."""
    part = run.part
    terms = [gather(part.scales, outputs)]
    if part.offsets is not None:
        terms.append(gather(part.offsets, outputs) / OFFSET_UNIT)
    scales = gather(np.stack(terms, 2), run.groups, 1)
    units = np.abs(scales).max((1, 2)) / np.float32(_TOP_SCALE)
    with np.errstate(all="ignore"):  # a unit of zero or NaN overrules whatever this gives
        integers = np.rint(scales / units[:, None, None]).astype(np.int16)
    return pack(gather(gather(part.codes, outputs), inputs, 1), part.levels, integers, units)
