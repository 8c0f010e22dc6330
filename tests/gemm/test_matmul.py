"""MatMul and Gemm, for every shape, layout and type."""

import threading

import numpy as np
import pytest

import gpurt
from tests import emulator
from tests.gemm.layers import BF16, F16, F32, F64, assert_close
from tests.support import CUDA, assert_same, parse_model, run, session, single_node


def normal(shape, dtype=F32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def step_names(ours):
    return [step.split("<")[0].split("[")[0] for step in ours.explain().plans[0].steps]


SHAPES = [
    ((33, 7), (7, 5)),
    ((1, 1), (1, 1)),
    ((20, 1), (1, 9)),
    ((7,), (7,)),
    ((7,), (2, 7, 3)),
    ((2, 3, 7), (7,)),
    ((2, 3, 4, 7), (7, 5)),
    ((4, 7), (2, 3, 7, 5)),
    ((2, 3, 4, 7), (2, 3, 7, 5)),
    ((2, 1, 4, 7), (3, 7, 5)),
    ((3, 1, 7), (1, 1, 7, 1)),
    ((4, 0), (0, 5)),
    ((2, 0, 3), (3, 5)),
    ((4, 3), (3, 0)),
    ((0, 4, 3), (1, 3, 2)),
    ((70000, 1, 2), (70000, 2, 1)),  # more matrices than a grid is deep
]


@pytest.mark.parametrize(("left", "right"), SHAPES)
@pytest.mark.parametrize("constant", [(), (0,), (1,)])
def test_shapes(provider, left, right, constant):
    a, b = normal(left), normal(right, seed=1)
    (y,) = run(*single_node("MatMul", a, b, constant=constant), provider)
    assert_close(y, np.asarray(a.astype(F64) @ b.astype(F64)), F32)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("constant", [(), (1,)])
def test_float_types(provider, dtype, constant):
    a, b = normal((2, 19, 300), dtype), normal((300, 21), dtype)
    (y,) = run(*single_node("MatMul", a, b, constant=constant), provider)
    assert_close(y, a.astype(F64) @ b.astype(F64), dtype)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("rows", [1, 17])
def test_half_precision_is_summed_in_float32(provider, dtype, rows):
    """The running sum would stop growing at 2048, or at 256, in the operands' own type."""
    (y,) = run(
        *single_node("MatMul", np.ones((rows, 4096), dtype), np.ones((4096, 2), dtype), constant=[1]),
        provider,
    )
    assert_same([y], [np.full((rows, 2), 4096, dtype)], rtol=0)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_integers_are_exact_and_wrap_around(provider, dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = (random.integers(limits.min, limits.max, shape, dtype) for shape in [(2, 1, 17, 35), (3, 35, 18)])
    exact = a.astype(object) @ b.astype(object) % 2**limits.bits
    assert_same(run(*single_node("MatMul", a, b), provider), [exact.astype(np.uint64).astype(dtype)])


# Each operand as an expression in ONNX and in numpy, with the copies that CUDA needs for it.
VIEWS = {
    "plain": ("Identity(x)", lambda x: x, 0),
    "transposed": ("Transpose<perm=[0, 2, 1]>(x)", lambda x: x.mT, 0),
    "interleaved": ("Transpose<perm=[1, 0, 2]>(x)", lambda x: x.transpose(1, 0, 2), 0),
    "batch innermost": ("Transpose<perm=[2, 0, 1]>(x)", lambda x: x.transpose(2, 0, 1), 1),
    "reversed rows": ("Slice(x, last, before, one, last)", lambda x: x[:, ::-1], 1),
    "reversed batch": ("Slice(x, last, before, zero, last)", lambda x: x[::-1], 1),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("operands", ["v, other", "other, v"])
@pytest.mark.parametrize(("name", "dtype"), [("float", F32), ("int32", np.int32)])
def test_views(provider, view, operands, name, dtype):
    expression, in_numpy, copies = VIEWS[view]
    model = parse_model(f"""g ({name}[5, 5, 5] x, {name}[5, 5, 5] other) => ({name}[5, 5, 5] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}}, int64[1] before = {{-99}}> {{
        v = {expression}  y = MatMul({operands})
    }}""")
    x, other = np.random.default_rng(0).integers(-9, 9, (2, 5, 5, 5)).astype(dtype)
    ours = session(model, provider)
    expected = in_numpy(x) @ other if operands == "v, other" else other @ in_numpy(x)
    assert_same(ours.run(None, {"x": x, "other": other}), [expected], rtol=0, atol=0)
    if provider == CUDA:
        assert step_names(ours).count("map") == copies


def test_a_slice_at_an_odd_address_is_multiplied_where_it_lies():
    model = parse_model("""g (float16[24, 24] x) => (float16[24, 24] y)
        <int64[1] one = {1}, int64[1] end = {17}> {
        a = Slice(x, one, end, one)  b = Transpose(a)  y = MatMul(a, b)
    }""")
    ours, x = session(model, CUDA), normal((24, 24), F16)
    part = x[:, 1:17].astype(F64)
    assert_close(ours.run(None, {"x": x})[0], part @ part.T, F16)
    assert step_names(ours) == ["cublasLtMatmul"]


def test_attention_scores_with_changing_sizes(provider):
    model = parse_model("""g (float[b, s, 3, 8] q, float[b, t, 3, 8] k) => (float[b, 3, s, t] y) {
        a = Transpose<perm=[0, 2, 1, 3]>(q)  b = Transpose<perm=[0, 2, 3, 1]>(k)  y = MatMul(a, b)
    }""")
    ours = session(model, provider)
    sizes = [(1, 4, 4), (2, 5, 7), (3, 6, 5), (3, 6, 5), (3, 6, 5), (2, 7, 6), (1, 1, 9), (3, 6, 5)]
    for seed, (batch, queries, keys) in enumerate(sizes):
        q, k = normal((batch, queries, 3, 8), seed=seed), normal((batch, keys, 3, 8), seed=seed + 99)
        expected = np.einsum("bshd,bthd->bhst", q.astype(F64), k.astype(F64))
        assert_close(ours.run(None, {"q": q, "k": k})[0], expected, F32)


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("constant", [(), (1, 2)])
def test_gemm(provider, rows, trans_a, trans_b, constant):
    a, b, c = normal((rows, 24)), normal((24, 50)), normal((50,))
    stored = [np.ascontiguousarray(x.T) if trans else x for x, trans in [(a, trans_a), (b, trans_b)]]
    attributes = {"alpha": 0.5, "beta": -2.0, "transA": trans_a, "transB": trans_b}
    (y,) = run(*single_node("Gemm", *stored, c, constant=constant, **attributes), provider)
    assert_close(y, 0.5 * a.astype(F64) @ b.astype(F64) - 2 * c, F32)


@pytest.mark.parametrize(("left", "right"), [((2, 3), (4, 5)), ((2, 2, 3), (3, 3, 5))])
def test_shapes_that_do_not_fit(provider, left, right):
    with pytest.raises(gpurt.InvalidArgument, match=r"MatMul.*(cannot multiply|do not broadcast)"):
        run(*single_node("MatMul", normal(left), normal(right)), provider)


def test_threads_share_the_library():
    weights = normal((24, 50))
    ours = session(single_node("MatMul", normal((20, 24)), weights, constant=[1])[0], CUDA)
    inputs = [normal((20 + index % 3, 24), seed=index) for index in range(24)]
    results = {}

    def work(first):
        for index in range(first, len(inputs), 4):
            (results[index],) = ours.run(None, {"x0": inputs[index]})

    threads = [threading.Thread(target=work, args=[first]) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, x in enumerate(inputs):
        assert_close(results[index], x.astype(F64) @ weights, F32)


@pytest.mark.emulated
def test_a_library_call_is_replayed_from_a_graph():
    model, feeds = single_node("MatMul", normal((20, 24)), normal((24, 50)), constant=[1])
    ours = session(model, CUDA)
    for _ in range(2):
        ours.run(None, feeds)
    with emulator.measure() as step:
        ours.run(None, feeds)
    assert (step.graph_launches, step.kernel_launches, step.graph_captures, step.allocations) == (1, 1, 0, 0)
