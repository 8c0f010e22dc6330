"""MatMul, Gemm, their fused and sparse forms, Det and Inverse."""

from gpurt import dtypes
from gpurt import prims as p
from gpurt.dtypes import DType
from gpurt.ops import activations, integers
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor, qdq
from gpurt.prims.determinant import determinant, inverse
from gpurt.prims.experts import expert_matmul


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    y = qdq.matmul(p.unsqueeze(a, 0) if a.rank == 1 else a, p.unsqueeze(b, 1) if b.rank == 1 else b)
    return drop_vector_axes(y, a, b)


def drop_vector_axes(y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Removes from `y = a @ b` the axes of size 1 that were added to make vector operands into matrices."""
    *batch, rows, columns = y.shape
    return p.reshape(y, batch + ([rows] if a.rank > 1 else []) + ([columns] if b.rank > 1 else []))


@operator("Gemm", since=7)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    p.expect_rank("B", b, 2)
    dtype = p.common_type(x for x in (a, b, c) if x is not None)
    if alpha != 1:  # in half precision, the product may overflow where the result does not
        a, b = p.widen(a), p.widen(b)
    return finish_gemm(matmul(_transpose_if(a, transA), _transpose_if(b, transB)), c, alpha, beta, dtype)


def finish_gemm(y: Tensor, c: Tensor | None, alpha: float, beta: float, dtype: DType) -> Tensor:
    """Returns `alpha * y + beta * c` in `dtype`."""
    if dtype in dtypes.INTEGERS and not (alpha.is_integer() and beta.is_integer()):
        y = p.cast(y, dtypes.FLOAT64)
    y = _scaled(y, alpha)
    if c is not None and beta != 0:
        p.expect(p.broadcast_shapes(c.shape, y.shape) == y.shape, "C is larger than the product")
        y = y + _scaled(p.cast(c, y.dtype), beta)
    return p.cast(y, dtype)


def _transpose_if(x: Tensor, transpose: int) -> Tensor:
    return p.swap_axes(x) if transpose and x.rank > 1 else x


def _scaled(x: Tensor, factor: float) -> Tensor:
    """Multiplies by Gemm's alpha or beta, which wraps around for an integer tensor."""
    if factor == 1:
        return x
    return x * (integers.wrapped_literal(int(factor), x.dtype) if x.dtype in dtypes.INTEGERS else factor)


@operator("GroupedMatMul", since=29)
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    p.expect_rank("the input", x, 2)
    p.expect_rank("the weights", weights, 3)
    p.expect_type("group_indices", groups, dtypes.INDICES)
    p.expect(weights.shape[0] > 0 or groups.size == 0, "there are no groups to choose from")
    groups = p.cast(groups, dtypes.INT64)
    groups = p.require(groups, (groups >= 0) & (groups < weights.shape[0]), "a group index is out of range")
    return expert_matmul(p.unsqueeze(x, 1), groups, _transpose_if(weights, not transB), bias)


@operator("Det", since=11)
def det(x: Tensor) -> Tensor:
    p.expect_type("the input", x, dtypes.FLOATS)
    return p.cast(determinant(p.cast(x, dtypes.FLOAT64)), x.dtype)


@operator("Inverse", domain=MICROSOFT)
def matrix_inverse(x: Tensor) -> Tensor:
    p.expect_type("the input", x, dtypes.FLOATS)
    return p.cast(inverse(p.cast(x, dtypes.FLOAT64)), x.dtype)


@operator("SparseToDenseMatMul", domain=MICROSOFT)
def sparse_to_dense_matmul(
    a: Tensor, b: Tensor, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Tensor:
    """Multiplies a sparse weight or input, which has been made dense, by a matrix."""
    p.expect_rank("A", a, 2)
    return gemm(a, b, alpha=alpha, transA=transA, transB=transB)


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given = {name: value for name, value in parameters.items() if value is not None}
    return activations.apply_named(y, activation, given) if activation else y


@operator("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    """Computes `alpha * a @ b` with transposes. With `transBatch`, an operand's rows are its first axis."""
    dtype = p.common_type([a, b])
    p.expect_type("A", a, dtypes.FLOATS)
    if transBatchA or transBatchB:
        p.expect(a.rank == b.rank >= 3, "transBatch needs operands of one rank, with three axes or more")
        rows_last = [*range(1, a.rank - 1), 0, a.rank - 1]
        a, b = p.permute(a, rows_last) if transBatchA else a, p.permute(b, rows_last) if transBatchB else b
    if alpha != 1:  # as in Gemm
        a, b = p.widen(a), p.widen(b)
    return p.cast(_scaled(matmul(_transpose_if(a, transA), _transpose_if(b, transB)), alpha), dtype)


@operator("TransposeMatMul", domain=MICROSOFT)
def transpose_matmul(a: Tensor, b: Tensor, *, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Tensor:
    return fused_matmul(a, b, alpha=alpha, transA=transA, transB=transB)


@operator("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.fast_gelu(matmul(x, weights), bias)
