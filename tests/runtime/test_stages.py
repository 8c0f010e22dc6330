"""Plans that split where the host has to read data."""

import inspect
import sys

import numpy as np
import pytest
from onnx import helper

import gpurt
from gpurt import prims as p
from gpurt.ops import registry
from gpurt.prims.tape import run_number
from gpurt.trace.calls import CallInterpreter
from tests.support import CPU, assert_same, make_model, oracle_session, parse_model, session


@pytest.fixture
def define(monkeypatch):
    """Registers an operator for one test."""
    monkeypatch.setattr(registry, "_OPERATORS", dict(registry._OPERATORS))
    return lambda function: registry.operator("Probe", domain="com.microsoft")(function)


def probe(provider, x):
    node = helper.make_node("Probe", ["x"], ["y"], domain="com.microsoft")
    return session(make_model([node], {"x": x}, ["y"]), provider)


def test_an_operator_reads_its_own_intermediates(provider, define):
    @define
    def sums_twice_cut(x):
        sums = p.running_sum(x)
        (count,) = p.known_dims(p.reduce("sum", x, [0]))
        kept = p.narrow(sums, 0, 0, count)
        (last,) = p.known_dims(p.reduce("sum", p.narrow(x, 0, 0, count), [0]))
        return p.narrow(kept, 0, 0, last) * (x.shape[0] // 2)

    random = np.random.default_rng(0)
    ours = probe(provider, np.zeros(1, np.int64))
    for size in [5, 5, 9, 12, 11, 13, 0, 1, 14, 12]:
        x = random.integers(0, 2, size)
        assert_same(ours.run(None, {"x": x}), [np.cumsum(x)[: x[: x.sum()].sum()] * (size // 2)])


def test_a_size_that_is_read_becomes_a_symbol_and_nothing_costly_runs_twice(define):
    @define
    def leading_sums(x):
        sums = p.running_sum(x)
        return p.narrow(sums, 0, 0, *p.known_dims(p.reduce("max", sums, [0])))

    ours = probe(CPU, np.zeros(1, np.int64))
    for count in range(33, 65):
        x = (np.arange(64) < count).astype(np.int64)
        assert_same(ours.run(None, {"x": x}), [np.arange(1, count + 1)])
    plans = ours.explain().plans
    assert len(plans) == 3
    assert sum(step.startswith("sum") for plan in plans for step in plan.steps) == 1


def test_a_run_number_is_the_same_on_both_sides_of_a_read_and_new_in_each_run(provider, define):
    @define
    def count_up(x):
        number = run_number() + x
        return p.broadcast(number, p.known_dims(number))

    ours = probe(provider, np.int64(0))
    for run in range(4):
        assert_same(ours.run(None, {"x": np.int64(2)}), [np.full(run + 2, run + 2)])


def chain_of_reads(length):
    steps = "".join(
        f"n{i} = {'ArgMax' if i % 2 else 'ArgMin'}(x{i})  m{i} = Add(n{i}, one)\n"
        f"s{i} = Slice(x{i}, zero, m{i})  x{i + 1} = Neg(s{i})\n"
        for i in range(length)
    )
    return parse_model(
        f"g (float[n] x0) => (float[m] x{length}) <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{ {steps} }}"
    )


def test_a_long_chain_of_reads_neither_recurses_nor_is_traced_over_and_over(monkeypatch):
    traced = []
    run = CallInterpreter.run
    monkeypatch.setattr(
        CallInterpreter, "run", lambda interpreter, call: traced.append(call) or run(interpreter, call)
    )
    model = chain_of_reads(150)
    ours, oracle = session(model, CPU), oracle_session(model)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        for size in (6, 9):
            feeds = {"x0": -np.arange(size, dtype=np.float32)}
            assert_same(ours.run(None, feeds), oracle.run(None, feeds))
    finally:
        sys.setrecursionlimit(limit)
    assert len(traced) < 12 * len(model.graph.node)


def test_a_stage_splits_again_once_a_size_is_no_longer_a_constant(provider):
    model = parse_model("""g (float[n] x, int64[n] mask) => (float[m] y) <int64[1] zero = {0}> {
        count = ReduceSum(mask)
        front = Slice(x, zero, count)
        size = Shape(front)
        ones = ConstantOfShape<value = int64[1] {1}>(size)
        end = ReduceSum(ones)
        y = Slice(x, zero, end)
    }""")
    ours, oracle = session(model, provider), oracle_session(model)
    for count in [6, 6, 9, 1, 10]:
        feeds = {"x": np.arange(12, dtype=np.float32), "mask": (np.arange(12) < count).astype(np.int64)}
        assert_same(ours.run(None, feeds), oracle.run(None, feeds))


def test_float_arithmetic_on_sizes_does_not_split_the_plan():
    model = parse_model("""g (float[4, n] x) => (float[a, b] y, float[m] z)
            <float[2] scales = {0.5, 0.3}, int64[2] origin = {0, 0}, int64 last = {1}, float one = {1}> {
        shape = Shape(x)
        real = Cast<to=1>(shape)
        scaled = Mul(real, scales)
        rounded = Ceil(scaled)
        ends = Cast<to=7>(rounded)
        y = Slice(x, origin, ends)
        limit = Gather(scaled, last)
        z = Range(one, limit, one)
    }""")
    ours, oracle = session(model, CPU), oracle_session(model)
    for size in [*range(33, 65), 0, 1, 10]:
        feeds = {"x": np.arange(4 * size, dtype=np.float32).reshape(4, size)}
        assert_same(ours.run(["y"], feeds), oracle.run(["y"], feeds))
        assert size < 33 or len(ours.explain().plans) <= 2
    for size in (10, 20, 21, 10):
        feeds = {"x": np.zeros((4, size), np.float32)}
        assert_same(ours.run(["z"], feeds), oracle.run(["z"], feeds))
    assert all(plan.guards[0].startswith("x is") for plan in ours.explain().plans)


def test_stages_that_no_wanted_output_needs_do_not_run():
    model = parse_model("""g (float[4] x) => (float[m] y, float[k] z) <int64[1] zero = {0}> {
        peak = ArgMax(x)
        unfit = Reshape(x, peak)
        end = ArgMin(unfit)
        y = Slice(x, zero, end)
        z = Slice(x, zero, peak)
    }""")
    ours, feeds = session(model, CPU), {"x": np.float32([1, 2, 9, 3])}
    with pytest.raises(gpurt.errors.InvalidArgument, match="cannot reshape"):
        ours.run(None, feeds)
    assert_same(ours.run(["z"], feeds), [np.float32([1, 2])])


def test_arithmetic_on_small_integer_inputs_does_not_split_the_plan():
    model = parse_model("""g (float[n] x, int64[1] start) => (float[2] y) <int64[1] two = {2}> {
        end = Add(start, two)
        y = Slice(x, start, end)
    }""")
    ours = session(model, CPU)
    assert_same(ours.run(None, {"x": np.float32([1, 2, 3, 4]), "start": [1]}), [np.float32([2, 3])])
    assert len(ours.explain().plans) == 1


def test_an_output_bound_over_an_input_waits_for_the_stages_that_read_it():
    model = parse_model("""g (float[4] x) => (float[4] y, float[m] z) <int64[1] zero = {0}> {
        y = Neg(x)
        end = ArgMin(y)
        z = Slice(x, zero, end)
    }""")
    ours = session(model, CPU)
    x = gpurt.OrtValue.ortvalue_from_numpy(np.float32([1, 2, 9, 3]))
    binding = ours.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", x)
    binding.bind_output("z")
    ours.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [np.float32([-1, -2, -9, -3]), np.float32([1, 2])])


def test_an_operator_reads_an_input_that_it_has_reshaped(define):
    @define
    def fill(x):
        return p.full(tuple(p.known_dims(p.reshape(x, (2,)))), 1, x.dtype)

    ours = probe(CPU, np.zeros((1, 2), np.int64))
    assert_same(ours.run(None, {"x": np.array([[2, 3]])}), [np.ones((2, 3), np.int64)])
    assert len(ours.explain().plans) == 1


def test_one_trace_finds_every_input_that_must_be_read(monkeypatch):
    traced = []
    run = CallInterpreter.run
    monkeypatch.setattr(
        CallInterpreter, "run", lambda interpreter, call: traced.append(call) or run(interpreter, call)
    )
    count = 50
    inputs = ", ".join(f"int64[1] n{i}" for i in range(count))
    steps = "".join(f"e{i} = Add(n{i}, far)  x{i + 1} = Slice(x{i}, n{i}, e{i})\n" for i in range(count))
    model = parse_model(
        f"g (float[n] x0, {inputs}) => (float[m] x{count}) <int64[1] far = {{99}}> {{ {steps} }}"
    )
    x = np.arange(60, dtype=np.float32)
    assert_same(session(model, CPU).run(None, {"x0": x} | {f"n{i}": [1] for i in range(count)}), [x[count:]])
    assert len(traced) < 4 * len(model.graph.node)
