"""Numbers at their edges. Python's integers and float64 give the expected values."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tests.ops.single_nodes import assert_runs_match, swept
from tests.support import CPU, assert_same, parse_model, run, session, single_node

LOW, HIGH = -(2**63), 2**63 - 1
LARGE = [2**31 + 1, 2**53 + 1, 2**53, -(2**53) - 1, HIGH, HIGH - 1, LOW, LOW + 1, -7, 3]


def wrapped(values, dtype=np.int64):
    return np.array(np.array(values, object) % 2**64, np.uint64).astype(dtype)


def truncated(a, b):
    return math.trunc(Fraction(a, b))


def assert_gives(provider, expected, op_type, *inputs, rtol=0, **node):
    assert_same(run(*single_node(op_type, *inputs, **node), provider), [np.asarray(expected)], rtol, atol=0)


@swept
@pytest.mark.parametrize(
    ("op_type", "attributes", "exact"),
    [
        ("Div", {}, truncated),
        ("Mod", {}, lambda a, b: a % b),
        ("Mod", {"fmod": 1}, lambda a, b: a - b * truncated(a, b)),
        ("Mul", {}, lambda a, b: a * b),
        ("Max", {}, max),
        ("PRelu", {}, lambda a, b: a * b if a < 0 else a),
    ],
)
def test_integer_arithmetic(provider, op_type, attributes, exact):
    divisors = [*LARGE, -1]
    expected = wrapped([[exact(a, b) for b in divisors] for a in LARGE])
    a = np.repeat(np.array(LARGE)[:, None], len(divisors), 1)
    assert_gives(provider, expected, op_type, a, np.array(divisors), **attributes)


@swept
def test_neighbouring_integers_are_told_apart(provider):
    x = np.array([2**53, 2**53 + 1, 2**53 + 2, 2**53 - 1])
    assert_gives(provider, x[[0, 1, 1, 0]], "Clip", x, x[0], x[1])
    assert_gives(provider, [1], "ArgMax", x[:2])
    assert_gives(provider, x[:1], "ReduceMin", x[:2])
    assert_gives(provider, [False, True, False, False], "Equal", x, x[1])
    assert_gives(provider, x - 2, "Shrink", x, bias=2.0)
    assert_gives(provider, np.cumsum(x), "CumSum", x, np.array(0))
    assert_gives(provider, [sum(x.tolist())], "ReduceL1", -x)


@swept
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_integer_means_round_toward_zero_and_never_overflow(provider, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rng = np.random.default_rng(0)
    edges = np.array([low, low + 1, high - 1, high, 0, 1], dtype)
    runs = [(rng.choice(edges, (40, n)),) for n in (1, 2, 3, 7)]

    def expect(x):
        return np.array([[truncated(sum(row), len(row))] for row in x.tolist()], dtype)

    assert_runs_match(provider, "ReduceMean", runs, expect, opset=13, axes=[1])


@swept
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_integer_l2_norms_round_down(provider, dtype):
    rng = np.random.default_rng(1)
    high = np.iinfo(dtype).max
    units = rng.integers(1, high // 6, (200, 1), dtype) >> rng.integers(0, 62, (200, 1)).astype(dtype)
    triples = units * np.array([3, 4], dtype)
    runs = [(triples,), (triples - np.array([0, 1], dtype) * (units > 0),), (np.tile(units, 30),)]
    runs += [(np.array([[high], [high - 1], [0], [1]], dtype),), (np.ones((1, 3), dtype),)]
    if dtype != np.uint64:
        runs.append((-triples,))

    def expect(x):
        return np.array([[math.isqrt(sum(each * each for each in row))] for row in x.tolist()], dtype)

    assert_runs_match(provider, "ReduceL2", runs, expect, opset=13, axes=[1])


@swept
def test_powers(provider):
    bases, exact = np.array([3, -3, 2**53 + 1, 4, 7]), [3**39, -(3**39), 2**53 + 1]
    assert_gives(provider, [*exact, 1, 0], "Pow", bases, np.array([39, 39, 1, 0, -1]))
    assert_gives(provider, [*exact, 2, 18], "Pow", bases, np.array([39, 39, 1, 0.5, 1.5], np.float32))
    assert_gives(provider, [-1.0, 1.0], "Pow", np.array(-1.0), np.array([2**53 + 1, 2**53 + 2]))


@swept
def test_integer_matmuls(provider):
    a, b, c = np.array([[2**30 + 1, 3]]), np.array([[2**29 + 1], [5]]), np.array([2**55 + 1])
    product = (2**30 + 1) * (2**29 + 1) + 15
    assert_gives(provider, [[product]], "MatMul", a, b)
    assert_gives(provider, [[3 * product - 2 * (2**55 + 1)]], "Gemm", a, b, c, alpha=3.0, beta=-2.0)
    one = np.ones((1, 1), np.int32)
    assert_gives(provider, one, "Gemm", one, one, one, alpha=0.5, beta=0.5)


@swept
def test_integer_ranges(provider):
    cases = [
        (2**53 + 1, 2**53 + 6, 2),
        (HIGH - 3, HIGH, 1),
        (LOW, HIGH, 2**62 + 1),
        (HIGH, LOW, LOW),
        (5, 1, 1),
    ]
    runs = [tuple(map(np.int64, case)) for case in cases]
    assert_runs_match(provider, "Range", runs, lambda *case: np.array(range(*case), np.int64))


@swept
def test_arithmetic_on_shapes_wraps_and_rounds_as_on_data(provider):
    model = parse_model(f"""g (float[N] x) => (int64[1] big, int64[1] over, int32[1] small, int64[1] part)
        <int64 large = {{{2**62 + 1}}}, int64 most = {{{HIGH}}},
         int32 wide = {{{2**30}}}, int64 less = {{-4}}> {{
        n = Shape(x)
        big = Mul(n, large)
        sum = Add(n, most)
        over = Div(sum, n)
        narrow = Cast<to = 6>(n)
        small = Mul(narrow, wide)
        part = Div(n, less)
    }}""")
    ours = session(model, provider)
    for n in (1, 2, 3, 5, 7, 1):
        expected = [n * (2**62 + 1), truncated(n + HIGH - 2**64, n), n * 2**30, truncated(n, -4)]
        types = [np.int64, np.int64, np.int32, np.int64]
        actual = ours.run(None, {"x": np.zeros(n, np.float32)})
        assert_same(actual, [wrapped([value], dtype) for value, dtype in zip(expected, types, strict=True)])


@swept
def test_half_precision_does_not_overflow_on_the_way(provider):
    def half(*values):
        return np.array(values, np.float16)

    large, ones = np.full(1024, 1000, np.float16), np.ones(4096, np.float16)
    assert_gives(provider, half(1000), "ReduceMean", large)
    assert_gives(provider, half(32000), "ReduceL2", large)
    assert_gives(provider, half(math.log(1024_000)), "ReduceLogSum", large)
    assert_gives(provider, half(1000 + math.log(1024)), "ReduceLogSumExp", large)
    assert_gives(provider, half(4096), "ReduceSum", ones)
    assert_gives(provider, half(*range(1, 4097)), "CumSum", ones, np.array(0))
    assert_gives(provider, half(60000), "Sum", half(60000), half(60000), half(-60000))
    assert_gives(provider, half(60000), "Mean", half(60000), half(60000))
    small = np.full(1024, 2**-20, np.float16)
    assert_gives(provider, np.float16(1000**2 / 1024), "Einsum", large, large, small, equation="i,i,i")
    assert_gives(provider, half([1000]), "Gemm", large[None], large[:, None], alpha=2**-10 / 1000, rtol=1e-3)
    assert_gives(provider, half(-np.inf, 1), "Clip", half(-np.inf, 2), max=1.0, opset=10)


def assert_sums_hold(provider, count):
    """Equal terms round the same way every time, which is the worst case."""
    x, tenth = np.full(count, 0.1, np.float32), float(np.float32(0.1))
    for shape, axis in [((count,), 0), ((count // 2, 2), 0), ((2, count // 64, 32), 1)]:
        expected = np.full(np.delete(shape, axis), tenth * shape[axis], np.float32)
        assert_gives(
            provider, expected, "ReduceSum", x.reshape(shape), np.array([axis]), keepdims=0, rtol=1e-6
        )
    columns = x.reshape(-1, 2)
    assert_gives(
        provider, np.full((2, 1), tenth, np.float32), "ReduceMean", columns.T, np.array([1]), rtol=1e-6
    )
    assert_gives(provider, np.full_like(columns, 2 / count), "Softmax", columns, axis=0, rtol=1e-6)
    sums = (np.arange(1, count + 1) * tenth).astype(np.float32)
    assert_gives(provider, sums, "CumSum", x, np.array(0), rtol=1e-6)
    ones = np.ones_like(x)
    assert_gives(provider, ones, "RMSNormalization", x, ones, epsilon=0.0, opset=23, rtol=1e-6)


@swept
def test_long_sums_do_not_drift(provider):
    assert_sums_hold(provider, 2**18)


@pytest.mark.sweep
def test_sums_of_tens_of_millions_do_not_drift():
    assert_sums_hold(CPU, 20_000_000)


@swept
def test_ties_and_rounding(provider):
    halves = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5], np.float32)
    assert_gives(provider, np.array([-2, -2, 0, 0, 2, 2], np.float32), "Round", halves)
    assert_gives(provider, [-2, -1, 0, 0, 1, 2], "Cast", halves, to=7)
    assert_gives(provider, np.array([2048, 2052], np.float16), "Cast", np.array([2049.0, 2051]), to=10)
    tied = np.zeros(5000, np.float32)
    tied[[700, 4100]], tied[3] = 1, -0.0
    assert_gives(provider, [700], "ArgMax", tied)
    assert_gives(provider, [4100], "ArgMax", tied, select_last_index=1)
    assert_gives(provider, [0], "ArgMin", tied)
    assert_gives(provider, np.full(6, -1, np.float32), "Clip", halves, np.float32(1), np.float32(-1))
