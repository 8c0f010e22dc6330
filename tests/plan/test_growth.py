"""Planning is linear in a model's size, and a second shape leaves each run with little to check."""

import sys

import numpy as np
import pytest

from tests.exports.graphs import Checked, Graph, feeds_for
from tests.support import CPU, CUDA, session


def calls(work):
    """How many functions it calls, Python's own included."""
    count = 0

    def profile(frame, event, _):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def attention(g, x, masked):
    return g.Softmax(masked(x @ x.transpose(0, 1, 3, 2))) @ x


def stacked(layer):
    def build(g, count):
        x, mask = g.input("x", 1, 2, 3, 16), g.input("mask", 1, 1, 3, 3)
        for index in range(count):
            x = layer(g, x, mask * float(index + 2))
        return [x]

    return build


def joined_slices(g, count):
    x = g.input("x", count + 1, 2)
    return [g.Concat(*(g.Slice(x, [index], [index + 1]) for index in range(count)), axis=0)]


def derived_constants(g, count):
    x, constant = g.input("x", 2048), g.weight(2048)
    for _ in range(count):
        constant = constant * 1.001
        x = x + constant
    return [x]


def float16_chain(g, count):
    x = y = g.input("x", 4, dtype=np.float16)
    for _ in range(3 * count):
        y = g.Tanh(y * y + x)
    return [y]


MODELS = {
    "own biases": stacked(lambda g, x, bias: attention(g, x, lambda s: s + bias)),
    "own fills": stacked(lambda g, x, bias: attention(g, x, lambda s: g.Where(g.Less(bias, 1.0), s, -1e9))),
    "gated scores": stacked(lambda g, x, bias: attention(g, x, lambda s: s * (x.mean() + bias.mean()))),
    "joined slices": joined_slices,
    "a float16 chain": float16_chain,
    "derived constants": derived_constants,
}


@pytest.mark.parametrize("name", MODELS)
def test_planning_is_linear(name):
    def planning(count):
        g = Graph()
        model = g.model(*MODELS[name](g, count))
        ours = session(model, CPU)
        return calls(lambda: ours.run(None, feeds_for(model)))

    planning(2)
    small, large = planning(10), planning(60)
    assert large < 6.3 * small


def resized(size, **attributes):
    return lambda g, x: g.Resize(x, None, None, [1, 1, size, size], **attributes)


def sampled_by_hand(g, x):
    positions = g.Range(0.0, 4.0, 1.0) * (x.size(2).to(np.float32) / 4.0)
    return g.Gather(x, g.Floor(positions).to(np.int64), axis=2)


def resized_by_scales(g, x):
    """As tf2onnx and PyTorch before opset 11 write a resize to a given size."""
    return g.Resize(x, None, g.Div(np.float32([1, 1, 12, 31]), g.Shape(x).to(np.float32)), mode="linear")


TABLES = {
    **{
        f"{mode} {size}": resized(size, mode=mode)
        for mode in ("nearest", "linear", "cubic")
        for size in (1, 4, 8)
    },
    "by hand": sampled_by_hand,
    "stored thresholds": lambda g, x: g.Less(np.float32([36, 44, 52, 60]), x.size(3).to(np.float32)),
    "a stored grid": lambda g, x: g.GridSample(x, g.weight(1, 2, 2, 2, scale=0.5)),
    "by hand, in integers": lambda g, x: g.Gather(x, g.Range(0, 16, 1) * x.size(2) / 16, axis=2),
    "a mask of fixed length": lambda g, x: g.Less(np.arange(64), x.size(3)),
}


@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", TABLES)
def test_a_table_of_positions_costs_no_guards(name, provider):
    g = Graph()
    ours = Checked(g.model(TABLES[name](g, g.input("x", 1, 1, "H", "W"))), provider, tolerance=1e-4)
    for height, width in ((51, 61), (53, 63), (33, 47), (41, 35), (59, 49)):
        ours.run(H=height, W=width)
    plans = ours.session.explain().plans
    assert len(plans) == 2
    assert len(plans[0].guards) <= 7  # the shape, and each axis's range and direction


FLOAT_SIZES = {
    "scales from the shape": resized_by_scales,
    "a scale that is not exact": lambda g, x: g.Resize(
        x, None, np.float32([1, 1, 0.7, 31 / 41]), mode="linear"
    ),
    "a range of floats": lambda g, x: x + g.Range(0.5, x.size(3).to(np.float32), 1.0),
}


@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", FLOAT_SIZES)
def test_a_size_that_comes_through_floats_stays_symbolic(name, provider):
    g = Graph()
    ours = Checked(g.model(FLOAT_SIZES[name](g, g.input("x", 1, 1, "H", "W"))), provider, tolerance=1e-4)
    for height, width in ((51, 61), (53, 63), *((size + 1, size) for size in range(33, 56))):
        ours.run(H=height, W=width)
    assert len(ours.session.explain().plans) <= 3


def test_a_table_that_is_read_as_sizes_splits_no_plan():
    g = Graph()
    x = g.input("x", "S")
    ends = g.Floor(g.Range(0.0, 4.0, 1.0) * (x.size(0).to(np.float32) / 3.0) + 0.5).to(np.int64)
    sizes = g.Slice(ends, [1], [4]) - g.Slice(ends, [0], [3])
    ours = Checked(g.model(*g.Split(x, sizes, outputs=3)))
    for length in (20, 25, 28, 31):
        ours.run(S=length)
    assert len(ours.session.explain().plans) == 2
