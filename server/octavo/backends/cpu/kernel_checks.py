"""The checks that newly compiled kernels must pass: small random blocks, against plain NumPy.

Only entries that a check has run can be used, so a new op needs a block here.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from octavo.backends.cpu.cache_layout import CacheLayout
from octavo.backends.cpu.convert import convert
from octavo.backends.cpu.kernels.pages import BLOCK_TOKENS, CACHE_FORMATS
from octavo.backends.cpu.layer_runner import LayerRunner, plan_in_place
from octavo.backends.cpu.panels import widen_bfloat16
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.quantize import quantize
from octavo.backends.cpu.recipes import recipes
from octavo.backends.cpu.reference import PlainModel
from octavo.engine.cache.groups import Recurrent
from octavo.engine.interfaces import Batch, Chunk
from octavo.models.formats.tensors import Array
from octavo.models.rope import Rope
from octavo.models.spec import (
    Activation,
    Attention,
    Block,
    Convolution,
    GatedDelta,
    Linear,
    LmHead,
    Mamba2,
    Mlp,
    ModelSpec,
    Module,
    Moe,
    Recurrence,
    RmsNorm,
    ShortConv,
)
from octavo.simd.checks import Check, expect_close
from octavo.simd.linker import Kernels
from octavo.simd.vector import LANES

HIDDEN = 192
_THREADS = 3  # enough that a long sequence's segments become separate tasks
_CHUNKS = 1, 2, 3, 4, 5, 6, 17, 150  # in turn: every part of a tile, and several bands
# On a row's relative error: about 1.5 times the worst that rounding gives.
WEIGHT_ERROR = {"bf16": 0.011, "int8": 0.065}
_CACHE_ERROR = {"bf16": 0.0, "int8": 0.035, "fp8_e4m3": 0.075, "fp8_e5m2": 0.19}


def checks_for(spec: ModelSpec) -> list[Check]:
    checks: list[Check] = [check_dense]
    for kind, check in (
        (Moe, check_experts),
        (Recurrence, check_recurrent),
        (ShortConv, check_convolution),
    ):
        if any(isinstance(module, kind) for module in spec.modules):
            checks.append(check)
    if any(isinstance(module, Attention) and module.norms_span_heads for module in spec.modules):
        checks.append(check_norms_across_heads)
    return checks


def check_dense(kernels: Kernels) -> None:
    model = RandomModel(kernels)
    plain, varied = model.attention(4, 2, 64), model.attention(3, 3, 128, is_varied=True)
    model.check("attention", model.block(plain), 1100, tuple(CACHE_FORMATS))
    model.check(
        "windowed attention", model.block(varied, is_varied=True), 700, tuple(CACHE_FORMATS)
    )
    model.check("the MLP", model.block(model.mlp("mlp")))
    model.check("the GELU MLP", model.block(model.mlp("gelu", "gelu_tanh"), is_varied=True))
    model.check("the clamped MLP", model.block(model.mlp("clamped", "clamped_silu")))
    model.check("the MLP with no gate", model.block(model.mlp("plain", "relu2")))
    model.check("the LM head", model.block(LmHead(model.linear("head", 320, HIDDEN), 3.0)))


def check_experts(kernels: Kernels) -> None:
    model = RandomModel(kernels)
    few = Moe(model.router("few", 4), 2, True, model.mlp("a{expert}", experts=4))
    shared = model.mlp("shared"), model.linear("shared gate", 1, HIDDEN)
    many = Moe(model.router("many", 70), 5, False, model.mlp("b{expert}", experts=70), *shared)
    model.check("a few experts", model.block(few))
    model.check("many experts", model.block(many))
    ungated = model.mlp("c{expert}", "relu2", experts=4)
    model.check("a sigmoid router", model.block(replace(few, expert=ungated, scoring="sigmoid")))


def check_recurrent(kernels: Kernels) -> None:
    model = RandomModel(kernels)
    model.check("the gated delta net", model.block(model.gated_delta(4, 2, 128)), 400)
    model.check("Mamba-2", model.block(model.mamba2(12, 2, 128, 32)), 400)


def check_convolution(kernels: Kernels) -> None:
    model = RandomModel(kernels)
    first, last = model.linear("in", 3 * 320, HIDDEN), model.linear("out", HIDDEN, 320)
    short = ShortConv(first, model.convolution(320, 3), last)
    model.check("the short convolution", model.block(short), 400)


def check_norms_across_heads(kernels: Kernels) -> None:
    model = RandomModel(kernels)
    norms = model.norm("q", 4 * 128), model.norm("k", 2 * 128)
    attention = replace(model.attention(4, 2, 128), qk_norms=norms, norms_span_heads=True)
    model.check("attention with norms across heads", Block(None, attention))


class RandomModel:
    """Makes up modules, and their tensors."""

    def __init__(self, kernels: Kernels) -> None:
        self._random = np.random.default_rng(0)
        self._workspace = Workspace(kernels, _THREADS, max(_CHUNKS))
        self.tensors: dict[str, Array] = {}
        self.names = self.tensors.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].shape

    def read(self, name: str, index: int | None = None) -> Array:
        return self.tensors[name]

    def linear(self, name: str, outputs: int, inputs: int, experts: int = 1) -> Linear:
        for module in (name.format(expert=expert) for expert in range(experts)):
            self.tensors[f"{module}.weight"] = self._normal(inputs**-0.5, outputs, inputs)
            self.tensors[f"{module}.bias"] = self._normal(0.02, outputs)
        return Linear(((name, outputs),), inputs)

    def router(self, name: str, experts: int) -> Linear:
        """Each expert's logit is one input, so that rounding cannot reorder them."""
        router = self.linear(name, experts, HIDDEN)
        self.tensors[f"{name}.weight"] = np.eye(experts, HIDDEN, dtype=np.float32)
        self.tensors[f"{name}.bias"][:] = 0
        return router

    def norm(self, name: str, size: int, spread: float = 0.2) -> RmsNorm:
        self.tensors[f"{name}.weight"] = self._normal(spread, size)
        return RmsNorm(name, 1e-5, offset=1)

    def mlp(self, name: str, activation: Activation = "silu", experts: int = 1) -> Mlp:
        gated = activation != "relu2"
        gate_up = self.linear(f"{name}.gate_up", 256 if gated else 128, HIDDEN, experts)
        return Mlp(gate_up, self.linear(f"{name}.down", HIDDEN, 128, experts), activation, gated)

    def attention(self, heads: int, kv_heads: int, size: int, is_varied: bool = False) -> Attention:
        qkv = self.linear(f"qkv{size}", ((1 + is_varied) * heads + 2 * kv_heads) * size, HIDDEN)
        output = self.linear(f"output{size}", HIDDEN, heads * size)
        rope = Rope(tuple(1e4 ** -np.linspace(0, 1, size // 2)))
        plain = Attention(qkv, output, heads, kv_heads, size, rope, size**-0.5)
        if not is_varied:
            return plain
        self.tensors["sinks"] = self._normal(2, heads)
        return replace(
            plain,
            window=300,
            soft_cap=4.0,
            qk_norms=(self.norm("q", size), self.norm("k", size)),
            value_norm=RmsNorm(None, 1e-5),
            has_gate=True,
            sinks="sinks",
        )

    def convolution(self, channels: int, width: int) -> Convolution:
        self.tensors["filter.weight"] = self._normal(0.5, channels, 1, width)
        self.tensors["filter.bias"] = self._normal(0.2, channels)
        return Convolution("filter", width, has_bias=True)

    def gated_delta(self, heads: int, key_heads: int, size: int) -> GatedDelta:
        convolved = (2 * key_heads + heads) * size
        first = self.linear("in", convolved + heads * size, HIDDEN)
        rest = self._recurrence(convolved, heads, size, heads * size)
        rates = self.linear("rates", 2 * heads, HIDDEN)
        return GatedDelta(first, rates, *rest, heads, key_heads, size, size, is_grouped=False)

    def mamba2(self, heads: int, groups: int, key_size: int, size: int) -> Mamba2:
        convolved = 2 * groups * key_size + heads * size
        first = self.linear("in", convolved + heads * size + heads, HIDDEN)
        rest = self._recurrence(convolved, heads, heads * size, heads * size)
        return Mamba2(first, first, *rest, heads, groups, key_size, size, norm_groups=groups)

    def _recurrence(
        self, convolved: int, heads: int, normed: int, outputs: int
    ) -> tuple[Convolution, str, RmsNorm, Linear]:
        """Its heads forget in a few tokens, or in hundreds."""
        self.tensors["state.A_log"] = np.linspace(-5, -1, heads, dtype=np.float32)
        self.tensors["state.dt_bias"], self.tensors["state.D"] = self._normal(1, 2, heads)
        norm, last = self.norm("gated", normed), self.linear("out", HIDDEN, outputs)
        return self.convolution(convolved, 4), "state", norm, last

    def block(self, module: Module, is_varied: bool = False) -> Block:
        norm = self.norm("before", HIDDEN, spread=0 if isinstance(module, Moe) else 0.2)
        return Block(norm, module, 0.5, self.norm("after", HIDDEN) if is_varied else None)

    def check(
        self, subject: str, block: Block, tokens: int = 200, caches: tuple[str, ...] = ("bf16",)
    ) -> None:
        from octavo.models.formats.checkpoint import Checkpoint  # serving does without ml_dtypes

        levels = np.linspace(-2, 2, HIDDEN, dtype=np.float32)  # far enough apart for the router
        inputs = self._random.permuted(np.tile(levels, (tokens, 1)), axis=1)
        expected = PlainModel(self.tensors).block(block, inputs)
        own, states = recipes((block,)), CacheLayout([(block,)], ["bf16"]).recurrent
        exact = {role: convert(recipe, Checkpoint(self)) for role, recipe in own.items()}
        with ThreadPoolExecutor(1) as pool:
            rounded = {
                role: x if own[role].stays_exact else quantize(x, np.ones(x.groups * LANES), pool)
                for role, x in exact.items()
            }
        runner = LayerRunner(self._workspace, HIDDEN, [[0] * tokens])
        for weights, cache in itertools.product(WEIGHT_ERROR, caches):
            lowered = runner.lower((block,), exact if weights == "bf16" else rounded, cache)
            got = np.concatenate(
                [
                    lowered.run(batch, inputs[batch.positions]).copy()
                    for batch in _batches(tokens, states)
                ]
            )
            expect_close(
                f"{subject}, with {weights} weights and a {cache} cache,",
                got if lowered.has_head else got - inputs,
                expected,
                np.hypot(WEIGHT_ERROR[weights], _CACHE_ERROR[cache]),
            )

    def _normal(self, spread: float, *shape: int) -> Array:
        """Exact in bfloat16."""
        values = self._random.standard_normal(shape, np.float32) * np.float32(spread)
        return widen_bfloat16(values.view(np.uint32) >> 16)


def _batches(tokens: int, states: Recurrent) -> list[Batch]:
    blocks, batches, past = np.arange(-(-tokens // BLOCK_TOKENS))[::-1], [], 0
    for size in itertools.cycle(_CHUNKS):
        if not (size := min(size, tokens - past)):
            break
        plan = plan_in_place(states, 0, past, past + size)
        batches.append(Batch.of([Chunk([0] * size, past, blocks, range(size), plan)], BLOCK_TOKENS))
        past += size
    return batches
