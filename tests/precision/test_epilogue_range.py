"""Sums of float16 GEMMs and convolutions that pass 65,504, and the chains that bring them back."""

import functools

import numpy as np
import pytest

from tests.builds import build
from tests.exports.graphs import Graph
from tests.spatial.networks import launches, lowered
from tests.support import CUDA, assert_same, oracle_session, run, session
from tests.variants import for_every_candidate, forcing
from tests.wgmma import QUANTIZED_TILES, WIDENING_TILES, assert_builds_cleanly, name_of, on_wgmma

pytestmark = pytest.mark.emulated
CHANNELS = 64


def uniform(g, low, high, shape):
    return g.constant(np.random.default_rng(1).uniform(low, high, shape).astype(np.float16))


def matmul(g, rows, columns=CHANNELS):
    x = g.input("x", rows, CHANNELS)
    return x, x @ g.weight(CHANNELS, columns, scale=16.0), (columns,)


def quantized_matmul(g, is_dequantized=False):
    x, codes = (
        g.input("x", 40, CHANNELS),
        np.random.default_rng(0).integers(0, 16, (CHANNELS, CHANNELS), np.uint8),
    )
    if is_dequantized:
        return x, x @ g.constant(np.float16(codes.T * 4.0 - 32)), (CHANNELS,)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(CHANNELS, 2, 16)
    scales, sizes = np.full((CHANNELS, 2), 4, np.float16), {"K": CHANNELS, "N": CHANNELS, "block_size": 32}
    return x, g.MatMulNBits(x, packed, scales, domain="com.microsoft", bits=4, **sizes), (CHANNELS,)


def conv(g, op="Conv", groups=1):
    """Through a pool, so that its input has the channels last."""
    x = g.MaxPool(g.input("x", 1, CHANNELS, 5, 8), kernel_shape=[1, 1])
    weights = g.weight(CHANNELS, CHANNELS // groups, 3, 3, scale=6.0 * groups**0.5)
    sums = getattr(g, op)(x, weights, g.weight(CHANNELS, scale=1000.0), group=groups, pads=[1] * 4)
    return x, sums, (CHANNELS, 1, 1)


# Each gives its input, its sums, and the shape of a number for each channel.
LAYERS = {
    "gemv": ("gemm", lambda g: matmul(g, 2)),
    "gemm": ("gemm", lambda g: matmul(g, 40)),
    "odd_gemm": ("gemm", lambda g: matmul(g, 40, 37)),
    "quantized": ("gemm", quantized_matmul),
    "conv": ("conv", conv),
    "depthwise": ("conv", lambda g: conv(g, groups=CHANNELS)),
    "transposed": ("conv", lambda g: conv(g, "ConvTranspose")),
}

COMING_BACK = {
    "channel_scale": lambda g, x, y, row: y * uniform(g, 0.01, 0.1, row),
    "scalar": lambda g, x, y, row: 0.1 * y,
    "bias_and_divisor": lambda g, x, y, row: (y + g.weight(*row)) / uniform(g, 10, 90, row),
    "layer_scale": lambda g, x, y, row: x + (y + g.weight(*row)) * uniform(g, 0.01, 0.1, row),
    "data_scale": lambda g, x, y, row: y * g.Sigmoid(x) / (g.Abs(x) + 10.0),
    "batch_norm": lambda g, x, y, row: g.Relu(
        g.BatchNormalization(
            y, *(uniform(g, 1, 2, CHANNELS) for _ in range(3)), uniform(g, 1e3, 1e4, CHANNELS)
        )
    ),
    "difference": lambda g, x, y, row: y - g.Sign(x) * 60000.0,
    "large_offset": lambda g, x, y, row: g.Relu(y + -60000.0),
    "leaky_relu": lambda g, x, y, row: g.LeakyRelu(y),
    "glu": lambda g, x, y, row: y * g.Sigmoid(x * 0.01),
    "weak_gate": lambda g, x, y, row: y * (g.Sigmoid(y) * 0.1),
    "root": lambda g, x, y, row: g.Sqrt(g.Abs(y)),
    "wide_clip": lambda g, x, y, row: g.Clip(y * 0.125, -20000.0, 20000.0),
    "gentle_tanh": lambda g, x, y, row: g.Tanh(y * 1e-5),
    "normalized": lambda g, x, y, row: g.LayerNormalization(
        x + y * uniform(g, 0.01, 0.1, row), np.ones(1, np.float16)
    ),
}
# These are right from an infinity too.
SATURATING = {
    "silu": lambda g, x, y, row: y * g.Sigmoid(y),
    "gelu": lambda g, x, y, row: g.Gelu(y, domain="com.microsoft"),
    "biased_gelu_tanh": lambda g, x, y, row: g.FastGelu(y + g.weight(*row), domain="com.microsoft"),
    "quick_gelu": lambda g, x, y, row: y * g.Sigmoid(y * 1.702),
    "hard_swish": lambda g, x, y, row: g.HardSwish(y),
    "relu6": lambda g, x, y, row: g.Clip(y, 0.0, 6.0) * uniform(g, 0.01, 0.1, row),
    "soft_cap": lambda g, x, y, row: g.Tanh(y / 30.0) * 30.0,
    "residual": lambda g, x, y, row: g.Relu(y + g.weight(*row) + x),
}
CHAINS = COMING_BACK | SATURATING
# The pool keeps the result's channels last, so the epilogue takes whole vectors.
CHAINS["pooled"] = lambda g, x, y, row: g.MaxPool(CHAINS["layer_scale"](g, x, y, row), kernel_shape=[1, 1])


def models(layer, chain):
    """Of the chain's result, and of the sums alone."""
    g = Graph(np.float16)
    x, sums, row = layer(g)
    return g.model(CHAINS[chain](g, x, sums, row)), g.model(sums)


class Case:
    def __init__(self, layer, chain):
        self.family, make = LAYERS[layer]
        self.model, _ = models(make, chain)
        if make is quantized_matmul:  # onnxruntime's MatMulNBits rounds its sums
            make = functools.partial(make, is_dequantized=True)
        shape = [dim.dim_value for dim in self.model.graph.input[0].type.tensor_type.shape.dim]
        self.feeds = {"x": np.random.default_rng(0).normal(0, 300, shape).astype(np.float16)}
        self.expected, rounded = (
            oracle_session(each).run(None, self.feeds)[0] for each in models(make, chain)
        )
        assert np.isposinf(rounded).any() and np.isneginf(rounded).any()
        assert np.isfinite(self.expected[np.isinf(rounded)]).any() and not np.isnan(self.expected).any()
        # A sum that is rounded may then cancel.
        largest = abs(self.expected[np.isfinite(self.expected)]).max()
        self.atol = float(largest) * 1e-3

    def check(self):
        assert_same(run(self.model, self.feeds, CUDA), [self.expected], rtol=2e-3, atol=self.atol)


@pytest.mark.parametrize(
    ("layer", "variant", "chain"),
    [
        ("gemm", "cublaslt", "layer_scale"),
        ("gemm", "cublaslt", "silu"),
        ("conv", "implicit_gemm", "batch_norm"),
    ],
)
def test_a_chain_sees_past_the_range_of_float16(layer, variant, chain):
    case = Case(layer, chain)
    with forcing(case.family, lambda each: variant in each.variant.name) as taken:
        case.check()
    assert taken


@pytest.mark.sweep
@pytest.mark.parametrize("chain", COMING_BACK | SATURATING)
def test_every_chain_after_cublaslt(chain):
    test_a_chain_sees_past_the_range_of_float16("gemm", "cublaslt", chain)


@pytest.mark.sweep
@pytest.mark.parametrize("chain", ["layer_scale", "leaky_relu", "silu", "gelu"])
@pytest.mark.parametrize(
    ("layer", "variant"), [("gemm", "wgmma"), ("conv", "wgmma"), ("conv", "implicit_gemm")]
)
def test_kernels_that_stage_their_sums(layer, variant, chain):
    test_a_chain_sees_past_the_range_of_float16(layer, variant, chain)


@pytest.mark.sweep
@pytest.mark.parametrize("layer", LAYERS)
def test_every_candidate(layer):
    case = Case(layer, "pooled" if layer in ("conv", "depthwise") else "channel_scale")
    for_every_candidate(case.family, case.check)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("layer", "tile"),
    [
        (layer, tile)
        for layer in ("gemm", "quantized", "conv")
        for tile in WIDENING_TILES
        if layer != "quantized" or tile in QUANTIZED_TILES
    ],
    ids=name_of,
)
def test_every_wgmma_tile_is_right_and_does_not_spill(layer, tile):
    case = Case(layer, "pooled" if layer == "conv" else "layer_scale")
    with on_wgmma(case.family, tile):
        case.check()
        (launch,) = launches(lowered(case.model, case.feeds), f"wgmma_{case.family}")
    assert_builds_cleanly(launch)


