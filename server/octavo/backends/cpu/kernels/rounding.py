"""The inner loop of `narrow.py`, which NumPy cannot do: each rounding depends on the last."""

from octavo.backends.cpu.kernels.operands import ONE
from octavo.simd.compiler import entry
from octavo.simd.memory import load_float
from octavo.simd.vector import LANES, VECTOR_BYTES, load, look_up, splat, store

CELLS = 256  # of the table of nearest levels: each half of an integer, from -64 to 64
_GROUP_BYTES = LANES * VECTOR_BYTES


@entry
def round_group(
    panels: int, aims: int, scales: int, nearest: int, feedback: int, errors: int, losses: int
) -> None:
    """Rounds aims [panels, 64 inputs, 64 outputs] to levels times scales [panels, 64 outputs].

    `errors` gets aim minus result. `feedback` is zero, or [64, 64]: below its diagonal, how much of
    each earlier input's error to make up for, and on it what the error that remains weighs in the
    `losses`. All are float32.
    """
    for panel in range(panels):
        scale, loss = load(scales + panel * VECTOR_BYTES), splat(0)
        per_cell, own = (ONE + ONE) / scale, errors + panel * _GROUP_BYTES
        for n in range(LANES):
            wanted = aim = load(aims + panel * _GROUP_BYTES + n * VECTOR_BYTES)
            weight = ONE
            if feedback:
                row = feedback + n * VECTOR_BYTES
                for earlier in range(n):
                    wanted += load(own + earlier * VECTOR_BYTES) * load_float(row + 4 * earlier)
                weight = load_float(row + 4 * n)
            result = look_up(nearest, wanted * per_cell + CELLS // 2, CELLS) * scale
            store(own + n * VECTOR_BYTES, aim - result)
            loss += (wanted - result) * (wanted - result) * weight
        store(losses + panel * VECTOR_BYTES, loss)
