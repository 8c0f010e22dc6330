"""Rewrites give the graph's result for any numbers: NaN, infinities, and scores that rival a fill."""

import numpy as np
import pytest

import gpurt
from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.ops.attention import FAMILY
from gpurt.backends.cuda.ops.attention.problem import AttentionProblem, HeadFormat
from gpurt.backends.cuda.ops.attention.wgmma_prefill import wgmma_kernel
from gpurt.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests import emulator
from tests.attention.test_configs import H100
from tests.emulator import ptxas
from tests.exports.graphs import Checked, Graph, feeds_for
from tests.exports.test_attention import LOWEST, Layer, upper_triangle
from tests.support import CPU, CUDA, assert_same, oracle_session
from tests.variants import for_every_candidate

SWEPT_CUDA = pytest.param(CUDA, marks=pytest.mark.sweep)


def padding(g, fill):
    return g.Where(g.keep(), 0.0, fill)


MASKS = {
    "none": lambda g: g.scores(),
    "where lowest": lambda g: g.Where(g.keep(), g.scores(), LOWEST),
    "where -1e9": lambda g: g.Where(g.keep(), g.scores(), -1e9),
    "where -10000": lambda g: g.Where(g.keep("B", 1, "S", "S"), g.scores(), -1e4),
    "where 0": lambda g: g.Where(g.keep(), g.scores(), 0.0),
    "where -inf": lambda g: g.Where(g.keep(), g.scores(), -np.inf),
    "added lowest": lambda g: g.scores() + padding(g, LOWEST),
    "added -inf": lambda g: g.scores() + padding(g, -np.inf),
    "causal where lowest": lambda g: g.Where(g.causal(), g.scores(), LOWEST),
    "causal where -65504": lambda g: g.Where(g.causal(), g.scores(), -65504.0),
    "causal where -inf": lambda g: g.Where(g.causal(), g.scores(), -np.inf),
    "causal added -1e9": lambda g: g.scores() + upper_triangle(g, -1e9),
    "causal added -inf": lambda g: g.scores() + upper_triangle(g),
    "causal and padding": lambda g: g.scores() + g.Where(g.And(g.causal(), g.keep()), 0.0, -np.inf),
    "where causal and padding": lambda g: g.Where(g.And(g.causal(), g.keep()), g.scores(), -np.inf),
    "where, then a bias": lambda g: g.Where(g.causal(), g.scores(), LOWEST) + padding(g, LOWEST),
    "where, then causal": lambda g: g.Where(g.keep(), g.scores(), LOWEST) + upper_triangle(g),
    "a bias, then where": lambda g: g.Where(g.keep(), g.scores() + g.input("bias", "S"), -1e4),
    "causal, then a bias": lambda g: g.scores() + upper_triangle(g) + g.input("bias", "S"),
    "two wheres": lambda g: g.Where(g.keep(), g.Where(g.causal(), g.scores(), -2.5e38), -3e38),
    "soft cap": lambda g: g.Where(g.causal(), g.Tanh(g.scores() / 2.0) * 2.0, LOWEST),
}


def spoiled(model, length):
    """Each batch entry has its own kind of trouble, mostly at a last key that the padding hides."""
    feeds = feeds_for(model, B=12, S=length)
    q, k, v = (feeds[name] for name in "qkv")
    k[1, -1], k[2, -1, :, 0], k[3, 0, :, 0], k[4, 1] = np.nan, np.inf, -np.inf, np.nan
    v[5, -1, :, 3], v[6, -1, :, 3], q[7, 1] = np.nan, np.inf, np.nan
    k[8, -1] = v[8, -1] = np.nan
    if q.dtype == np.float32:
        k[9, -1] *= 1e12
        q[10], k[10] = abs(q[10]) * 1e6, abs(k[10]) * -1e6
    if "keep" in feeds:
        feeds["keep"][..., :2], feeds["keep"][..., -1], feeds["keep"][11] = True, False, False
    return feeds


def assert_exact(mask, provider, *, is_guarded, lengths=(5, 19), dtype=np.float32, groups=4, size=16):
    g = Layer(dtype, groups, size)
    model = g.model((g.guarded if is_guarded else g.attend)(MASKS[mask](g)))
    layer = Checked(model, provider, 2e-5 if dtype == np.float32 else 5e-3)
    for length in lengths:
        feeds = spoiled(model, length)
        layer.run(feeds)
        assert layer.attentions == 1, layer.notes
        if "bias" in feeds:
            feeds["bias"][-1] = np.nan
            layer.run(feeds)


