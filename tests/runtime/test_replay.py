"""A replayed plan gives what a fresh session and onnxruntime give, whatever has changed since it was made."""

import threading

import numpy as np
import onnx
import pytest

import gpurt
from gpurt import OrtValue
from gpurt.runtime import cache
from tests import emulator
from tests.runtime.random_graphs import random_graph
from tests.support import CUDA, assert_same, oracle_session, parse_model, run, session

SHAPES = [
    (2, 3, 4),
    (2, 3, 4),
    (3, 5, 7),
    (4, 6, 8),
    (3, 7, 5),
    (3, 7, 5),
    (1, 8, 6),
    (5, 5, 5),
    (6, 6, 6),
    (2, 9, 1),
    (2, 3, 4),
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def plans(model_session):
    return len(model_session.explain().plans)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(12, 150))]
)
def test_random_graphs_at_changing_shapes(provider, seed):
    model = random_graph(seed)
    ours, oracle = session(model, provider), oracle_session(model)
    for index, shape in enumerate(SHAPES):
        feeds = {"x": normal(*shape, seed=index)}
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), rtol=1e-4, atol=2e-5)
    assert_same(ours.run(None, feeds), run(model, feeds, provider), rtol=1e-4, atol=2e-5)


def test_a_size_that_changes_becomes_a_symbol(provider):
    ours = session(parse_model("g (float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis=0>(x) }"), provider)
    for rows in range(2, 65):
        x = normal(rows, 4, seed=rows)
        assert_same(ours.run(None, {"x": x}), [np.exp(x) / np.exp(x).sum(0)])
    assert plans(ours) == 6  # the first, and the bounds from 4 to 64
    assert "2 <= s0 <= 64" in ours.explain().plans[0].guards


def test_equal_dimension_names_do_not_promise_equal_sizes(provider):
    ours = session(
        parse_model("g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis=0>(a, b) }"), provider
    )
    for first, second in [(2, 2), (3, 3), (4, 4), (3, 4), (4, 3), (0, 3), (4, 4)]:
        a, b = normal(first), normal(second, seed=1)
        assert_same(ours.run(None, {"a": a, "b": b}), [np.concatenate([a, b])])


def test_an_input_of_undeclared_rank(provider):
    model = parse_model("g (float[] x) => (float[] y, int64[] s) { y = Neg(x)  s = Shape(x) }")
    ours = session(model, provider)
    for shape in [(3,), (4,), (4, 4), (), (3, 4), (4,), (2, 0, 2)]:
        x = normal(*shape)
        assert_same(ours.run(None, {"x": x}), [np.asarray(-x), np.array(shape, np.int64)])


def test_an_input_read_as_a_value_is_guarded_and_then_a_symbol(provider):
    model = parse_model(
        "g (float[24] x, int64[2] s) => (float[a, b] y) { r = Reshape(x, s)  y = Transpose(r) }"
    )
    ours, x = session(model, provider), normal(24)
    for shape in [(2, 12), (3, 8), (4, 6), (-1, 2), (24, 1), (4, 6)]:
        assert_same(ours.run(None, {"x": x, "s": np.array(shape)}), [x.reshape(shape).T])
    assert plans(ours) == 4
    with pytest.raises(gpurt.InvalidArgument, match="cannot reshape"):
        ours.run(None, {"x": x, "s": np.array([4, 7])})


def test_a_plan_splits_where_the_host_must_read_data(provider):
    model = parse_model("""g (float[n] x, int64[n] mask) => (float[m] y, float[k] z) {
        doubled = Add(x, x)
        count = ReduceSum(mask)
        zero = Constant<value_ints=[0]>()
        y = Slice(doubled, zero, count)
        peak = ArgMax(y)
        z = Slice(x, peak, count)
    }""")
    ours, oracle = session(model, provider), oracle_session(model)
    for seed, count in enumerate([3, 5, 6, 1, 5]):
        feeds = {"x": normal(8, seed=seed), "mask": (np.arange(8) < count).astype(np.int64)}
        assert_same(ours.run(None, feeds), oracle.run(None, feeds))


