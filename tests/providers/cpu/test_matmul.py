"""Matmuls with weights large enough that a few rows take them a block at a time."""

import numpy as np
import pytest

from tests.exports.graphs import Graph
from tests.support import CPU, assert_same, session


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape)


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize(
    ("k", "columns"), [(512, 1024), (1031, 1543), (2, 800_001), (800_001, 2), (1, 1 << 20), (1 << 20, 1)]
)
def test_every_count_of_rows(k, columns, by_columns):
    g, weights = Graph(), whole_numbers(k, columns)
    stored = weights.astype(np.float32)
    matrix = g.constant(stored.T).transpose(1, 0) if by_columns else g.constant(stored)
    ours = session(g.model(g.input("x", "B", "S", k) @ matrix), CPU)
    for leading in [(2, 2), (1, 1), (3, 1), (1, 2), (2, 3), (0, 2), (1, 4), (1, 3), (1, 5), (2, 2)]:
        x = whole_numbers(*leading, k)
        expected = (x @ weights).astype(np.float32)
        assert_same(ours.run(None, {"x": x.astype(np.float32)}), [expected], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rows_that_are_a_view(dtype):
    g, weights, x = Graph(dtype), whole_numbers(1100, 1000), whole_numbers(1100, 3)
    matmul = g.input("x", *x.shape).transpose(1, 0) @ g.constant(weights.astype(dtype))
    outputs = session(g.model(matmul), CPU).run(None, {"x": x.astype(dtype)})
    assert_same(outputs, [(x.T @ weights).astype(dtype)], rtol=0, atol=0)
