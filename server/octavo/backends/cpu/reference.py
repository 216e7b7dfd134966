"""What a block computes, in plain NumPy and for one sequence. Kernels are checked against this.

It covers what `kernel_checks` builds: every matrix has a bias, under its first module's name.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from octavo.models.formats.tensors import Array
from octavo.models.spec import (
    Attention,
    Block,
    Convolution,
    GatedDelta,
    Linear,
    LmHead,
    Mamba2,
    Mlp,
    Moe,
    RmsNorm,
    ShortConv,
)


class PlainModel:
    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors = tensors

    def block(self, block: Block, x: Array) -> Array:
        x = self._norm(block.norm, x) if isinstance(block.norm, RmsNorm) else x
        match block.module:
            case Attention() as spec:
                x = self._attention(spec, x)
            case ShortConv() as spec:
                b, c, x = np.split(self._linear(spec.input, x), 3, 1)
                x = self._linear(spec.output, c * self._convolve(spec.convolution, b * x))
            case GatedDelta() as spec:
                x = self._gated_delta(spec, x)
            case Mamba2() as spec:
                x = self._mamba2(spec, x)
            case Mlp() as spec:
                x = self._mlp(spec, x)
            case Moe() as spec:
                x = self._moe(spec, x)
            case LmHead() as spec:
                return _capped(block.scale * self._linear(spec.linear, x), spec.soft_cap)
        return self._norm(block.post_norm, block.scale * x) if block.post_norm else block.scale * x

    def _linear(self, linear: Linear, x: Array, expert: int = 0) -> Array:
        name = linear.parts[0][0].format(expert=expert)
        y: Array = x @ self._tensors[f"{name}.weight"].T + self._tensors[f"{name}.bias"]
        return y

    def _norm(self, norm: RmsNorm, x: Array) -> Array:
        rms = np.sqrt(np.square(x).mean(-1, keepdims=True) + norm.epsilon)
        y: Array = (
            x / rms * (self._tensors[f"{norm.name}.weight"] + norm.offset if norm.name else 1)
        )
        return y

    def _attention(self, spec: Attention, x: Array) -> Array:
        def split_heads(y: Array) -> Array:
            return y.reshape(len(y), -1, spec.head_size).swapaxes(0, 1)

        cached = spec.kv_heads * spec.head_size
        queries, keys, values = np.split(self._linear(spec.qkv, x), [-2 * cached, -cached], 1)
        if spec.qk_norms and spec.norms_span_heads:
            queries, keys = map(self._norm, spec.qk_norms, (queries, keys))
        queries, keys, values = map(split_heads, (queries, keys, values))
        queries, gates = (queries[::2], _sigmoid(queries[1::2])) if spec.has_gate else (queries, 1)
        if spec.qk_norms and not spec.norms_span_heads:
            queries, keys = map(self._norm, spec.qk_norms, (queries, keys))
        if spec.value_norm:
            values = self._norm(spec.value_norm, values)
        positions = np.arange(len(x))
        turns = np.exp(1j * np.outer(positions, spec.rope.frequencies)).astype(np.complex64)

        def rotated(heads: Array) -> Array:
            if not spec.rope.frequencies:
                return heads
            real, imaginary = np.split(heads, 2, -1)
            pairs = (real + 1j * imaginary) * turns
            return np.concatenate([pairs.real, pairs.imag], -1)

        keys, values = (x.repeat(spec.heads // spec.kv_heads, 0) for x in (rotated(keys), values))
        scores = _capped(rotated(queries) @ keys.swapaxes(1, 2) * spec.scale, spec.soft_cap)
        ages = positions[:, None] - positions
        ages = ages if spec.is_causal else abs(ages)
        weights = np.exp(scores) * ((ages >= 0) & (ages < (spec.window or len(x))))
        sinks = np.exp(self._tensors[spec.sinks])[:, None, None] if spec.sinks else 0
        mixed = weights @ values / (weights.sum(-1, keepdims=True) + sinks) * gates
        return self._linear(spec.output, mixed.swapaxes(0, 1).reshape(len(x), -1))

    def _convolve(self, spec: Convolution, x: Array) -> Array:
        windows = sliding_window_view(np.pad(x, ((spec.width - 1, 0), (0, 0))), spec.width, 0)
        y: Array = (windows * self._tensors[f"{spec.name}.weight"][:, 0]).sum(-1)
        return np.add(y, self._tensors[f"{spec.name}.bias"])

    def _steps(self, name: str, x: Array) -> tuple[Array, Array]:
        """And the decays."""
        steps = np.logaddexp(0, x + self._tensors[f"{name}.dt_bias"])
        return steps, np.exp(-np.exp(self._tensors[f"{name}.A_log"]) * steps)

    def _gated_delta(self, spec: GatedDelta, x: Array) -> Array:
        size, per_key = spec.key_size, spec.heads // spec.key_heads
        mixed, gates = np.split(self._linear(spec.input, x), [-spec.heads * size], 1)
        mixed = _silu(self._convolve(spec.convolution, mixed)).reshape(len(x), -1, size)
        both, values = np.split(mixed, [-spec.heads], 1)
        both = both / np.sqrt(np.square(both).sum(-1, keepdims=True) + 1e-6)
        queries, keys = np.split(both.repeat(per_key, 1), 2, 1)
        strengths, rates = np.split(self._linear(spec.rates, x), 2, 1)
        decays, state, answers = (
            self._steps(spec.name, rates)[1],
            np.zeros((spec.heads, size, size)),
            [],
        )
        for query, key, value, decay, strength in zip(
            queries, keys, values, decays, _sigmoid(strengths), strict=True
        ):
            state = state * decay[:, None, None]
            delta = (value - np.einsum("hk,hkv->hv", key, state)) * strength[:, None]
            state += key[:, :, None] * delta[:, None]
            answers.append(np.einsum("hk,hkv->hv", query, state) * size**-0.5)
        normed = self._norm(spec.norm, np.array(answers)).reshape(len(x), -1)
        return self._linear(spec.output, normed * _silu(gates))

    def _mamba2(self, spec: Mamba2, x: Array) -> Array:
        inner, per_key = spec.heads * spec.value_size, spec.heads // spec.key_heads
        gates, mixed, rates = np.split(self._linear(spec.input, x), [inner, -spec.heads], 1)
        values, both = np.split(_silu(self._convolve(spec.convolution, mixed)), [inner], 1)
        keys, queries = np.split(both.reshape(len(x), -1, spec.key_size).repeat(per_key, 1), 2, 1)
        values, (steps, decays) = (
            values.reshape(len(x), spec.heads, -1),
            self._steps(spec.name, rates),
        )
        answers, state = values * self._tensors[f"{spec.name}.D"][:, None], np.zeros(1)
        for n, written in enumerate(values * steps[..., None]):
            state = state * decays[n, :, None, None] + keys[n, :, :, None] * written[:, None]
            answers[n] += np.einsum("hk,hkv->hv", queries[n], state)
        gated = (answers.reshape(len(x), -1) * _silu(gates)).reshape(len(x), spec.norm_groups, -1)
        normed = self._norm(replace(spec.norm, name=None), gated).reshape(len(x), -1)
        weights = self._tensors[f"{spec.norm.name}.weight"] + spec.norm.offset
        return self._linear(spec.output, normed * weights)

    def _mlp(self, spec: Mlp, x: Array, expert: int = 0) -> Array:
        x = self._linear(spec.gate_up, x, expert)
        gate, up = np.split(x, 2, -1) if spec.gated else (x, np.float32(1))
        match spec.activation:
            case "silu":
                gate = _silu(gate)
            case "gelu_tanh":
                gate = gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2
            case "relu2":
                gate = gate.clip(0) ** 2
            case "clamped_silu":
                gate, up = gate.clip(max=7) * _sigmoid(1.702 * gate.clip(max=7)), up.clip(-7, 7) + 1
        return self._linear(spec.down, gate * up, expert)

    def _moe(self, spec: Moe, x: Array) -> Array:
        weights = (_softmax if spec.scoring == "softmax" else _sigmoid)(
            self._linear(spec.router, x)
        )
        weights *= weights >= np.sort(weights)[:, [-spec.top_k]]
        if spec.renormalize:
            weights /= weights.sum(-1, keepdims=True)
        outputs = [weights[:, [n]] * self._mlp(spec.expert, x, n) for n in range(spec.experts)]
        if spec.shared_expert:
            share = _sigmoid(self._linear(spec.shared_gate, x)) if spec.shared_gate else 1
            outputs.append(self._mlp(spec.shared_expert, x) * share)
        y: Array = np.sum(outputs, 0)
        return y


def _sigmoid(x: Array) -> Array:
    y: Array = 1 / (1 + np.exp(-x))
    return y


def _silu(x: Array) -> Array:
    y: Array = x * _sigmoid(x)
    return y


def _softmax(x: Array) -> Array:
    powers: Array = np.exp(x - x.max(-1, keepdims=True))
    powers /= powers.sum(-1, keepdims=True)
    return powers


def _capped(x: Array, cap: float | None) -> Array:
    return cap * np.tanh(x / cap) if cap else x
