"""Lowers gathers, scatters and segment reductions: the host's side of `kernels/indexing/`."""

import numpy as np

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.reductions import kernel_with_reduce_op
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.ops.sorting import sort
from gpurt.backends.cuda.steps import reads, writes
from gpurt.dims import Dim
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.views import StridedView, c_order
from gpurt.prims import Node
from gpurt.prims.core import INDEX_OUT_OF_RANGE
from gpurt.prims.generic import reduction_identity
from gpurt.prims.interpolation import WEIGHTED_GATHER, shape_around_axis
from gpurt.prims.scatter import SCATTER, SCATTER_REDUCE
from gpurt.prims.segments import SEGMENT_REDUCE

_THREADS = 256
_SEGMENT_ROWS_AT_ONCE = 8
_GATHERED_LINES = 4  # that one thread copies for each index
_MAX_WIDTH = _LINES = 8  # outputs for one thread of the weighted gather


@lowers(prims.GATHER)
def lower_gather(builder: StepBuilder, node: Node) -> None:
    table, axis, result = _gather_operands(builder, node)
    indices = builder.reshaped(builder.view(node.operands[1]), (node.operands[1].size,))
    outer = dims.product(table.shape[:axis])
    vectors, vector_bytes = _row_in_vectors(table, axis + 1)
    sizes = outer, table.shape[axis], indices.size, vectors
    cut, whole = (vectors, outer) if axis == 0 else (outer, vectors)
    tasks = dims.ceil_div(dims.upper_bound(cut), _GATHERED_LINES) * whole * indices.size
    constants = {"THREADS": _THREADS, "LINES": _GATHERED_LINES, "CUTS_ROWS": axis == 0}
    kernel = CudaKernel.of("indexing/gather.cu", "gather", Index=indices.dtype, **constants)
    tensors = reads(table), (reads(indices), indices.strides), writes(result)
    operands = *tensors, *sizes, builder.check(INDEX_OUT_OF_RANGE)
    builder.launch_grid_stride(kernel, tasks, _THREADS, operands, vector_bytes)


def _gather_operands(builder: StepBuilder, node: Node) -> tuple[StridedView, int, StridedView]:
    """Returns the dense table, its indexed axis and the output, in the table's format if possible."""
    (table, indices), (tensor,), axis = node.operands, node.outputs, node.attributes["axis"]
    if table.constant is None and indices.rank == 1:
        order = builder.formats.following(tensor, [builder.view(table)])
        if order != c_order(table.rank):
            permuted = builder.view(table).permute(order)
            permuted = permuted if permuted.is_dense_and_aligned else builder.copied(permuted)
            return permuted, order.index(axis), builder.result(tensor, order)
    return builder.dense(table), axis, builder.result(tensor)


def _row_in_vectors(table: StridedView, leading: int) -> tuple[Dim, np.int32]:
    """Returns a row (the axes after `leading`) as a count of vectors, and the widest vector's bytes."""
    row_bytes = dims.product(table.shape[leading:]) * table.dtype.itemsize
    width = next(size for size in (ALIGNMENT, 8, 4, 2, 1) if dims.always_multiple(row_bytes, size))
    return row_bytes // width, np.int32(width)


@lowers(WEIGHTED_GATHER)
def lower_weighted_gather(builder: StepBuilder, node: Node) -> None:
    x, (tensor,) = builder.view(node.operands[0]), node.outputs
    tables = (None if table is None else builder.dense(table) for table in node.inputs[1:])
    taps, batch, count = node.operands[1].shape
    order = builder.formats.following(tensor, [x]) if dims.same(batch, 1) else c_order(tensor.rank)
    axis = order.index(node.attributes["axis"])
    result = (
        builder.strided_result(tensor, order) if order != c_order(tensor.rank) else builder.result(tensor)
    )
    x, result = (_in_five_axes(builder, view.permute(order), axis, batch) for view in (x, result))
    widest = ALIGNMENT // min(x.dtype.itemsize, result.dtype.itemsize)
    vector = min(widest, _MAX_WIDTH)
    has_vectors = dims.always_multiple(x.shape[-1], vector) and x.has_aligned_rows and result.has_aligned_rows
    outer, inner = map(dims.upper_bound, (x.shape[1], x.shape[-1]))
    boxes = outer * inner // vector if has_vectors else dims.ceil_div(outer, _LINES) * inner
    constants = {"VECTOR": vector, "LINES": _LINES, "TAKES_MAX": node.attributes["op"] == "max"}
    types = {"T": x.dtype, "Result": result.dtype}
    kernel = CudaKernel.of(
        "indexing/weighted_gather.cu", "weighted_gather", THREADS=_THREADS, **types, **constants
    )
    tensors = (reads(x), x.strides), *map(reads, tables), (writes(result), result.strides)
    tasks = boxes * x.shape[0] * count * x.shape[3]
    builder.launch_grid_stride(
        kernel, tasks, _THREADS, (*tensors, x.shape, taps, count), np.bool_(has_vectors)
    )


