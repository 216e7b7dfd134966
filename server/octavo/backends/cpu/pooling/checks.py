"""The checks that the kernels for whole texts must pass: see `kernel_checks`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate

import numpy as np

from octavo.backends.cpu.convert import convert
from octavo.backends.cpu.kernel_checks import HIDDEN, WEIGHT_ERROR, RandomModel
from octavo.backends.cpu.pooling.encoder import pack
from octavo.backends.cpu.pooling.lower import LoweredEncoder
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.quantize import quantize
from octavo.backends.cpu.recipes import recipes
from octavo.backends.cpu.reference import PlainModel
from octavo.models.rope import NO_ROPE
from octavo.models.spec import Block, LayerNorm, Mlp
from octavo.protocol.messages import Text
from octavo.simd.checks import expect_close
from octavo.simd.linker import Kernels
from octavo.simd.vector import LANES

_LENGTHS = 1, 2, 13, 64, 35, 531  # parts of a tile, a strip and a span, and several pieces


def check_encoder(kernels: Kernels) -> None:
    from octavo.models.formats.checkpoint import Checkpoint  # serving does without ml_dtypes

    model, workspace = RandomModel(kernels), Workspace(kernels, 3, sum(_LENGTHS))
    random = np.random.default_rng(0)
    inputs = random.normal(0.5, 2, (sum(_LENGTHS), HIDDEN)).astype(np.float32)
    weights, biases = parameters = random.normal(1, 0.2, (2, HIDDEN)).astype(np.float32)
    normed = (inputs - inputs.mean(1, keepdims=True)) / inputs.std(1, keepdims=True)
    normed = normed * weights + biases
    batch = pack([Text([0] * length) for length in _LENGTHS])

    def check(subject: str, block: Block) -> None:
        is_bert = isinstance(block.norm, LayerNorm)
        plain, before = (replace(block, norm=None), normed) if is_bert else (block, inputs)
        texts = np.split(before, [*accumulate(_LENGTHS[:-1])])
        expected = np.concatenate([PlainModel(model.tensors).block(plain, x) for x in texts])
        exact = {role: convert(x, Checkpoint(model)) for role, x in recipes((block,)).items()}
        with ThreadPoolExecutor(1) as pool:
            rounded = {r: quantize(x, np.ones(x.groups * LANES), pool) for r, x in exact.items()}
        for name, matrices in ("bf16", exact), ("int8", rounded):
            lowered = LoweredEncoder(workspace, HIDDEN, [((block,), matrices)], {"ln": parameters})
            lowered.residual[:] = inputs.reshape(lowered.residual.shape)
            got = lowered.run(batch) - before
            expect_close(f"{subject}, with {name} weights,", got, expected, WEIGHT_ERROR[name])

    norm = LayerNorm("ln", 1e-12)
    narrow = replace(model.attention(6, 6, 32), rope=NO_ROPE, is_causal=False)
    check("attention with narrow heads", Block(norm, narrow))
    up, down = model.linear("up", 128, HIDDEN), model.linear("down", HIDDEN, 128)
    check("BERT's MLP", Block(norm, Mlp(up, down, "gelu_tanh", gated=False)))
    check("the gated MLP", model.block(model.mlp("gated")))
    check("causal attention", model.block(model.attention(4, 2, 64)))
    qk_norms = model.norm("q", 128), model.norm("k", 128)
    wide = replace(model.attention(2, 1, 128), qk_norms=qk_norms, soft_cap=4.0)
    windowed = replace(wide, window=70, is_causal=False)
    check("attention in a window", model.block(windowed, is_varied=True))