@pytest.mark.sweep
@pytest.mark.parametrize("layer", ["conv", "depthwise", "transposed"])
@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_no_other_convolution_spills(layer, architecture):
    case = Case(layer, "layer_scale")
    for_every_candidate("conv", lambda: build(case.model, case.feeds, architecture, "conv/"))


def has_float32_gemm(model):
    ours = session(model, CUDA)
    ours.run(None, {"x": np.zeros((40, CHANNELS), np.float16)})
    problems = [choice.problem for choice in ours.explain().plans[0].choices]
    assert problems and all("dtype=float" in each for each in problems)
    return any("widens=True" in each or "dtype=float16" not in each for each in problems)


@pytest.mark.sweep
@pytest.mark.parametrize("chain", [*SATURATING, "channel_scale"])
def test_only_chains_that_need_float32_get_it(chain):
    g = Graph(np.float16)
    assert has_float32_gemm(g.model(CHAINS[chain](g, *matmul(g, 40)))) == (chain in COMING_BACK)


HIDDEN_LAYERS = {
    "swiglu": lambda g, gate, up: gate * g.Sigmoid(gate) * up,
    "geglu": lambda g, gate, up: g.Gelu(gate, domain="com.microsoft") * up,
    "squared_relu": lambda g, gate, up: g.Relu(up) ** 2.0,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name != "swiglu")) for name in HIDDEN_LAYERS]
)
def test_an_mlp_stays_in_float16(name):
    g = Graph(np.float16)
    x, up, _ = matmul(g, 40)
    hidden = HIDDEN_LAYERS[name](g, x @ g.weight(CHANNELS, CHANNELS), up)
    assert not has_float32_gemm(g.model(hidden @ g.weight(CHANNELS, CHANNELS) + x))
