"""PyTorch's EmbeddingBag, which its exporters write as a Loop with an iteration for each bag."""

import tracemalloc

import numpy as np
import pytest

from gpurt import errors
from tests.exports.graphs import Checked
from tests.support import CPU, parse_model

SIGNATURE = "g (float[R, D] table, int64[N] ids, int64[B] offsets, float[N] weights) => (float[B, D] bags)"
CONSTANTS = "<int64 start = {0}, int64 step = {1}, int64[1] zero = {0}, int64[1] one = {1}, bool yes = {1}>"


def for_loop(reduction, first="Gather(bounds, i)"):
    """The TorchScript exporter's form."""
    return parse_model(f"""{SIGNATURE} {CONSTANTS} {{
        length = Shape(ids)  bounds = Concat<axis=0>(offsets, length)  count = Size(offsets)
        bags = Loop(count, yes) <body = b (int64 i, bool c) => (bool on, float[D] bag) {{
            next = Add(i, step)  low = {first}  high = Gather(bounds, next)
            from = Unsqueeze(low, zero)  to = Unsqueeze(high, zero)
            own = Slice(ids, from, to, zero)  rows = Gather(table, own)
            factors = Slice(weights, from, to, zero)  column = Unsqueeze(factors, one)
            weighted = Mul(rows, column)
            bag = {reduction}
            on = Cast<to=9>(yes) }}> }}""")


def while_loop(reduction, join="ConcatFromSequence<axis=0>(all)", order=1):
    """The dynamo exporter's form, in which the order of the carried values varies."""

    def both(*carried):
        return ", ".join(carried[::order])

    return parse_model(f"""{SIGNATURE} {CONSTANTS} {{
        length = Shape(ids)  bounds = Concat<axis=0>(offsets, length)  count = Size(offsets)
        rows = Gather(table, ids)  none = SequenceEmpty()  any = Less(start, count)
        {both("all", "last")} = Loop("", any, {both("none", "start")}) <body = b
                (int64 n, bool c, {both("seq(float[1, D]) s", "int64 i")})
                => (bool on, {both("seq(float[1, D]) longer", "int64 next")}) {{
            at = Reshape(i, one)  after = Add(at, one)  beyond = Add(after, one)
            from = Slice(bounds, at, after)  to = Slice(bounds, after, beyond)  empty = Equal(from, to)
            bag = If(empty) <
                then_branch = t () => (float[1, D] z) {{ z = Constant<value = float[1, 3] {{0, 0, 0}}>() }},
                else_branch = e () => (float[1, D] r) {{
                    own = Slice(rows, from, to)  r = {reduction}(own, zero) }}>
            longer = SequenceInsert(s, bag)  next = Add(i, step)  on = Less(next, count) }}>
        bags = {join} }}""")


def feeds(offsets, length=23):
    rng = np.random.default_rng(length)
    floats = {"table": rng.standard_normal((9, 3), np.float32), "weights": rng.random(length, np.float32)}
    return floats | {"ids": rng.integers(-9, 9, length), "offsets": np.array(offsets)}


def run_on_any_offsets(model):
    """Returns the number of reductions in the last plan. Bags may be empty, overlap, and run backward."""
    for offsets, length in ([0, 2, 2, 5], 23), ([0], 4), ([3, 1, 40, -5, 7], 12), ([0, 0, 1], 30):
        steps = model.run(feeds(offsets, length))
    return steps["segment_reduce"]


@pytest.mark.parametrize(
    "model",
    [
        for_loop("ReduceSum<keepdims=0>(weighted, zero)"),
        for_loop("ReduceMean<keepdims=0>(rows, zero)"),
        while_loop("ReduceSum"),
        while_loop("ReduceMean", order=-1),
        pytest.param(for_loop("ReduceMax<keepdims=0>(rows, zero)"), marks=pytest.mark.sweep),
        pytest.param(while_loop("ReduceMin"), marks=pytest.mark.sweep),
    ],
)
def test_all_bags_are_reduced_at_once(provider, model):
    assert run_on_any_offsets(Checked(model, provider)) == 1


@pytest.mark.parametrize(
    "model",
    [
        for_loop("ReduceSum<keepdims=0>(rows, zero)", first="Div(next, next)"),
        for_loop("ReduceMean<keepdims=0>(rows, zero)", first="Div(next, next)"),
        while_loop("ReduceSum", join="ConcatFromSequence<axis=1>(all)"),
    ],
)
def test_other_loops_still_iterate(model):
    assert run_on_any_offsets(Checked(model, CPU)) == 0


def test_overlapping_bags_are_not_gathered_all_at_once():
    model = Checked(for_loop("ReduceMean<keepdims=0>(weighted, zero)", first="Sub(i, i)"), CPU)
    inputs = feeds(np.arange(1000), 1000) | {"table": np.arange(9 * 64, dtype=np.float32).reshape(9, 64)}
    assert model.run(inputs)["segment_reduce"] == 1
    tracemalloc.start()
    try:
        model.session.run(None, inputs)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20  # of the 128 MB that all the bags hold


def test_only_an_id_inside_a_bag_must_be_in_range(provider):
    model, inputs = Checked(for_loop("ReduceSum<keepdims=0>(weighted, zero)"), provider), feeds([1, 4])
    inputs["ids"][0] = 9
    model.run(inputs)
    with pytest.raises(errors.InvalidArgument, match=r"out of range \(found 9\)"):
        model.session.run(None, inputs | {"offsets": np.array([0, 4])})


@pytest.mark.oracles
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_what_pytorch_exports(provider, mode, dynamo):
    import torch

    from tests.exports.pytorch import export

    names = ["ids", "offsets", *["weights"] * (mode == "sum")]
    example = tuple(torch.from_numpy(feeds([0, 2, 5])[name]).abs() % 9 for name in names)
    axes = {name: {0: "B" if name == "offsets" else "N"} for name in names}
    model = Checked(
        export(torch.nn.EmbeddingBag(9, 3, mode=mode).eval(), example, axes, 18, dynamo), provider
    )
    for offsets, length in ([0, 2, 2, 5], 23), ([0, 7], 9), ([0, 1, 9], 9):
        inputs = feeds(offsets, length)
        assert model.run({name: inputs[name] for name in names})["segment_reduce"]
