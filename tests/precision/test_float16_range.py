"""float16 models whose inputs and results fit the type, while the values in between do not."""

import re
from collections import Counter

import numpy as np
import pytest

from tests.exports.graphs import Graph
from tests.support import CPU, CUDA, assert_same, oracle_session, run, session

SHAPE = (2, 24, 5, 3)
NOISE = np.random.default_rng(0).standard_normal(SHAPE)


def total(g, x, *axes, keepdims=1):
    return g.ReduceSum(x, list(axes), keepdims=keepdims)


def layer_norm(g, x, axes):
    centered = x - g.ReduceMean(x, axes=axes)
    return centered / g.Sqrt(g.ReduceMean(centered**2.0, axes=axes) + 1e-4)


def softmax(g, x, axis):
    weights = g.Exp(x)
    return weights / total(g, weights, axis)


def torch_lrn(g, x):
    squares = g.Pad((x * x).unsqueeze(1), [0, 0, 1, 0, 0, 0, 0, 1, 0, 0])
    means = g.Squeeze(g.AveragePool(squares, kernel_shape=[3, 1, 1]), [1])
    return x / (means * 1e-4 + 1.0) ** 0.75


def shared_square(g, x):
    square = x * x
    return g.Concat(g.Sqrt(square), square * 1e-3, axis=0)


def averaging(g, *shape):
    return g.constant(np.full(shape, 1 / 9, np.float16))


def window_mean(g, x):
    return g.Conv(x, averaging(g, 24, 1, 3, 3), group=24, pads=[1] * 4)


def largest_squares(g, x):
    return g.TopK(x * x, [3], axis=1, outputs=2)


def scaled_mask(g, x):
    """It hides whole rows too."""
    return g.Greater(g.Slice(x, [0], [1], [1]), -0.5).to(np.float16) * -256.0 * 512.0


def shared_mask(g, x):
    mask = scaled_mask(g, x)
    return g.Softmax(g.Softmax(g.Round(x) + mask) * 0.0 + mask)


