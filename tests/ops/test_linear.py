"""Einsum, Det, and the matmuls that onnxruntime's optimiser fuses."""

import numpy as np
import pytest

from gpurt.errors import InvalidArgument
from tests.ops.single_nodes import assert_runs_match, normal, swept
from tests.support import CPU, MICROSOFT, assert_same, run, session, single_node


@swept
@pytest.mark.parametrize(
    "equation",
    [
        *("bij,bjk->bik", "bhid,bhjd->bhij", "ij,jk,kl->li", "i,j", "i,i", "ii", "iji->j", "ij->", ",i->i"),
        *("ab,bc,cd,da", "ij,ij,ij->i", "aB, Bc", "abc,dc->d", "iij,jkk->ki", "bi,ioj,bj->bo"),
    ],
)
def test_einsum(provider, equation):
    rng = np.random.default_rng(0)
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    runs = []
    for low, high in [(2, 5), (1, 3), (2, 6), (0, 2)]:
        extents = {label: rng.integers(low, high) for label in sorted(set("".join(terms)))}
        runs.append([normal(rng, *(extents[label] for label in term)) for term in terms])
    assert_runs_match(
        provider, "Einsum", runs, lambda *x: np.einsum(equation, *x), equation=equation, atol=1e-5
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...ij,...jk", [(3, 1, 2, 4), (5, 4, 2)]),
        ("i...j,j...->...i", [(2, 3, 4), (4, 1)]),
        ("ij,jk", [(2, 1), (3, 4)]),
        ("...ii->...i", [(2, 3, 3)]),
    ],
)
def test_einsum_broadcasts(equation, shapes):
    rng = np.random.default_rng(1)
    runs = [[rng.integers(-(2**29), 2**29, shape) for shape in shapes]]
    assert_runs_match(CPU, "Einsum", runs, lambda *x: np.einsum(equation, *x), equation=equation)


def test_einsum_multiplies_the_vector_first():
    matrix, vector = np.ones((50, 50), np.float32), np.ones(50, np.float32)
    model, feeds = single_node("Einsum", matrix, matrix, vector, equation="ij,jk,k->i")
    ours = session(model, CPU)
    assert_same(ours.run(None, feeds), [2500 * vector])
    sizes = {np.prod(shape) for step in ours.explain().plans[0].steps for shape in step.output_shapes}
    assert sizes == {50}


@pytest.mark.parametrize(
    "equation", ["ij", "ij,j,k", "i,jk", "ij,jk->ii", "ij,jk->z", "i1,jk", "ij,ik", "ii,jk"]
)
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(InvalidArgument):
        run(*single_node("Einsum", np.ones((2, 3)), np.ones((3, 4)), equation=equation), CPU)


@swept
def test_grouped_matmul(provider):
    def expect(x, weights, groups, bias):
        return (np.einsum("mk,mskn->msn", x.astype(np.float64), weights[groups]) + bias[groups]).astype(
            x.dtype
        )

    rng = np.random.default_rng(7)
    weights, bias = normal(rng, 3, 8, 5), normal(rng, 3, 5)
    runs = [(normal(rng, rows, 8), weights, rng.integers(0, 3, (rows, 2)), bias) for rows in (5, 7, 20, 0)]
    assert_runs_match(provider, "GroupedMatMul", runs, expect, opset=29, constant=(1, 3), atol=1e-5)
    with pytest.raises(InvalidArgument, match="group index is out of range"):
        run(*single_node("GroupedMatMul", runs[0][0], weights, -1 - runs[0][2], bias, opset=29), provider)


@swept
def test_determinants(provider):
    """Each matrix is a shuffled product of triangles, whose determinant is known."""
    rng = np.random.default_rng(2)
    ours = session(single_node("Det", np.zeros((1, 1, 1)))[0], provider)
    for batch, size in [(3, 1), (2, 2), (4, 5), (2, 40), (2, 0), (0, 3)]:
        diagonals = rng.uniform(1, 2, (batch, size))
        diagonals[:1, :1] = 0
        lower, upper = (np.tril(rng.uniform(-0.2, 0.2, (size, size)), -1) + np.eye(size) for _ in range(2))
        rolled = np.roll(lower * diagonals[:, None] @ upper.T, 1, 1)
        expected = diagonals.prod(1) * (-1) ** max(size - 1, 0)
        assert_same(ours.run(None, {"x0": rolled}), [expected], rtol=1e-10, atol=1e-12)
    extreme = np.diag([1e200, 1e200, 1e-200, 1e-200])
    actual = ours.run(None, {"x0": np.stack([extreme, extreme * np.nan])})
    assert_same(actual, [np.array([1, np.nan])], rtol=1e-10)


@swept
@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(provider, flags):
    rng = np.random.default_rng(3)
    names = ("transA", "transB", "transBatchA", "transBatchB")
    attributes = {name: flags >> bit & 1 for bit, name in enumerate(names)}

    def operand(side, batch, rows, columns):
        rows, columns = (columns, rows) if attributes[f"trans{side}"] else (rows, columns)
        return normal(rng, *((rows, *batch) if attributes[f"transBatch{side}"] else (*batch, rows)), columns)

    sizes = [((2, 3), 4, 5, 6), ((1, 2), 3, 2, 1), ((3, 2), 2, 7, 3)]
    runs = [(operand("A", batch, m, k), operand("B", batch, k, n)) for batch, m, k, n in sizes]
    assert_runs_match(provider, "FusedMatMul", runs, domain=MICROSOFT, alpha=0.5, **attributes)


def test_transpose_matmul_leaves_a_vector_as_it_is():
    rng = np.random.default_rng(4)
    runs = [(normal(rng, 4), normal(rng, 3, 4))]
    assert_runs_match(CPU, "TransposeMatMul", runs, domain=MICROSOFT, transA=1, transB=1)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign")),
        *((name, {"alpha": 0.3}) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.5, "gamma": 2.0}),
    ],
)
def test_fused_gemm(activation, parameters):
    rng = np.random.default_rng(5)
    runs = [(normal(rng, rows, 4), normal(rng, 3, 4), normal(rng, 3)) for rows in (1, 5, 7)]
    named = {f"activation_{name}": value for name, value in parameters.items()}
    assert_runs_match(
        CPU, "FusedGemm", runs, domain=MICROSOFT, activation=activation, transB=1, beta=2.0, **named
    )


@swept
def test_gemm_fast_gelu(provider):
    def expect(x, weights, bias):
        y = x.astype(np.float64) @ weights + bias
        return (y / (1 + np.exp(-np.sqrt(8 / np.pi) * (y + 0.044715 * y**3)))).astype(np.float32)

    rng = np.random.default_rng(6)
    runs = [(normal(rng, 2, rows, 4), normal(rng, 4, 3), normal(rng, 3)) for rows in (1, 5, 7)]
    assert_runs_match(provider, "GemmFastGelu", runs, expect, domain=MICROSOFT)
