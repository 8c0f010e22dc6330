"""What exported detectors are made of: deformable attention, slice assignments, stacks and index tables."""

import numpy as np
import pytest

from tests.exports.graphs import Checked, Graph, feeds_for
from tests.support import CPU, CUDA, assert_same, oracle_session, session

HEADS, POINTS, LEVELS = 2, 3, [(4, 5), (2, 3)]


def deformable_attention(channels, join, dtype=np.float32, **settings):
    """As transformers writes it. `join` is "stack" in Deformable DETR, and "concat" in D-FINE."""
    graph = Graph(dtype)
    value = graph.input("value", "B", sum(h * w for h, w in LEVELS), HEADS * channels)
    grids = graph.input("grids", "B", "S", HEADS, len(LEVELS), POINTS, 2)
    weights = graph.input("weights", "B", "S", HEADS, len(LEVELS) * POINTS)
    images, samples = graph.Mul(value.size(0), HEADS).unsqueeze(0), []

    def merged(x, *shape):
        return graph.Reshape(x, graph.Concat(images, list(shape), axis=0))

    levels = graph.Split(value, [h * w for h, w in LEVELS], axis=1, outputs=len(LEVELS))
    for index, (level, plane) in enumerate(zip(levels, LEVELS, strict=True)):
        grid = merged(graph.Gather(grids, index, axis=3).transpose(0, 2, 1, 3, 4), -1, POINTS, 2)
        samples.append(graph.GridSample(merged(level.transpose(0, 2, 1), channels, *plane), grid, **settings))
    if join == "stack":
        joined = graph.Concat(*(each.unsqueeze(3) for each in samples), axis=3).reshape(0, 0, 0, -1)
    else:
        joined = graph.Concat(*samples, axis=3)
    weights = merged(weights.transpose(0, 2, 1, 3), 1, -1, len(LEVELS) * POINTS)
    sums = graph.ReduceSum(joined * weights, [-1], keepdims=0)
    unmerged = graph.Reshape(sums, graph.Concat(value.size(0).unsqueeze(0), [HEADS * channels, -1], axis=0))
    return graph, unmerged.transpose(0, 2, 1), joined


@pytest.mark.parametrize(
    ("channels", "join", "settings"),
    [(8, "stack", {}), (3, "concat", {"padding_mode": "border", "align_corners": 1})],
)
def test_deformable_attention_stores_no_samples(provider, channels, join, settings):
    graph, result, _ = deformable_attention(channels, join, **settings)
    model = Checked(graph.model(result), provider)
    for steps in model.run_each():
        assert (steps["grid_sample"], steps["concat"]) == (len(LEVELS), 0)
        if provider == CUDA and channels == 8:
            assert steps.total() == len(LEVELS) + 1


def test_deformable_attention_with_many_queries():
    graph, result, _ = deformable_attention(8, "stack")
    assert Checked(graph.model(result)).run(B=2, S=50)["grid_sample"] == len(LEVELS)


def test_deformable_attention_whose_samples_are_read_stays_apart():
    graph, result, samples = deformable_attention(8, "stack")
    model = Checked(graph.model(result, samples))
    model.run(B=2, S=5)
    assert "something else reads its samples" in model.notes


@pytest.mark.sweep
def test_deformable_attention_in_float16(provider):
    narrow, wide = (
        graph.model(y) for graph, y, _ in (deformable_attention(8, "stack", t) for t in ("f2", "f4"))
    )
    feeds = feeds_for(narrow, B=2, S=5)
    (expected,) = oracle_session(wide).run(None, {name: x.astype(np.float32) for name, x in feeds.items()})
    assert_same(session(narrow, provider).run(None, feeds), [expected.astype(np.float16)], 2e-3, 2e-3)


def slice_assignment(shape, ranges):
    """`(-x)[ranges] = y`, as the TorchScript exporter writes it. None stands for a whole axis."""
    graph = Graph()
    x = graph.Neg(graph.input("x", *shape))
    sizes = [size if own is None else len(own) for size, own in zip(shape, ranges, strict=True)]
    y, columns = graph.input("y", *sizes), []
    for axis, own in enumerate(ranges):
        positions = graph.Range(0, x.size(axis), 1) if own is None else graph.constant(list(own))
        along = positions.reshape(-1, *[1] * (len(shape) - 1 - axis))
        columns.append(graph.Expand(along, graph.Shape(y)).unsqueeze(-1))
    return graph.model(graph.ScatterND(x, graph.Concat(*columns, axis=-1), y))


@pytest.mark.parametrize(
    ("shape", "ranges", "is_one_slice"),
    [
        (("B", "S", 4), (None, None, range(2)), True),
        (("B", "S", 4), (None, None, range(3, 4)), True),
        (("B", 6, "S"), (None, range(1, 4), None), True),
        ((5, "B", "S"), (range(2, 5), None, None), True),
        (("B", "S", 4), (None, None, range(4)), True),
        (("B", "S", 4), (None, None, [2, 1]), False),
        (("B", "S", 5), (None, None, range(0, 4, 2)), False),
        (("B", 6, 4), (None, range(1, 4), range(2)), False),
    ],
)
@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)])
def test_assigning_one_slice_needs_no_scatter(provider, shape, ranges, is_one_slice):
    model = Checked(slice_assignment(shape, ranges), provider)
    assert [bool(steps["scatter"]) for steps in model.run_each()] == [not is_one_slice] * 4


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.bool_, np.int64])
def test_a_concat_copies_eight_inputs_in_a_launch(dtype):
    graph = Graph(dtype)
    x = graph.input("x", "B", "S", 48)
    spans = [(0, 16, 1), (16, 48, 1), (1, 4, 1), (2, 10, 1), (0, 48, 2), (47, 0, -1), (5, 6, 1), (8, 40, 1)]
    parts = [graph.Slice(x, [start], [end], [2], [step]) for start, end, step in spans]
    model = Checked(graph.model(graph.Concat(*parts, x, x, axis=2)), CUDA, tolerance=0)
    assert model.run_each(((2, 5), (3, 70), (1, 1))) == [{"concat": 2}] * 3


@pytest.mark.emulated
def test_a_concat_transposes_in_the_same_launch():
    graph = Graph()
    x, y = graph.input("x", "B", 16, "S"), graph.input("y", "B", "S", 3)
    model = Checked(graph.model(graph.Concat(x.transpose(0, 2, 1), y, axis=2)), CUDA, tolerance=0)
    assert model.run_each(((2, 40), (3, 7), (1, 1))) == [{"concat": 1}] * 3


@pytest.mark.emulated
def test_stacked_chains_write_in_place():
    graph = Graph()
    x = graph.input("x", "B", "S")
    stack = graph.Concat(graph.Sin(x).unsqueeze(2), graph.Cos(x).unsqueeze(2), axis=2)
    assert Checked(graph.model(stack), CUDA).run_each() == [{"map": 2}] * 4


@pytest.mark.emulated
def test_the_tables_of_a_resize_take_a_kernel_each():
    graph = Graph()
    y = graph.Resize(graph.input("x", 1, 2, 3, "S"), None, np.float32([1, 1, 1, 2]), mode="linear")
    model = Checked(graph.model(y), CUDA)
    assert model.run(S=5) == {"weighted_gather": 1}
    assert model.run(S=7) == {"map": 2, "weighted_gather": 1}
