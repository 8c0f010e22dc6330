"""Unfused matmuls of strided views: through cuBLASLt, or on CUDA cores for the dtypes that it lacks."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.driver import cublaslt
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops import caller_memory
from gpurt.backends.cuda.ops.gemm import weights
from gpurt.backends.cuda.passes.blas_epilogue import BlasEpilogue
from gpurt.backends.cuda.steps import Argument, RoundableRows, reads, writes
from gpurt.backends.cuda.target import CudaTarget, Feature, features_of
from gpurt.dims import Dim, Sym
from gpurt.dtypes import UINT8
from gpurt.plan.views import StridedView
from gpurt.prims import Tensor

_TILE = 16
_PLAIN = BlasEpilogue()


EmitMatmul: TypeAlias = Callable[[StepBuilder, StridedView, StridedView, StridedView], None]  # a, b, output


def right_operand(builder: StepBuilder, b: Tensor) -> StridedView:
    """Returns B as [..., K, N]. Constant weights are a transposed view of their K-major copy."""
    return weights.k_major(builder, b).transposed() if weights.is_constant_matrix(b) else builder.view(b)


def flatten_to_matrix(builder: StepBuilder, view: StridedView) -> StridedView:
    """Returns the view with all its leading axes merged into one."""
    return builder.reshaped(view, (dims.product(view.shape[:-1]), view.shape[-1]))


def with_two_batch_axes(builder: StepBuilder, view: StridedView, batch: dims.Shape) -> StridedView:
    """Broadcasts to [outer, inner, rows, columns]. Attention's batch and heads seldom merge into one axis."""
    matrix, axes = view.shape[-2:], (dims.product(batch[:-1]), dims.product(batch[-1:]))
    return builder.reshaped(view.broadcast((*batch, *matrix)), (*axes, *matrix))


def is_contiguous(view: StridedView, axis: int) -> bool:
    return dims.same(view.shape[axis], 1) or dims.same(view.strides[axis], 1)


def emit_simt_gemm(builder: StepBuilder, a: StridedView, b: StridedView, result: StridedView) -> None:
    """Launches `simt_gemm.cu` for `result = a @ b`, which works for any dtype and strides."""
    a, b, result = _fold_batch_into_m(builder, a, b, result)
    a, b, result = (_as_batch(builder, view, result.shape[:-2]) for view in (a, b, result))
    batch, rows, columns = map(dims.upper_bound, result.shape)
    tiles = batch * dims.ceil_div(rows, _TILE) * dims.ceil_div(columns, _TILE)
    kernel = CudaKernel.of("gemm/simt_gemm.cu", "simt_gemm", T=a.dtype, Result=result.dtype, TILE=_TILE)
    operands = (reads(a), a.strides), (reads(b), b.strides), (writes(result), result.strides)
    builder.launch(kernel, builder.grid_for(tiles, 1), (_TILE, _TILE), *operands, *result.shape, a.shape[-1])


def emit_cublaslt_gemm(
    builder: StepBuilder,
    a: StridedView,
    b: StridedView,
    result: StridedView,
    epilogue: BlasEpilogue = _PLAIN,
    *,
    algorithm: int,
    is_callers: bool,
) -> None:
    """Adds a cuBLASLt call for `result = epilogue(a @ b)`, with any copies that CUDA graph replay needs.

    `is_callers` says that the result's memory will be the caller's own.
    """
    a, b, result = _fold_batch_into_m(builder, a, b, result)
    residual = None if epilogue.residual is None else builder.dense(epilogue.residual)
    residual = residual and builder.reshaped(residual, result.shape)
    if len(result.shape) > 2 or not dims.is_static(b.shape):
        _call_cublaslt(builder, a, b, residual, result, epilogue, algorithm)
        return
    # At most M changes. In buffers with room for more rows, one CUDA graph serves a whole bucket.
    a, b = (caller_memory.in_reusable_memory(builder, view) for view in (a, b))
    residual = residual and caller_memory.in_reusable_memory(builder, residual)
    is_staged = is_callers and isinstance(result.shape[0], Sym)
    sums = builder.scratch(result.dtype, result.shape) if is_staged else result
    _call_cublaslt(builder, a, b, residual, sums, epilogue, algorithm)
    if is_staged:
        builder.copy(result, sums)