def _in_five_axes(builder: StepBuilder, view: StridedView, axis: int, batch: Dim) -> StridedView:
    """Reshapes to [batch, outer, axis, middle, inner]. The last may be a slice of a concat's channels."""
    *leading, _ = shape_around_axis(view.shape, axis, batch)
    *middle, inner = (1, *view.shape[axis + 1 :])
    return builder.reshaped(view, (*leading, dims.product(middle), inner))


def _scatter_output(builder: StepBuilder, node: Node) -> StridedView:
    """Returns a scatter's output, initialised with its first input unless that is updated in place."""
    table = builder.result(node.outputs[0])
    if node.outputs[0] not in builder.plan.in_place:
        builder.copy(table, builder.view(node.operands[0]))
    return table


@lowers(SCATTER)
def lower_scatter(builder: StepBuilder, node: Node) -> None:
    """Lowers a scatter. If rows may repeat, two earlier launches find the last update of each."""
    rows, updates = map(builder.dense, node.operands[1:])
    table, leading = _scatter_output(builder, node), node.attributes["leading"]
    last_updates = None
    if not node.attributes["distinct"]:
        last_updates = builder.scratch(dtypes.INT64, table.shape[:leading])
        claim = CudaKernel.of("indexing/scatter.cu", "claim_rows", THREADS=_THREADS)
        for clearing in (True, False):
            arguments = reads(rows), writes(last_updates), rows.size, np.bool_(clearing)
            builder.launch_grid_stride(claim, rows.size, _THREADS, *arguments)
    vectors, vector_bytes = _row_in_vectors(table, leading)
    kernel = CudaKernel.of("indexing/scatter.cu", "scatter", THREADS=_THREADS)
    operands = reads(rows), reads(last_updates), reads(updates), writes(table), rows.size, vectors
    builder.launch_grid_stride(kernel, rows.size * vectors, _THREADS, operands, vector_bytes)


@lowers(SCATTER_REDUCE)
def lower_scatter_reduce(builder: StepBuilder, node: Node) -> None:
    """Lowers a scatter with a reduction. Sorting the updates by row makes it deterministic."""
    rows, updates = map(builder.dense, node.operands[1:])
    order = builder.scratch(dtypes.INT64, rows.shape)
    sort(builder, rows, order)
    table, op = _scatter_output(builder, node), node.attributes["op"]
    kernel = kernel_with_reduce_op(
        "indexing/scatter_reduce.cu", "scatter_reduce", op, table.dtype, THREADS=_THREADS
    )
    tensors = reads(rows), reads(order), reads(updates), writes(table)
    row_size = dims.product(table.shape[node.attributes["leading"] :])
    builder.launch_grid_stride(kernel, updates.size, _THREADS, *tensors, rows.size, row_size)


@lowers(SEGMENT_REDUCE)
def lower_segment_reduce(builder: StepBuilder, node: Node) -> None:
    table, result = builder.dense(node.operands[0]), builder.result(node.outputs[0])
    vectors = [None if each is None else builder.view(each) for each in node.inputs[1:]]
    indices, takes_mean = vectors[0], node.attributes["reduction"] == "mean"
    op = "sum" if takes_mean else node.attributes["reduction"]
    constants = {"THREADS": _THREADS, "AT_ONCE": _SEGMENT_ROWS_AT_ONCE}
    index_type = dtypes.INT64 if indices is None else indices.dtype
    kernel = kernel_with_reduce_op(
        "indexing/segment_reduce.cu", "segment_reduce", op, table.dtype, Index=index_type, **constants
    )
    tensors = reads(table), *((reads(x), x.strides if x else 0) for x in vectors), writes(result)
    sizes = *table.shape, (indices or table).shape[0], result.shape[0]
    settings = np.float64(reduction_identity(op, table.dtype)), np.bool_(takes_mean)
    check = builder.check(INDEX_OUT_OF_RANGE)
    builder.launch_grid_stride(kernel, result.size, _THREADS, *tensors, *sizes, check, *settings)
