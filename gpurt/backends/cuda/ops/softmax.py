"""Lowers softmax and log-softmax: the host's side of `kernels/norms/softmax.cu`."""

from dataclasses import replace

import numpy as np

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP, CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.ops.rows import row_launch_shape, team_size
from gpurt.backends.cuda.steps import reads, writes
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.views import StridedView
from gpurt.prims import Node
from gpurt.prims.normalization import LOG_SOFTMAX

_MOST_THREADS, _PIECE_THREADS, _COLUMN_THREADS = 1024, 256, 128
_VECTORS_HELD, _ELEMENTS_HELD = 4, 8
_LONGEST_COLUMN = 256
_SUMMARY_FIELDS = 3  # of a piece's partial result


@lowers(prims.SOFTMAX)
@lowers(LOG_SOFTMAX)
def lower_softmax(builder: StepBuilder, node: Node) -> None:
    (operand,), (tensor,) = node.operands, node.outputs
    kernel = CudaKernel.of(
        *("norms/softmax.cu", "softmax"),
        T=operand.dtype,
        Result=tensor.dtype,
        LOG=node.primitive is LOG_SOFTMAX,
        MOST_THREADS=_MOST_THREADS,
        VECTORS_HELD=_VECTORS_HELD,
        ELEMENTS_HELD=_ELEMENTS_HELD,
        SUMMARY_FIELDS=_SUMMARY_FIELDS,
    )
    x = builder.view(operand)
    permuted, axis = x.permute(x.order), x.order.index(operand.rank - 1)
    outer, inner = dims.product(permuted.shape[:axis]), dims.product(permuted.shape[axis + 1 :])
    if permuted.is_dense and dims.upper_bound(inner) >= WARP and _is_thread_per_row(builder, x):
        columns = replace(kernel, name="softmax_columns")
        arguments = reads(x), writes(builder.result(tensor, x.order)), outer, x.shape[-1], inner
        builder.launch_grid_stride(columns, outer * inner, _COLUMN_THREADS, *arguments)
    else:
        _softmax_rows(builder, kernel, builder.dense(operand), builder.result(tensor))


def _is_thread_per_row(builder: StepBuilder, x: StridedView) -> bool:
    """Whether one thread should take a whole row: a short one, or a longer one if rows fill the GPU."""
    rows, length = dims.upper_bound(dims.product(x.shape[:-1])), dims.upper_bound(x.shape[-1])
    is_busy = rows >= _COLUMN_THREADS * builder.target.multiprocessors
    return length <= (_LONGEST_COLUMN if is_busy else 4 * _ELEMENTS_HELD)


def _softmax_rows(builder: StepBuilder, kernel: CudaKernel, x: StridedView, result: StridedView) -> None:
    """Emits a softmax over contiguous rows, in two launches if a row does not fit in registers."""
    rows, length, vector = dims.product(x.shape[:-1]), x.shape[-1], ALIGNMENT // x.dtype.itemsize
    has_vectors = np.bool_(dims.always_multiple(length, vector))
    width, held = (vector, _VECTORS_HELD) if has_vectors else (1, _ELEMENTS_HELD)
    loads = dims.upper_bound(length) // width
    team, pieces, summaries = team_size(loads, held), 1, None
    if team > _MOST_THREADS:
        team, pieces = _PIECE_THREADS, dims.ceil_div(loads, _PIECE_THREADS * held)
        summaries = builder.scratch(dtypes.widened(x.dtype), (rows, pieces, _SUMMARY_FIELDS))
    shape = row_launch_shape(builder, rows * pieces, team)
    if summaries is not None:
        builder.launch(kernel, *shape, (reads(x), None, writes(summaries), rows, length), has_vectors)
    builder.launch(kernel, *shape, (reads(x), writes(result), reads(summaries), rows, length), has_vectors)
