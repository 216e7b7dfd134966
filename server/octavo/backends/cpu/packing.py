"""From a checkpoint's tensors to the decoder's matrices, in bfloat16.

Everything particular to a family's tensors ends here. Matrices are joined, reordered and padded
with zeros, by lists of source indices in which -1 stands for padding.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from octavo.backends.cpu.architecture import Architecture, groups_in
from octavo.backends.cpu.checkpoint import Checkpoint
from octavo.backends.cpu.kernels.layout import BFLOAT16
from octavo.backends.cpu.weights import Array, Weights, WeightsWriter
from octavo.simd.tiles import STRIPS
from octavo.simd.vector import LANES

SLICE_PANELS = 16  # converted at a time, to bound memory


@dataclass(frozen=True)
class _Matrix:
    tensors: dict[str, int]  # each one's rows; they are stacked
    outputs: Array
    inputs: Array
    input_gains: Array | None = None
    output_gains: Array | None = None
    scale: float = 1


def _padded(size: int) -> Array:
    return np.pad(np.arange(size), (0, -size % LANES), constant_values=-1)


def _shifted(order: Array, by: Array | int) -> Array:
    return np.where(order < 0, -1, order + by)


def _gather(values: Array, order: Array, axis: int = 0) -> Array:
    picked = values.take(order, axis)
    picked.swapaxes(0, axis)[order < 0] = 0
    return picked


def _slices(values: Array, outputs: Array, inputs: Array) -> Iterator[Array]:
    values = values.view(np.uint16)  # NumPy moves its own types much faster
    for first in range(0, len(outputs), SLICE_PANELS * LANES):
        yield _gather(_gather(values, outputs[first : first + SLICE_PANELS * LANES]), inputs, 1)


def to_panels(values: Array) -> Array:
    """[outputs, inputs] to [strips, steps, 16 columns], each entry four bytes of inputs."""
    words = np.ascontiguousarray(values).view(np.uint32)
    return words.reshape(-1, LANES // STRIPS, words.shape[1]).transpose(0, 2, 1)


def pack(
    arch: Architecture, checkpoint: Checkpoint, writer: WeightsWriter, advance: Callable[[], None]
) -> Weights:
    embedding = "model.embed_tokens"
    vocabulary, hidden = _padded(arch.vocab_size), _padded(arch.hidden_size)
    shape = arch.vocab_size, arch.hidden_size
    writer.write(_slices(checkpoint.matrix(f"{embedding}.weight", *shape), vocabulary, hidden))
    table = []
    for layer in range(arch.layers):
        matrices = _layer_matrices(arch, checkpoint, f"model.layers.{layer}.")
        table += [_write_matrix(matrix, checkpoint, writer) for matrix in matrices]
        advance()
    # A stored head wins over tying, as in transformers.
    head = embedding if arch.tied_head and "lm_head.weight" not in checkpoint else "lm_head"
    gains = _norm_gains(arch, checkpoint, "model.norm", hidden)
    matrix = _Matrix({head: arch.vocab_size}, vocabulary, hidden, gains, scale=arch.logit_scale)
    table.append(_write_matrix(matrix, checkpoint, writer))
    checkpoint.check_all_read()
    return writer.publish(table)


def _norm_gains(arch: Architecture, checkpoint: Checkpoint, name: str, order: Array) -> Array:
    return _gather(checkpoint.vector(f"{name}.weight", order.max() + 1) + arch.family.gemma, order)


def _layer_matrices(arch: Architecture, checkpoint: Checkpoint, prefix: str) -> list[_Matrix]:
    family, size = arch.family, arch.head_size
    hidden, inner, plain = _padded(arch.hidden_size), _padded(arch.intermediate_size), _padded(size)
    pairs, paired = len(arch.ropes[0].frequencies), plain.copy()
    paired[: 2 * pairs] = np.arange(2 * pairs).reshape(2, pairs).T.ravel()  # RoPE's, as neighbours

    def heads(*orders: Array) -> Array:
        return _shifted(np.stack(orders), size * np.arange(len(orders))[:, None]).ravel()

    def norm(name: str, order: Array = hidden) -> Array:
        return _norm_gains(arch, checkpoint, prefix + name, order)

    def tensors(module: str, fused: str | None = None, **rows: int) -> dict[str, int]:
        rows = {fused: sum(rows.values())} if fused and family.fused_tensors else rows
        return {f"{prefix}{module}.{name}_proj": count for name, count in rows.items()}

    head_gains = None
    if family.head_norms:
        query, key = norm("self_attn.q_norm", paired), norm("self_attn.k_norm", paired)
        head_gains = np.concatenate([query] * arch.heads + [key] * (2 * arch.kv_heads))
    gate_up = np.stack([inner, _shifted(inner, arch.intermediate_size)])
    kv_rows = arch.kv_heads * size
    return [
        _Matrix(
            tensors("self_attn", "qkv", q=arch.heads * size, k=kv_rows, v=kv_rows),
            outputs=heads(*[paired] * (arch.heads + arch.kv_heads), *[plain] * arch.kv_heads),
            inputs=hidden,
            input_gains=norm("input_layernorm"),
            output_gains=head_gains,
        ),
        _Matrix(
            tensors("self_attn", o=arch.hidden_size),
            outputs=hidden,
            inputs=heads(*[plain] * arch.heads),
            output_gains=norm("post_attention_layernorm") if family.gemma else None,
            scale=arch.branch_scale,
        ),
        _Matrix(
            tensors("mlp", "gate_up", gate=arch.intermediate_size, up=arch.intermediate_size),
            outputs=gate_up.reshape(2, -1, LANES).swapaxes(0, 1).ravel(),
            inputs=hidden,
            input_gains=norm(
                "pre_feedforward_layernorm" if family.gemma else "post_attention_layernorm"
            ),
        ),
        _Matrix(
            tensors("mlp", down=arch.hidden_size),
            outputs=hidden,
            inputs=inner,
            output_gains=norm("post_feedforward_layernorm") if family.gemma else None,
            scale=arch.branch_scale,
        ),
    ]


def _write_matrix(
    matrix: _Matrix, checkpoint: Checkpoint, writer: WeightsWriter
) -> tuple[int, ...]:
    outputs, inputs, tensors = matrix.outputs, matrix.inputs, matrix.tensors.items()
    parts = [checkpoint.matrix(f"{name}.weight", rows, inputs.max() + 1) for name, rows in tensors]
    values = np.concatenate(parts) if len(parts) > 1 else parts[0]
    biases = None
    if any(f"{name}.bias" in checkpoint for name in matrix.tensors):
        stacked = np.concatenate(
            [checkpoint.vector(f"{name}.bias", rows) for name, rows in tensors]
        )
        biases = _gather(stacked, outputs) * matrix.scale
    return (
        BFLOAT16,
        groups_in(len(inputs)),
        groups_in(len(outputs)),
        writer.write(map(to_panels, _slices(values, outputs, inputs))),
        writer.write_floats(
            np.ones(len(inputs)) if matrix.input_gains is None else matrix.input_gains
        ),
        writer.write_floats(np.full(len(outputs), matrix.scale)),
        writer.write_floats(biases),
        writer.write_floats(matrix.output_gains),
    )
