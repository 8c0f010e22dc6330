"""A GEMM of two tensors whose sizes change runs on gpurt's own kernel, so one graph serves every size."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from gpurt.backends.cuda.driver import compiler
from tests import emulator
from tests.emulator import ptxas
from tests.gemm.layers import BF16, F16, F32, F64
from tests.support import CUDA, parse_model, session
from tests.variants import for_every_candidate

# The body, and the same in numpy from the shapes [batch, m, k] and [batch, k, n].
LAYOUTS = {
    "nn": ("p = MatMul(a, b)", lambda a, b: (a, b)),
    "nt": ("t = Transpose<perm=[0,2,1]>(b)  p = MatMul(a, t)", lambda a, b: (a, b.swapaxes(1, 2))),
    "tn": ("s = Transpose<perm=[0,2,1]>(a)  p = MatMul(s, b)", lambda a, b: (a.swapaxes(1, 2), b)),
}
SIZES = [(2, 3, 4, 5), (3, 70, 37, 130), (4, 127, 64, 129), (3, 65, 33, 256)]  # batch, m, k, n


def model_of(body, dtype, ranks=(3, 3)):
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
    a, b = (f"{name}[{','.join('?' * rank)}]" for rank in ranks)
    return parse_model(f"g ({a} a, {b} b) => (y) {{ {body} }}")


def normal(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.5, shape).astype(dtype) for shape in shapes]


def assert_close(actual, expected):
    tolerance = 8 * float(ml_dtypes.finfo(actual.dtype).eps)
    np.testing.assert_allclose(actual.astype(F64), expected, rtol=tolerance, atol=4 * tolerance)


def check(layout, dtype, sizes=SIZES, spoil=None):
    body, as_fed = LAYOUTS[layout]
    ours = session(model_of(f"{body}  y = Abs(p)", dtype), CUDA)
    for batch, m, k, n in sizes:
        a, b = normal(dtype, (batch, m, k), (batch, k, n))
        if spoil:
            spoil(a, b)
        feeds = dict(zip("ab", map(np.ascontiguousarray, as_fed(a, b)), strict=True))
        with np.errstate(invalid="ignore"):
            assert_close(ours.run(None, feeds)[0], np.abs(a.astype(F64) @ b.astype(F64)))
    return ours


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_new_sizes_replay_the_same_graph(dtype):
    ours = check("nt", dtype, [*SIZES[:2], SIZES[1]])
    with emulator.measure() as measured:
        for batch, m, k, n in SIZES[2:]:
            a, b = normal(dtype, (batch, m, k), (batch, n, k))
            expected = np.abs(a.astype(F64) @ b.astype(F64).swapaxes(1, 2))
            assert_close(ours.run(None, {"a": a, "b": b})[0], expected)
    assert (measured.graph_captures, measured.graph_launches) == (0, 2)
    assert [step.partition("<")[0] for step in ours.explain().plans[0].steps] == ["batched_gemm"]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_candidate_in_every_layout(layout, dtype):
    for_every_candidate("gemm", lambda: check(layout, dtype, [*SIZES[:3], (2, 1, 9, 1), (1, 5, 1, 7)]))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_an_infinity_and_a_nan_reach_only_their_own_sums(dtype):
    def spoil(a, b):
        a[0, 1, -1], b[-1, 0, 2] = np.inf, np.nan

    check("nn", dtype, SIZES[:2], spoil)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("body", "shapes", "oracle"),
    [
        ("y = MatMul(a, b)", lambda s: [(s, 1, 5, s + 1), (3, s + 1, s)], np.matmul),
        ("y = MatMul(a, b)", lambda s: [(2, s, s + 1), (s + 1, 9)], np.matmul),
        ("y = MatMul(a, b)", lambda s: [(2, 1, 3, s, 8), (1, 2, 3, 8, s)], np.matmul),
        (
            "q = Transpose<perm=[0,2,1,3]>(a)  k = Transpose<perm=[0,2,3,1]>(b)  y = MatMul(q, k)",
            lambda s: [(2, s, 3, 8), (2, s + 2, 3, 8)],
            lambda a, b: np.einsum("bshd,bthd->bhst", a, b),
        ),
    ],
)
def test_batches_that_broadcast_or_interleave(body, shapes, oracle):
    ours = session(model_of(body, F16, map(len, shapes(2))), CUDA)
    for size in (5, 19, 30):
        a, b = normal(F16, *shapes(size))
        assert_close(ours.run(None, {"a": a, "b": b})[0], oracle(a.astype(F64), b.astype(F64)))
    assert "batched_gemm<" in ours.explain().plans[0].steps[-1]


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [75, 80, 90])
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_it_spills_nothing(layout, dtype, architecture):
    built = []

    def build():
        plans = check(layout, dtype, SIZES[:2]).explain().plans
        for step in (each for plan in plans for each in plan.steps if each.startswith("batched_gemm")):
            assert ptxas.performance_warnings(compiler.compile_source(step.source, architecture).log) == []
            built.append(step)

    for_every_candidate("gemm", build)
    assert built