@pytest.mark.parametrize("provider", [CPU, SWEPT_CUDA])
@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_any_numbers(mask, is_guarded, provider):
    assert_exact(mask, provider, is_guarded=is_guarded)


def test_a_fill_and_a_causal_mask_on_cuda():
    assert_exact("where causal and padding", CUDA, is_guarded=True, lengths=[19], groups=1)


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_every_prefill_kernel(dtype):
    def check():
        assert_exact(
            "a bias, then where", CUDA, is_guarded=True, lengths=[70], dtype=dtype, groups=1, size=64
        )

    assert len(for_every_candidate("attention", check)) > 3


@pytest.mark.sweep
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    ("dtype", "mask_dtype"), [(FLOAT16,) * 2, (FLOAT16, FLOAT32), (FLOAT32,) * 2], ids=str
)
@pytest.mark.parametrize(("has_bias", "has_fill"), [(True, False), (False, True), (True, True)])
def test_the_first_choices_have_no_spills(has_bias, has_fill, dtype, mask_dtype, size):
    flags = {"has_fill": has_fill, "is_strict": True, "zeroes_nan_rows": not has_fill}
    heads = HeadFormat(dtype, size, has_bias=has_bias, has_float32_masks=mask_dtype != dtype, **flags)
    for batch, tokens in ((32, 128), (1, 4096)):
        best = FAMILY.candidates(AttentionProblem(heads, 12, 1, batch, tokens, tokens, 49152), H100)[0]
        is_wgmma = best.variant.name == "wgmma"
        tiled = (
            wgmma_kernel(heads, best.config) if is_wgmma else best.variant.kernel(heads, H100, best.config)
        )
        assert ptxas.performance_warnings(compiler.compile_source(tiled.kernel.source, 90).log) == [], best