# For each formula, the standard deviation of its input.
FORMULAS = {
    "layer_norm": (350, lambda g, x: layer_norm(g, x, [1])),
    "layer_norm_over_split_axes": (350, lambda g, x: layer_norm(g, x, [0, 2, 3])),
    "sum_of_squares": (350, lambda g, x: x / g.Sqrt(g.ReduceSumSquare(x, axes=[1]))),
    "long_l2": (16000, lambda g, x: x / g.Max(g.ReduceL2(x, axes=[1]), 1e-4)),
    "softmax": (12, lambda g, x: softmax(g, x, 1)),
    "chain": (350, lambda g, x: g.Sqrt(x * x + 1.0)),
    "mean_by_conv": (350, lambda g, x: x / g.Sqrt(window_mean(g, x * x) + 1e-4)),
    "running_mean": (16000, lambda g, x: g.CumSum(g.Abs(x), 1) / 24.0),
}
MORE_FORMULAS = {
    "rms_norm": (350, lambda g, x: x * g.Reciprocal(g.Sqrt((x * x).mean(1) + 1e-4))),
    "rms_norm_of_tiny_values": (1e-4, lambda g, x: x / g.Sqrt((x * x).mean(2))),
    "norm_of_a_product": (350, lambda g, x: layer_norm(g, x * g.Abs(x), [-1])),
    "far_from_the_mean": (1, lambda g, x: layer_norm(g, g.Sign(x + 1.0) * 60000.0, [1])),
    "first_length": (350, lambda g, x: g.Sqrt(g.Gather(g.ReduceSumSquare(x, axes=[1]), 0))),
    "l1": (16000, lambda g, x: x / g.ReduceL1(x, axes=[1, 2])),
    "dropped_axis": (350, lambda g, x: x / g.Sqrt(total(g, x * x, 1, keepdims=0).unsqueeze(1))),
    "reshaped_squares": (350, lambda g, x: g.Sqrt((x * x).reshape(2, 4, -1).mean())),
    "variance_by_moments": (350, lambda g, x: g.Sqrt((x * x).mean(1) - x.mean(1) * x.mean(1))),
    "scaled_mean": (350, lambda g, x: g.Abs(x * 200.0).mean(1) * 0.5),
    "two_reductions": (350, lambda g, x: g.Sqrt(total(g, g.ReduceSumSquare(x, axes=[3]), 1))),
    "largest_square": (350, lambda g, x: g.Sqrt(g.ReduceMax(x * x, axes=[1]))),
    "geometric_mean": (350, lambda g, x: g.ReduceProd(g.Abs(x), axes=[3]) ** 0.25),
    "log_sum": (350, lambda g, x: g.ReduceLogSum(x * x, axes=[1])),
    "log_sum_exp": (12, lambda g, x: g.Log(total(g, g.Exp(x), 2))),
    "own_log_sum_exp": (350, lambda g, x: g.ReduceLogSumExp(x * x, axes=[1]) * 1e-3),
    "cosine": (350, lambda g, x: total(g, x * g.Abs(x), 1) / g.ReduceL2(x, axes=[1]) ** 2.0),
    "nearest": (350, lambda g, x: g.ArgMin(g.ReduceSumSquare(x, axes=[1]), axis=2)),
    "softmax_of_distances": (350, lambda g, x: g.Softmax(g.Neg(g.ReduceSumSquare(x, axes=[1])))),
    "softplus": (12, lambda g, x: g.Log(g.Exp(x) + 1.0)),
    "own_softplus": (350, lambda g, x: g.Softplus(x * x) * 1e-3),
    "sigmoid": (12, lambda g, x: (lambda e: e / (e + 1.0))(g.Exp(x))),
    "cubic": (60, lambda g, x: (x + x * x * x * 0.04) * 0.01),
    "lp_pool": (16000, lambda g, x: g.LpPool(x, kernel_shape=[5, 3]) * 0.125),
    "lp_pool_by_hand": (350, lambda g, x: g.Sqrt(g.AveragePool(x**2.0, kernel_shape=[2, 2]) * 4.0)),
    "global_lp_pool": (16000, lambda g, x: x / g.GlobalLpPool(x)),
    "lp_normalization": (350, lambda g, x: g.LpNormalization(x * x, axis=1)),
    "lrn": (350, lambda g, x: g.LRN(x, size=3)),
    "lrn_by_hand": (350, torch_lrn),
    "running_squares": (350, lambda g, x: g.Sqrt(g.CumSum(x * x, 1, exclusive=1, reverse=1))),
    "shared_square": (350, shared_square),
    "mean_by_matmul": (350, lambda g, x: x / g.Sqrt(x**2.0 @ averaging(g, 3, 1))),
    "mean_by_matmul_on_the_left": (350, lambda g, x: g.Sqrt(averaging(g, 1, 5) @ (x * x)).reshape(2, -1)),
    "mean_that_fits": (120, lambda g, x: window_mean(g, g.Pad(x * x, [0, 0, 1, 1] * 2))),
    "filter_bank": (350, lambda g, x: g.Log(g.Max((x * x + x * g.Abs(x)) @ averaging(g, 3, 4), 1e-4))),
    "summed_exponentials": (12, lambda g, x: (lambda e: e / (e @ averaging(g, 3, 1)))(g.Exp(x))),
    "pooled_squares": (350, lambda g, x: g.Sqrt(g.MaxPool(x * x, kernel_shape=[2, 2]))),
    "resized_squares": (350, lambda g, x: g.Sqrt(g.Resize(x * x, None, None, [2, 24, 9, 6], mode="linear"))),
    "repeated_squares": (350, lambda g, x: g.Sqrt(g.Resize(x * x, None, None, [2, 24, 10, 6]))),
    "largest_squares": (350, lambda g, x: g.Sqrt(largest_squares(g, x)[0])),
    "places_of_largest_squares": (350, lambda g, x: largest_squares(g, x)[1]),
    "scaled_mask": (1, lambda g, x: g.Softmax(g.Round(x) + scaled_mask(g, x))),
    "shared_mask": (1, shared_mask),
    "scaled_mask_alone": (1, lambda g, x: g.Softmax(scaled_mask(g, x))),
    "compared_squares": (350, lambda g, x: g.Greater(x * x, (x * x).mean(1))),
}


def model_of(formula, shape=SHAPE):
    g = Graph(np.float16)
    return g.model(formula(g, g.input("x", *shape)))


def check(provider, deviation, formula):
    model, feeds = model_of(formula), {"x": (NOISE * deviation).astype(np.float16)}
    expected = oracle_session(model).run(None, feeds)
    assert np.isfinite(expected[0]).all() and expected[0].any()
    assert_same(run(model, feeds, provider), expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("name", FORMULAS)
def test_values_keep_the_range_of_float32(provider, name):
    check(provider, *FORMULAS[name])


@pytest.mark.parametrize("name", MORE_FORMULAS)
@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)])
def test_more_values_keep_the_range_of_float32(provider, name):
    check(provider, *MORE_FORMULAS[name])


@pytest.mark.parametrize("name", [*FORMULAS, "lrn_by_hand", "log_sum_exp", "nearest"])
def test_folded_constants_keep_it_too(name):
    deviation, formula = (FORMULAS | MORE_FORMULAS)[name]
    weights = (NOISE * deviation).astype(np.float16)
    check(CPU, deviation, lambda g, x: formula(g, g.constant(weights)).to(np.float16))


