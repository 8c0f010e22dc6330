"""On numpy, 8-bit products run on float32 BLAS. They stay exact, however long and lopsided their sums."""

import numpy as np
import pytest

from tests.quantization.support import random_integers
from tests.support import (
    CPU,
    assert_matches_onnxruntime,
    assert_same,
    oracle_session,
    parse_model,
    run,
    session,
    single_node,
)


def steps_of(model, feeds):
    opened = session(model, CPU)
    opened.run(None, feeds)
    return str(opened.explain())


@pytest.mark.parametrize("constant", [(), (1, 3)], ids=["activations", "weights"])
@pytest.mark.parametrize("k", [258, 259, 1031, 40_001])
@pytest.mark.parametrize(("a_zero", "b_zero"), [(0, 0), (255, 2), (3, 255)])
def test_the_largest_sums_of_a_matmul(k, a_zero, b_zero, constant):
    rng = np.random.default_rng(0)
    a, b = random_integers(rng, np.uint8, 4, k), random_integers(rng, np.uint8, k, 4)
    a[0], a[1], b[:, 0], b[:, 1] = 255, 0, 255, 0
    operands = a, b, np.array(a_zero, np.uint8), np.array(b_zero, np.uint8)
    (y,) = run(*single_node("MatMulInteger", *operands, constant=constant), CPU)
    np.testing.assert_array_equal(y, ((a.astype(int) - a_zero) @ (b.astype(int) - b_zero)).astype(np.int32))


@pytest.mark.parametrize("constant", [(), (1, 3)], ids=["activations", "weights"])
@pytest.mark.parametrize(("groups", "channels", "side"), [(1, 61, 3), (2, 61, 3), (4, 1, 19)])
def test_the_largest_sums_of_a_convolution(groups, channels, side, constant):
    rng = np.random.default_rng(0)
    x = random_integers(rng, np.uint8, 2, groups * channels, side + 1, side + 1)
    w, w_zero = random_integers(rng, np.uint8, 4, channels, side, side), np.uint8([0, 255, 7, 128])
    x[0], w[0], w[1] = 255, 255, 0
    operands = x, w, np.array(2, np.uint8), w_zero
    (y,) = run(*single_node("ConvInteger", *operands, constant=constant, group=groups, pads=[1] * 4), CPU)
    padded = np.pad(x.astype(int) - 2, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (2, 3))
    filters = (w.astype(int) - w_zero[:, None, None, None]).reshape(groups, -1, *w.shape[1:])
    expected = np.einsum(
        "ngcyxij,gocij->ngoyx", windows.reshape(2, groups, channels, *windows.shape[2:]), filters
    )
    np.testing.assert_array_equal(y, expected.reshape(y.shape))


def test_ordinary_weights_need_no_split_k():
    rng = np.random.default_rng(0)
    a, b = random_integers(rng, np.uint8, 2, 2048), rng.normal(0, 25, (2048, 8)).astype(np.int8)
    assert steps_of(*single_node("MatMulInteger", a, b, constant=[1])).count("matmul(") == 1


@pytest.mark.parametrize(
    "x",
    [[-1.5, 253.5], [-0.5, 254.5], [3, 9], [-3, -9], [0, 0], 7, np.linspace(-3, 11, 140_001)],
    ids=["saturating", "ties", "positive", "negative", "zeros", "scalar", "blocks"],
)
def test_dynamic_quantization(x):
    model, feeds = single_node("DynamicQuantizeLinear", np.array(x, np.float32), outputs=3)
    for actual, expected in zip(run(model, feeds, CPU), oracle_session(model).run(None, feeds), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    "activation", ["Relu(x)", "Clip(x, half, two)", "Clip(x, low, two)", "Clip(x, half, low)"]
)
@pytest.mark.parametrize("outputs", ["q", "q, y"], ids=["overwritten", "kept"])
def test_dynamic_quantization_after_an_activation(activation, outputs):
    model = parse_model(f"""g (float[N] x) => ({outputs}, scale, zero)
        <float low = {{-1}}, float half = {{0.5}}, float two = {{2}}> {{
        y = {activation}
        q, scale, zero = DynamicQuantizeLinear(y)
    }}""")
    feeds = {"x": np.linspace(-3, 11, 70_001, dtype=np.float32)}
    assert_matches_onnxruntime(model, feeds, CPU, rtol=0, atol=0)


@pytest.mark.parametrize(
    "x", [[], [1, np.nan], [1, np.inf], [-np.inf, 1], [-1e-45, 0], [-3e38, 3e38]], ids=str
)
def test_dynamic_quantization_of_extremes_is_that_of_a_folded_constant(x):
    x = np.array(x, np.float32)
    fed, folded = (
        run(*single_node("DynamicQuantizeLinear", x, outputs=3, constant=constant), CPU)
        for constant in ([], [0])
    )
    assert_same(fed, folded, rtol=0, atol=0)


def test_a_dynamic_layer_makes_no_integer_array():
    model = parse_model("""g (float[3, 2] x) => (float[3, 2] y) <int8[2, 2] w = {1, -2, 3, 4}> {
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)
        real = Cast<to = 1>(sums)
        y = Mul(real, scale)
    }""")
    feeds = {"x": np.float32([[1, -2], [0.3, 5], [0, 1]])}
    np.testing.assert_array_equal(run(model, feeds, CPU), oracle_session(model).run(None, feeds))
    assert "int32[" not in (steps := steps_of(model, feeds)) and "int8[" not in steps


def test_a_batch_norm_joins_the_scale_of_a_dynamic_layer():
    model = parse_model("""g (float[1, 1, 3] x) => (float[1, 2, 3] y)
        <uint8[2, 1, 1] w = {3, 200}, float w_scale = {0.1}, float[2] g = {0.7, -2}, float[2] v = {1, 3}> {
        q, x_scale, zero = DynamicQuantizeLinear(x)
        sums = ConvInteger(q, w, zero)
        real = Cast<to = 1>(sums)
        scale = Mul(x_scale, w_scale)
        scaled = Mul(real, scale)
        y = BatchNormalization(scaled, g, g, g, v)
    }""")
    feeds = {"x": np.float32([[[1, -2, 0.3]]])}
    assert_matches_onnxruntime(model, feeds, CPU)
    assert steps_of(model, feeds).count("multiply(") == 2


def test_dequantizing_gives_no_negative_zero():
    model = parse_model("""g (float[2] x) => (float[2] y) <float scale = {1}, int8 zero = {0}> {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }""")
    assert not np.signbit(run(model, {"x": np.float32([-0.2, -0.0])}, CPU)[0]).any()
