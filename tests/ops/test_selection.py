"""Operators whose result has a size that depends on the data."""

import numpy as np
import pytest

from tests.ops.single_nodes import assert_runs_match, normal, swept
from tests.support import CPU, assert_same, run, single_node


def test_non_zero(provider):
    rng = np.random.default_rng(0)
    cases = [
        ((3, 4), 0.5),
        ((5, 2), 0),
        ((2, 2), 1),
        ((1, 1), 1),
        ((60, 70), 0.1),
        ((61, 69), 0.1),
        ((0, 3), 1),
    ]
    runs = [(np.where(rng.random(shape) < share, np.nan, -0.0).astype(np.float32),) for shape, share in cases]
    assert_runs_match(provider, "NonZero", runs)


def test_non_zero_of_a_scalar_and_of_strings():
    assert_same(run(*single_node("NonZero", np.array(3)), CPU), [np.zeros((0, 1), np.int64)])
    assert_same(run(*single_node("NonZero", np.array(["a", "", "0"], object)), CPU), [np.array([[0, 2]])])


@swept
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_compress(provider, axis):
    rng = np.random.default_rng(1)
    cases = [((3, 4), 3), ((5, 6), 2), ((7, 7), 7), ((2, 3), 0), ((9, 8), 8)]
    runs = [(normal(rng, *shape), rng.random(length) < 0.6) for shape, length in cases]
    assert_runs_match(provider, "Compress", runs, axis=axis)


@swept
@pytest.mark.parametrize("in_order", [0, 1])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_unique(provider, axis, in_order):
    rng = np.random.default_rng(2)
    shapes = [(12, 3, 1), (1, 30, 5), (40, 2, 2), (1, 1, 1), (3, 20, 1)]
    runs = [(rng.integers(0, 2 if axis is not None else 9, shape) + 2**53,) for shape in shapes]
    assert_runs_match(provider, "Unique", runs, outputs=4, axis=axis, sorted=in_order)


@swept
def test_unique_of_special_values_and_of_nothing(provider):
    runs = [(np.array(x, np.float32),) for x in ([np.nan, 0, np.inf, np.nan, -0.0, -np.inf], [])]
    assert_runs_match(provider, "Unique", runs, lambda x: np.unique(x, True, True, True), outputs=4)


def test_unique_strings():
    assert_runs_match(CPU, "Unique", [(np.array(["b", "", "ab", "b", "é", ""], object),)], outputs=4)


@swept
@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(provider, centered):
    """Whole coordinates and few scores make ties with each other and with both thresholds."""
    rng = np.random.default_rng(3)
    cases = [
        (1, 1, 6, 3, 0.5),
        (2, 3, 40, 2**62, 0.25),
        (1, 2, 3000, 400, 0.5),
        (2, 2, 300, 9, 0),
        (1, 1, 5, 0, 1),
    ]
    runs = [
        (
            rng.integers(0, 24, (batch, count, 4)).astype(np.float32),
            rng.integers(0, 16, (batch, classes, count)).astype(np.float32),
            *(np.array([most]), np.array([overlap], np.float32), np.array([2], np.float32)),
        )
        for batch, classes, count, most, overlap in cases
    ]
    assert_runs_match(provider, "NonMaxSuppression", runs, center_point_box=centered)
    assert_runs_match(
        provider, "NonMaxSuppression", [inputs[:3] for inputs in runs], center_point_box=centered
    )


def test_non_max_suppression_of_no_boxes():
    inputs = np.zeros((1, 0, 4), np.float32), np.zeros((1, 2, 0), np.float32), np.array([5])
    assert_same(run(*single_node("NonMaxSuppression", *inputs), CPU), [np.zeros((0, 3), np.int64)])