def test_an_output_overflows_and_its_readers_do_not(provider):
    g = Graph(np.float16)
    x = g.input("x", 2, 1)
    squares = x * x
    ours = run(g.model(squares, g.Sqrt(total(g, squares, 0))), {"x": np.float16([[300], [400]])}, provider)
    assert [y.ravel().tolist() for y in ours] == [[np.inf, np.inf], [500]]


def test_a_cast_rounds(provider):
    model = model_of(lambda g, x: ((x * x).to(np.float32).to(np.float16) * 0.25).to(np.float32), [3])
    (y,) = run(model, {"x": np.float16([300, 47, 1e-5])}, provider)
    assert y.tolist() == [np.inf, 2208 / 4, 0]


def test_is_inf_finds_what_would_overflow(provider):
    def without_overflows(g, x):
        square = x * x
        return g.Where(g.IsInf(square), 0.0, square)

    (y,) = run(model_of(without_overflows, [2]), {"x": np.float16([300, 3])}, provider)
    assert y.tolist() == [0, 9]


def test_a_value_equals_its_stored_maximum(provider):
    g = Graph(np.float16)
    sums = total(g, g.input("x", 50, 7), 1)
    peak = g.ReduceMax(sums)
    ours = session(g.model(g.Equal(sums, peak), peak), provider)
    x = NOISE.reshape(-1)[:350].reshape(50, 7).astype(np.float16)
    found, _ = ours.run(None, {"x": x})
    assert np.flatnonzero(found).tolist() == [x.astype(np.float64).sum(1).argmax()]


def kernels(ours):
    return [re.match(r"\w+", step)[0] for step in ours.explain().plans[0].steps]


@pytest.mark.parametrize(
    ("name", "reductions", "maps"), [("layer_norm", 2, 1), ("sum_of_squares", 1, 1), ("softmax", 1, 1)]
)
def test_squares_and_exponentials_are_never_stored(name, reductions, maps):
    ours = session(model_of(FORMULAS[name][1]), CUDA)
    ours.run(None, {"x": NOISE.astype(np.float16)})
    assert Counter(kernels(ours)) == {"reduce_columns": reductions, "map": maps}


@pytest.mark.sweep
@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [1, 2], [0, 1, 2]])
@pytest.mark.parametrize("weights", [(), (0, 1), (2,), (1,)], ids=str)
def test_a_prologue_in_every_layout(axes, weights):
    """Odd and whole vectors, and lengths that are split, with a factor that varies along some axes."""
    g = Graph(np.float16)
    x, w = g.input("x", "a", "b", "c"), g.input("w", "d", "e", "f")
    model = g.model(g.Sqrt(g.ReduceMean(x * x * w, axes=axes)))
    ours, rng = session(model, CUDA), np.random.default_rng(0)
    for shape in [(3, 16, 24), (2, 5, 7), (2, 1, 40000), (2, 3000, 8), (3, 0, 2), (1, 1, 1)]:
        x = (rng.standard_normal(shape) * 350).astype(np.float16)
        w = rng.uniform(1, 2, [n if axis in weights else 1 for axis, n in enumerate(shape)]).astype(
            np.float16
        )
        with np.errstate(invalid="ignore"):
            terms = np.square(x, dtype=np.float64) * w
            expected = np.sqrt(terms.sum(tuple(axes), keepdims=True) / np.prod([shape[a] for a in axes]))
        for each in (ours, session(model, CUDA)):
            assert_same(each.run(None, {"x": x, "w": w}), [expected.astype(np.float16)], rtol=2e-3)


def gram(x):
    rows = x.reshape(0, 0, -1)
    return rows @ rows.transpose(0, 2, 1)


GEMMS_AND_LOGITS = {
    "scaled_gram": lambda g, x: gram(x) / 1024.0,
    "cosines": lambda g, x: gram(x) / g.ReduceSumSquare(x.reshape(0, 0, -1), axes=[2]),
    "einsum_norm": lambda g, x: g.Sqrt(g.Einsum(x, x, equation="bchw,bchw->bc")),
    "softmax_of_scores": lambda g, x: g.Softmax(gram(x) * 1e-6),
    "temperature": lambda g, x: g.Softmax(x / 0.005, axis=1),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.sweep] * (name != "scaled_gram")) for name in GEMMS_AND_LOGITS],
)
def test_gemms_of_activations_and_logits_keep_it_at_every_shape(provider, name):
    """The first shape goes to cuBLASLt, and the second to gpurt's own GEMM."""
    model = model_of(GEMMS_AND_LOGITS[name], ["b", "c", 5, 3])
    ours = session(model, provider)
    for channels in (24, 17):
        feeds = {"x": (NOISE[:, :channels] * 350).astype(np.float16)}
        expected = oracle_session(model).run(None, feeds)
        assert np.isfinite(expected[0]).all()
        assert_same(ours.run(None, feeds), expected, rtol=2e-3, atol=1e-3)
