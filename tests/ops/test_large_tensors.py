"""Tensors that are large enough for kernels that are built for one layout, or that cut their work up."""

import numpy as np
import pytest

from tests.support import assert_same, run, single_node
from tests.variants import forcing

CUDA = "CUDAExecutionProvider"
sweep = pytest.mark.sweep


def normal(shape, dtype=np.float16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def run_packed(*node, **attributes):
    with forcing("map", lambda candidate: candidate.variant.name == "packed") as taken:
        results = run(*single_node(*node, **attributes), CUDA)
    assert taken
    return results


@pytest.mark.parametrize(
    ("shape", "other"),
    [
        ((131075,), (131075,)),
        ((389, 7, 49), (7, 1)),
        pytest.param((130, 1016), (1016,), marks=sweep),
        pytest.param((3, 43, 1024), (3, 43, 1), marks=sweep),
        pytest.param((43691, 3), (3,), marks=sweep),
    ],
)
@pytest.mark.parametrize("dtype", [np.float16, pytest.param(np.int64, marks=sweep)])
def test_broadcasts(shape, other, dtype):
    x, y = (normal(shape) * 9).astype(dtype), (normal(other, seed=1) * 9).astype(dtype)
    assert_same(run_packed("Mul", x, y), [x * y], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 197, 336), (0, 2, 1)),
        pytest.param((2, 336, 197), (0, 2, 1), marks=sweep),
        pytest.param((211, 211, 3), (2, 0, 1), marks=sweep),
        pytest.param((4, 2, 2, 91, 91), (0, 3, 1, 4, 2), marks=sweep),
    ],
)
def test_transposes(shape, axes):
    x = normal(shape)
    assert_same(run_packed("Transpose", x, perm=axes), [x.transpose(axes)], rtol=0, atol=0)


@sweep
def test_a_reversed_slice_and_an_unaligned_concat():
    x = normal((400, 701))
    results = run_packed("Slice", x, [-1], [0], [1], [-2], constant=[1, 2, 3, 4])
    assert_same(results, [x[:, :0:-2]], rtol=0, atol=0)
    parts = normal((400, 332)), normal((400, 334), seed=1)
    assert_same(run(*single_node("Concat", *parts, axis=1), CUDA), [np.hstack(parts)], rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(37, 49, 1), (3, 40000, 1), (300, 5, 3), (2, 5001, 8)])
@pytest.mark.parametrize(
    ("op_type", "last", "dtype"),
    [
        ("ArgMax", 0, np.float16),
        pytest.param("ArgMin", 0, np.float32, marks=sweep),
        pytest.param("ArgMax", 1, np.int8, marks=sweep),
        pytest.param("ArgMin", 1, np.float16, marks=sweep),
        pytest.param("ArgMin", 0, np.uint32, marks=sweep),
    ],
)
def test_argmax_and_argmin_with_ties(shape, op_type, last, dtype):
    x = np.round(normal(shape, np.float32) * 2).astype(np.int32).astype(dtype)
    if x.dtype.kind == "f":
        x[0, ::4], x[1] = -0.0, np.where(x[1] == 3, np.nan, x[1])
    found = (np.argmax if op_type == "ArgMax" else np.argmin)(x[:, ::-1] if last else x, 1)
    node = single_node(op_type, x, axis=1, keepdims=0, select_last_index=last)
    assert_same(run(*node, CUDA), [shape[1] - 1 - found if last else found])


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("shape", [(7, 9001), (7, 17000), (7, 21), (7, 21, 33)])
def test_softmax_in_pieces_and_across_memory(op_type, shape):
    x, half = normal(shape, np.float32) * 5, shape[1] // 2
    x[1, :half], x[2, half], x[3], x[4, half] = -np.inf, np.nan, -np.inf, np.inf
    x[5, half], x[6, [0, -1]] = 42, 30  # one peak that dwarfs the rest, and two that tie
    with np.errstate(invalid="ignore"):
        shifted = x.astype(np.float64) - x.max(1, keepdims=True)
        others = np.where(shifted == 0, 0, np.exp(shifted)).sum(1, keepdims=True)
        logs = shifted - np.log1p(others + ((shifted == 0).sum(1, keepdims=True) - 1))
    (y,) = run(*single_node(op_type, x, axis=1), CUDA)
    np.testing.assert_allclose(y, logs if op_type == "LogSoftmax" else np.exp(logs), rtol=1e-5)


@pytest.mark.parametrize("shape", [(37, 49, 1), (3, 40000, 1), (300, 5, 3), (3, 49, 72), (2, 5001, 8)])
@pytest.mark.parametrize(
    ("op_type", "oracle"), [("ReduceSum", np.sum), pytest.param("ReduceMax", np.max, marks=sweep)]
)
def test_reductions(shape, op_type, oracle):
    x = normal(shape, np.float32) + 1
    (y,) = run(*single_node(op_type, x, [1], constant=[1], keepdims=0), CUDA)
    np.testing.assert_allclose(y, oracle(x.astype(np.float64), 1), rtol=1e-6, atol=1e-6)