def test_bound_addresses_and_alignments_change(provider, device):
    ours = session(
        parse_model("g (float[9, 8] x) => (float[9, 8] y) { t = Neg(x)  y = Softmax(t) }"), provider
    )
    binding = ours.io_binding()
    kept = []
    for seed, (read_at, write_at) in enumerate(
        [(0, 0), (0, 0), (4, 8), (0, 0), (1, 0), (0, 3), (2, 1), (2, 1), (4, 0)]
    ):
        data = normal(80, seed=seed)
        source, target = (
            OrtValue.ortvalue_from_numpy(data, device),
            OrtValue.ortvalue_from_numpy(data.copy(), device),
        )
        kept += [source, target]
        binding.bind_input("x", device, 0, np.float32, [9, 8], source.data_ptr() + 4 * read_at)
        binding.bind_output("y", device, 0, np.float32, [9, 8], target.data_ptr() + 4 * write_at)
        ours.run_with_iobinding(binding)
        weights = np.exp(-data[read_at : read_at + 72].reshape(9, 8))
        expected = data.copy()
        expected[write_at : write_at + 72] = (weights / weights.sum(1, keepdims=True)).ravel()
        assert_same([target.numpy()], [expected])


@pytest.mark.parametrize("shift", [0, 4])
def test_an_output_may_overlap_an_input(provider, device, shift):
    model = parse_model(
        "g (float[40, 40] x) => (float[40, 40] y, float[40, 40] z) { y = Transpose(x)  z = Identity(x) }"
    )
    ours = session(model, provider)
    expected = normal(1604)
    state = OrtValue.ortvalue_from_numpy(expected.copy(), device)
    binding = ours.io_binding()
    binding.bind_input("x", device, 0, np.float32, [40, 40], state.data_ptr())
    binding.bind_output("y", device, 0, np.float32, [40, 40], state.data_ptr() + 4 * shift)
    binding.bind_output("z", device)
    for _ in range(3):  # direct, captured, replayed: the state advances exactly once each time
        before = expected[:1600].reshape(40, 40).copy()
        expected[shift : shift + 1600] = before.T.ravel()
        ours.run_with_iobinding(binding)
        assert_same([state.numpy(), binding.get_outputs()[1].numpy()], [expected, before])


def test_results_belong_to_the_caller(provider):
    model = parse_model("""g (float[2, 2] x)
        => (float[2, 2] same, float[4] flat, float[2, 2] a, float[4] b, float[2] w)
        <float[2] w = {1, 2}> {
        same = Identity(x)
        four = Constant<value_ints=[4]>()
        flat = Reshape(x, four)
        a = Neg(x)
        b = Reshape(a, four)
    }""")
    ours, x = session(model, provider), normal(2, 2)
    arrays = [x, *(array for _ in range(3) for array in ours.run(None, {"x": x}))]
    for index, array in enumerate(arrays):
        assert array.flags.writeable and array.flags.c_contiguous
        assert not any(np.shares_memory(array, other) for other in arrays[:index])
    assert_same(arrays[-5:], [x, x.ravel(), -x, -x.ravel(), np.float32([1, 2])])


def test_the_plan_cache_is_bounded(provider, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 3)
    model = parse_model("g (float a, float b, float c) => (float[n] y) { y = Range(a, b, c) }")
    ours = session(model, provider)
    for end in [1, 2, 3, 4, 5, 1]:
        feeds = dict(zip("abc", map(np.float32, (0, end, 0.5)), strict=True))
        assert_same(ours.run(None, feeds), [np.arange(0, end, 0.5, np.float32)])
    assert plans(ours) == 3


def test_threads_share_a_session(provider):
    model = random_graph(3)
    ours, oracle = session(model, provider), oracle_session(model)
    failures = []

    def work(seed):
        try:
            for index in np.random.default_rng(seed).permutation(len(SHAPES)):
                feeds = {"x": normal(*SHAPES[index], seed=seed)}
                assert_same(ours.run(None, feeds), oracle.run(None, feeds), rtol=1e-4, atol=2e-5)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []


@pytest.mark.emulated
def test_a_repeated_run_is_one_graph_launch_with_nothing_switched_on():
    ours = session(parse_model("g (float[n, 8] x) => (float[n, 8] y) { t = Neg(x)  y = Softmax(t) }"), CUDA)
    for rows in (2, 9, 10):
        ours.run(None, {"x": normal(rows, 8)})
    before = emulator.stats()
    for rows in range(2, 17):
        ours.run(None, {"x": normal(rows, 8)})
    spent = {name: count - before[name] for name, count in emulator.stats().items()}
    assert [spent[name] for name in ("graph_launches", "graph_captures", "module_loads", "allocations")] == [
        15,
        0,
        0,
        0,
    ]


def test_a_long_chain_of_large_constants_folds_in_one_pass(provider):
    steps = "".join(f"t{i} = Sin(c{i})  c{i + 1} = Add(c{i}, t{i})  " for i in range(600))
    model = parse_model(f"g (float[2048] x) => (float[2048] y) {{ {steps} y = Add(x, c600) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(abs(normal(2048)) + 0.1, "c0"))
    assert_same(run(model, {"x": np.zeros(2048, np.float32)}, provider), [np.full(2048, np.pi, np.float32)])
