"""Views, which launch nothing unless they must, and the primitives that move elements."""

import numpy as np

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP, Kernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.dims import Dim
from gpurt.dtypes import DType
from gpurt.plan.views import View, c_order
from gpurt.plan.wiring import ALIGNMENT
from gpurt.prims import Node
from gpurt.prims.generic import INDEX_OUT_OF_RANGE, REDUCERS, reduction_start, total_type

_THREADS = 256
_GATHERED_LINES = 4
_SHORTEST_SCAN = 1024  # elements; a shorter piece of a row is not worth a second launch


@lowers(prims.RESHAPE)
def lower_reshape(builder: StepBuilder, node: Node) -> None:
    source, (tensor,) = builder.view(node.operands[0]), node.outputs
    if view := source.reshape(tensor.shape):
        builder.alias(tensor, view)
    elif target := builder.strided_result(tensor, builder.formats.preferred(tensor)).reshape(source.shape):
        builder.copy(target, source)
    else:
        builder.alias(tensor, builder.reshaped(source, tensor.shape))


@lowers(prims.PERMUTE)
def lower_permute(builder: StepBuilder, node: Node) -> None:
    builder.alias(node.outputs[0], builder.view(node.operands[0]).permute(**node.attributes))


@lowers(prims.SLICE)
def lower_slice(builder: StepBuilder, node: Node) -> None:
    builder.alias(node.outputs[0], builder.view(node.operands[0]).slice(**node.attributes))


@lowers(prims.BROADCAST)
def lower_broadcast(builder: StepBuilder, node: Node) -> None:
    builder.alias(node.outputs[0], builder.view(node.operands[0]).broadcast(**node.attributes))


@lowers(prims.CONCAT)
def lower_concat(builder: StepBuilder, node: Node) -> None:
    axis, parts, (tensor,) = node.attributes["axis"], list(map(builder.view, node.operands)), node.outputs
    result = builder.strided_result(tensor, builder.formats.following(tensor, parts))
    start: Dim = 0
    for part in parts:
        place = result.slice(axis, start, part.shape[axis])
        if not part.is_same_memory(place):
            builder.copy(place, part)
        start += part.shape[axis]


def row_units(table: View, leading: int) -> tuple[Dim, np.int32]:
    """What follows `leading` axes, in the widest units that divide it: their number, and the bytes of one."""
    row_bytes = dims.product(table.shape[leading:]) * table.dtype.itemsize
    unit = next(size for size in (ALIGNMENT, 8, 4, 2, 1) if dims.always_multiple(row_bytes, size))
    return row_bytes // unit, np.int32(unit)


def _gathered_as_it_lies(builder: StepBuilder, node: Node) -> tuple[View, int, View]:
    """The dense table, its indexed axis and the result, which keeps the table's order where it may."""
    (table, indices), (tensor,), axis = node.operands, node.outputs, node.attributes["axis"]
    if table.constant is None and indices.rank == 1:
        order = builder.formats.following(tensor, [builder.view(table)])
        if order != c_order(table.rank):
            lying = builder.view(table).permute(order)
            lying = lying if lying.is_packed else builder.copied(lying)
            return lying, order.index(axis), builder.result(tensor, order)
    return builder.dense(table), axis, builder.result(tensor)


@lowers(prims.GATHER)
def lower_gather(builder: StepBuilder, node: Node) -> None:
    table, axis, result = _gathered_as_it_lies(builder, node)
    indices = builder.dense(node.operands[1])
    outer = dims.product(table.shape[:axis])
    units, unit_bytes = row_units(table, axis + 1)
    sizes = outer, table.shape[axis], indices.size, units
    cut, whole = (units, outer) if axis == 0 else (outer, units)
    tasks = dims.ceil_div(dims.upper_bound(cut), _GATHERED_LINES) * whole * indices.size
    builder.launch(
        Kernel.of("gather.cu", "gather", Index=indices.dtype, LINES=_GATHERED_LINES, CUTS_ROWS=axis == 0),
        builder.grid_for(tasks, _THREADS),
        _THREADS,
        (reads(table), reads(indices), writes(result), *sizes, builder.check(INDEX_OUT_OF_RANGE)),
        unit_bytes,
    )


@lowers(prims.IOTA)
def lower_iota(builder: StepBuilder, node: Node) -> None:
    result = builder.result(node.outputs[0])
    grid = builder.grid_for(result.size, _THREADS)
    builder.launch(Kernel.of("iota.cu", "iota"), grid, _THREADS, writes(result), result.size)


def combining(
    file: str, name: str, op: str, dtype: DType, generated: str = "", /, **constants: int | DType
) -> Kernel:
    """A kernel that stands on `combine.cuh`. An extreme is exact in any type, so it needs no wider one."""
    total = dtypes.widened(dtype) if op in ("max", "min") else total_type(dtype)
    return Kernel.of(file, name, generated, T=dtype, Total=total, OP=list(REDUCERS).index(op), **constants)


@lowers(prims.SCAN)
def lower_scan(builder: StepBuilder, node: Node) -> None:
    x, result, op = builder.dense(node.operands[0]), builder.result(node.outputs[0]), node.attributes["op"]
    rows, length, warps, total = (
        dims.product(x.shape[:-1]),
        x.shape[-1],
        _THREADS // WARP,
        total_type(x.dtype),
    )
    spare = 2 * warps * builder.target.multiprocessors // dims.upper_bound(rows)
    splits = max(min(spare, dims.upper_bound(length) // _SHORTEST_SCAN), 1)
    shape = builder.grid_for(rows * splits, warps), (WARP, warps)
    sizes = rows, length, splits, total.type(reduction_start(op, total))
    totals = builder.scratch(total, (rows, splits)) if splits > 1 else None
    if totals is not None:
        kernel = combining("scan.cu", "total_pieces", op, x.dtype, Result=result.dtype)
        builder.launch(kernel, *shape, reads(x), writes(totals), *sizes)
    kernel = combining("scan.cu", "scan", op, x.dtype, Result=result.dtype)
    builder.launch(kernel, *shape, reads(x), reads(totals), writes(result), *sizes)