@pytest.mark.parametrize(
    ("provider", "length"), [(CPU, 260), pytest.param(CUDA, 130, marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize("mask", ["causal where -65504", "causal added -inf"])
def test_keys_in_tiles_that_would_be_skipped(mask, provider, length):
    assert_exact(mask, provider, is_guarded=True, lengths=[length], groups=1)


@pytest.mark.parametrize("provider", [CPU, SWEPT_CUDA])
@pytest.mark.parametrize("mask", ["where -10000", "where -inf", "causal and padding"])
def test_half_precision(mask, provider):
    assert_exact(mask, provider, is_guarded=True, lengths=[19], dtype=np.float16)


TWO_MASKS = {
    "added in turn": lambda g: g.scores() + upper_triangle(g, -65504.0) + padding(g, -65504.0),
    "summed first": lambda g: g.scores() + (upper_triangle(g, -65504.0) + padding(g, -65504.0)),
    "a bias and a mask": lambda g: g.scores() + (g.input("bias", "S") * 20.0 + padding(g, -65504.0)),
    "where, then a bias": lambda g: g.Where(g.causal(), g.scores(), -65504.0) + padding(g, -65504.0),
    "one that is scaled up": lambda g: g.scores() + padding(g, -65504.0) * 2.0,
    "beside a causal one": lambda g: (lambda mask: g.scores() + mask + mask + upper_triangle(g))(
        padding(g, -65504.0)
    ),
}


def assert_finite(mask, provider, length=19, size=16):
    g = Layer(np.float16, 4, size)
    layer = Checked(g.model(g.attend(TWO_MASKS[mask](g))), provider, 2e-2)  # float32 is coarse at 2^17
    feeds = feeds_for(layer.model, B=2, S=length)
    feeds["keep"][0], feeds["keep"][1, ..., :3] = False, False
    layer.run(feeds)
    assert layer.attentions == 1 and np.isfinite(layer.outputs[0]).all()


@pytest.mark.parametrize("provider", [CPU, SWEPT_CUDA])
@pytest.mark.parametrize("mask", TWO_MASKS)
def test_a_row_that_is_masked_twice_in_float16(mask, provider):
    assert_finite(mask, provider)


@pytest.mark.sweep
@pytest.mark.emulated
def test_float32_masks_on_every_float16_kernel():
    assert (
        len(for_every_candidate("attention", lambda: assert_finite("where, then a bias", CUDA, 70, 64))) > 3
    )


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "options"), [(BFLOAT16, {}), (FLOAT32, {"use_float16": "1"})], ids=str)
def test_a_fill_in_a_type_that_onnxruntime_does_not_run(dtype, options):
    def model(dtype):
        g = Layer()
        g.q, g.k, g.v = (each.to(dtype) for each in (g.q * 0.25, g.k, g.v))
        return g.model(g.attend(g.Where(g.keep(), g.qk(), g.constant(-1e30).to(dtype))).to(FLOAT32))

    feeds = {name: each[:6] for name, each in spoiled(model(dtype), 19).items()}
    ours = gpurt.InferenceSession(model(dtype).SerializeToString(), providers=[(CUDA, options)])
    assert_same(ours.run(None, feeds), oracle_session(model(FLOAT32)).run(None, feeds), rtol=0.03, atol=0.03)
    assert "attention_prefill" in str(ours.explain())


@pytest.mark.parametrize("provider", [CPU, SWEPT_CUDA])
def test_one_query(provider):
    g = Layer()
    g.q = g.Slice(g.q, [1], [2], [2])
    layer = Checked(g.model(g.guarded(MASKS["a bias, then where"](g))), provider)
    layer.run(spoiled(layer.model, 150))
    assert layer.attentions == 1


@pytest.mark.parametrize("provider", [CPU, SWEPT_CUDA])
def test_huge_biases_keep_their_order(provider):
    g = Layer()
    layer = Checked(g.model(g.attend(g.scores() + g.input("bias", "B", 1, 1, "S"))), provider)
    bias = np.float32([[-3.4e38, -2.5e38, -3e38], [3e38, 3.4e38, 0], [-1e9, -1e9, -1e9]])
    layer.run({**feeds_for(layer.model, B=3, S=3), "bias": bias.reshape(3, 1, 1, 3)})
    assert layer.attentions == 1


@pytest.mark.parametrize("provider", [CPU, SWEPT_CUDA])
@pytest.mark.parametrize("factor", [1e-25, 1e25])
def test_a_factor_that_keeps_the_product_in_range_is_not_folded(factor, provider):
    g = Layer()
    layer = Checked(g.model(g.attend(g.qk(g.q * factor, g.k * factor))), provider)
    feeds = feeds_for(layer.model, B=2, S=5)
    layer.run({**feeds, **{name: feeds[name] / np.float32(factor) for name in "qk"}})
    assert layer.attentions == 1


def test_a_fill_that_a_cast_turns_into_infinity():
    g = Layer()
    masked = g.Where(g.keep(), g.scores(), -1e9).to(np.float16)
    layer = Checked(g.model(g.Softmax(masked).to(np.float32) @ g.v))
    (output,) = layer.session.run(
        None, {**feeds_for(layer.model, B=1, S=5), "keep": np.zeros((1, 1, 1, 5), bool)}
    )
    assert np.isnan(output).all()
    assert "cast to a narrower type" in layer.notes


@pytest.mark.sweep
def test_a_large_factor_is_not_spread_over_a_gemm_and_its_residual():
    g = Graph()
    x = g.input("x", 70, 64)
    model = g.model((x @ g.constant(-np.eye(64, dtype=np.float32)) + x) * 1e20)
    Checked(model, CUDA).run({"x": np.full((70, 64), 2.0**100, np.float32)})


def test_scales_whose_product_overflows_stay_apart():
    g = Graph()
    x, weights = g.input("x", 4, 64, dtype=np.int8), np.ones((64, 16), np.int8)
    layer = Checked(g.model(g.DequantizeLinear(x, 1e22) @ g.DequantizeLinear(weights, 1e22)))
    (output,) = layer.session.run(None, {"x": np.zeros((4, 64), np.int8)})
    assert (output == 0).all()
    assert "the product of their scales could overflow" in layer.notes


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize("mask", ["causal where -65504", "causal added -inf"])
def test_the_guard_recomputes_nothing_for_ordinary_numbers(mask):
    g = Layer()
    layer = Checked(g.model(g.attend(MASKS[mask](g))), CUDA)
    feeds = feeds_for(layer.model, B=2, S=64)
    with emulator.measure() as run:
        layer.run(feeds)
    (guard,) = (launch for launch in run.launches if launch.name == "causal_guard")
    assert guard.bytes_written < feeds["q"][0, :, 0].nbytes  # the output of one head
