"""Activations, generators and losses on seeded inputs of several shapes."""

import numpy as np
import pytest

from gpurt.errors import InvalidArgument
from tests.ops.single_nodes import assert_runs_match, normal, swept
from tests.support import run, single_node

SHAPES = [(2, 3, 4), (1, 5, 2), (4, 2, 7), (3, 6, 3)]


@swept
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Celu", {"alpha": 2.0}),
        ("Selu", {}),
        ("Shrink", {"bias": 0.5, "lambd": 1.0}),
        ("Softsign", {}),
        ("ThresholdedRelu", {"alpha": 0.5}),
        ("Mish", {}),
        ("Hardmax", {"axis": 1}),
        ("Hardmax", {"axis": 1, "opset": 11}),
    ],
)
def test_activations_with_ties(provider, op_type, attributes):
    rng = np.random.default_rng(0)
    runs = [(np.round(4 * normal(rng, *shape)) / 2,) for shape in [*SHAPES, (0, 2, 2)]]
    assert_runs_match(provider, op_type, runs, **attributes)


@swept
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(provider, axis):
    rng = np.random.default_rng(1)
    values = np.array([-1, 7], np.float32)
    runs = [(rng.integers(-8, 8, shape), np.array(depth), values) for *shape, depth in SHAPES]
    assert_runs_match(provider, "OneHot", runs, axis=axis)


@swept
@pytest.mark.parametrize("k", [-2, 0, 3])
def test_eye_like(provider, k):
    assert_runs_match(
        provider, "EyeLike", [(np.zeros(shape[1:], np.int32),) for shape in SHAPES], k=k, dtype=1
    )


@swept
@pytest.mark.parametrize("time", [0, 1])
def test_reverse_sequence(provider, time):
    rng = np.random.default_rng(2)
    runs = [(normal(rng, *shape), rng.integers(1, shape[time] + 1, shape[1 - time])) for shape in SHAPES]
    assert_runs_match(provider, "ReverseSequence", runs, time_axis=time, batch_axis=1 - time)
    with pytest.raises(InvalidArgument, match="length is out of range"):
        x, lengths = runs[0]
        run(*single_node("ReverseSequence", x, lengths + 9, time_axis=time, batch_axis=1 - time), provider)


@swept
@pytest.mark.parametrize("op_type", ["CumSum", "CumProd"])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_cumulative_sums_and_products(provider, op_type, exclusive, reverse):
    rng = np.random.default_rng(3)
    runs = [
        (2 * rng.integers(-9, 9, shape) + 1, np.array(1)) for shape in [*SHAPES, (1, 5000, 2), (1, 4500, 1)]
    ]
    assert_runs_match(provider, op_type, runs, opset=26, exclusive=exclusive, reverse=reverse)


@swept
def test_log_cum_sum_exp_of_a_wide_range(provider):
    def expect(x):
        prefixes = np.where(np.tri(len(x), dtype=bool), x.astype(np.float64), -np.inf)
        peaks = prefixes.max(1)
        return (np.log(np.exp(prefixes - peaks[:, None]).sum(1)) + peaks).astype(np.float32)

    rng = np.random.default_rng(4)
    runs = [(normal(rng, n) * 3 + np.linspace(-900, 900, n, dtype=np.float32),) for n in (1, 40, 2100)]
    assert_runs_match(provider, "LogCumSumExp", runs, expect, opset=29)


@swept
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_losses(provider, op_type, reduction):
    rng = np.random.default_rng(5)
    runs = [
        (normal(rng, batch, classes, n), rng.integers(-1, classes, (batch, n)), abs(normal(rng, classes)))
        for batch, classes, n in SHAPES
    ]
    assert_runs_match(provider, op_type, runs, reduction=reduction, ignore_index=-1)
    with pytest.raises(InvalidArgument, match="not one of the classes"):
        run(*single_node(op_type, runs[0][0], np.full_like(runs[0][1], -1)), provider)