def _call_cublaslt(
    builder: StepBuilder,
    a: StridedView,
    b: StridedView,
    residual: StridedView | None,
    result: StridedView,
    epilogue: BlasEpilogue,
    algorithm: int,
) -> None:
    """Adds the `cublasLtMatmul` step itself, with its workspace."""
    a, b, result = (_as_batch(builder, view, result.shape[:-2]) for view in (a, b, result))
    target, (batch, rows, columns) = builder.target, result.shape
    residual = residual and builder.reshaped(residual, result.shape)
    bias = None if epilogue.bias is None else builder.dense(epilogue.bias)
    workspace = builder.scratch(UINT8, (_workspace_bytes(target),))
    terms = epilogue.alpha, epilogue.beta, epilogue.gelu
    formula = cublaslt.GemmFormula(a.dtype, target.use_tf32, *terms, widens=result.dtype != a.dtype)
    by_row = [view for view in (a, residual, result) if view is not None]
    takes_more = dims.same(batch, 1) and all(map(caller_memory.has_room_for_more_rows, by_row))
    builder.call(
        "cublasLtMatmul",
        functools.partial(cublaslt.matmul, formula, algorithm),
        *(batch, rows, columns, a.shape[-1]),
        *(None if view is None else (reads(view), *_library_layout(view)) for view in (a, b, residual)),
        (writes(result), *_library_layout(result)),
        reads(bias),
        (writes(workspace), workspace.size),
        rows=RoundableRows(rows, {view.buffer for view in by_row})
        if takes_more and isinstance(rows, Sym)
        else None,
    )


def _fold_batch_into_m(
    builder: StepBuilder, a: StridedView, b: StridedView, result: StridedView
) -> tuple[StridedView, StridedView, StridedView]:
    """Merges the batch into M if all its entries share one `b`, so that a single GEMM reads `b` once."""
    if not dims.same(dims.product(b.shape[:-2]), 1):
        return a, b, result
    a, b = flatten_to_matrix(builder, a), builder.reshaped(b, b.shape[-2:])
    return a, b, flatten_to_matrix(builder, result)


def _as_batch(builder: StepBuilder, view: StridedView, batch: tuple[Dim, ...]) -> StridedView:
    """Returns the view as [batch, rows, columns] in a layout that cuBLASLt takes, copying it if need be."""
    matrix = view.shape[-2:]
    shape = (dims.product(batch), *matrix)
    flat = view.broadcast((*batch, *matrix)).reshape(shape)
    if flat and flat.strides[0] >= 0 and (_leading_dimension(flat) or _leading_dimension(flat.transposed())):
        return flat
    if dims.same(view.strides[-2], 1) and not dims.same(view.strides[-1], 1):
        # Copying a transposed view in its memory order keeps both sides of the copy contiguous.
        return _copied_batch(builder, view.transposed(), batch).transposed()
    return _copied_batch(builder, view, batch)


def _copied_batch(builder: StepBuilder, view: StridedView, batch: tuple[Dim, ...]) -> StridedView:
    """Returns a contiguous [batch, rows, columns] copy. A matrix that the batch shares is copied once."""
    matrix = view.shape[-2:]
    is_shared = dims.same(dims.product(view.shape[:-2]), 1)
    copy = builder.copied(view if is_shared else view.broadcast((*batch, *matrix)))
    return builder.reshaped(copy.broadcast((*batch, *matrix)), (dims.product(batch), *matrix))


def _workspace_bytes(target: CudaTarget) -> int:
    """Returns the cuBLASLt workspace size that NVIDIA recommends, which is larger from Hopper on."""
    return (32 if Feature.BULK_COPY in features_of(target.architecture) else 4) << 20


def _leading_dimension(view: StridedView) -> Dim | None:
    """Returns the stride between rows, or None unless they are contiguous and do not overlap."""
    (rows, columns), row_stride = view.shape[-2:], view.strides[-2]
    if not is_contiguous(view, -1):
        return None
    if dims.same(rows, 1):
        return columns
    return row_stride if row_stride >= columns else None


def _library_layout(view: StridedView) -> tuple[Argument, ...]:
    """Returns whether the view is column-major, its leading dimension and its batch stride, for cuBLASLt."""
    leading = _leading_dimension(view)
    batch_stride = 0 if dims.same(view.shape[0], 1) else view.strides[0]
    return int(leading is None), leading or _leading_dimension(view.transposed()), batch_stride
