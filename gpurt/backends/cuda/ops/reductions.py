"""Lowers reductions, argmax, argmin and scans: the host's side of `kernels/reductions/`."""

from dataclasses import replace

import numpy as np

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP, CudaKernel
from gpurt.backends.cuda.ops.reduction_sources import (
    ReductionSource,
    SourceType,
    arg_reduce_source_of,
    source_of,
)
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.ops.rows import row_launch_shape, team_size
from gpurt.backends.cuda.steps import reads, writes
from gpurt.backends.cuda.target import CudaTarget
from gpurt.dtypes import DType
from gpurt.plan.views import StridedView
from gpurt.prims import Node
from gpurt.prims.arg_reduce import ARG_REDUCE
from gpurt.prims.generic import REDUCERS, accumulator_type, reduction_identity

_THREADS, _MOST_MEMBERS = 256, 512
_VECTORS_AT_ONCE, _ELEMENTS_AT_ONCE = 4, 8  # loads of a thread
_BUSY_THREADS = 768  # on each multiprocessor: enough to keep memory busy, and as many as registers allow
_FEWEST_TO_SPLIT = 4  # iterations of a thread's loop; a shorter one is not worth merging
_CACHE_LINE = 128
_OPS = {name.upper(): code for code, name in enumerate(REDUCERS)}
_SHORTEST_SCAN = 1024  # elements; a shorter piece of a row is not worth a second launch


def kernel_with_reduce_op(
    file: str, name: str, op: str, dtype: DType, generated: str = "", /, **constants: int | DType
) -> CudaKernel:
    """Specialises a kernel that reduces with `op`. Max and min are exact, so need no wider accumulator."""
    total = dtypes.widened(dtype) if op in ("max", "min") else accumulator_type(dtype)
    return CudaKernel.of(
        file, name, generated, T=dtype, Total=total, OP=_OPS[op.upper()], **_OPS, **constants
    )


def reduction_kernel(name: str, op: str, source: SourceType) -> CudaKernel:
    return kernel_with_reduce_op(
        *("reductions/reduce.cu", name, op, source.dtype, source.code),
        THREADS=_THREADS,
        MOST_MEMBERS=_MOST_MEMBERS,
        VECTOR=source.vector,
        VECTORS_AT_ONCE=_VECTORS_AT_ONCE,
        ELEMENTS_AT_ONCE=_ELEMENTS_AT_ONCE,
    )


def _loads(x: ReductionSource) -> tuple[int, int]:
    """Returns the elements per load, and how many loads a thread keeps in flight."""
    return (x.type.vector, _VECTORS_AT_ONCE) if x.has_vectors else (1, _ELEMENTS_AT_ONCE)


@lowers(prims.REDUCE)
def lower_reduce(builder: StepBuilder, node: Node) -> None:
    result = builder.result(node.outputs[0])
    _reduce(builder, node.attributes["op"], source_of(builder, node), result)


def _declines_arg_reduce(node: Node, target: CudaTarget) -> str | None:
    x, (axis,) = node.operands[0], node.attributes["axes"]
    fits = x.dtype.itemsize <= 4 and dims.upper_bound(x.shape[axis]) <= 1 << 32
    return None if fits else "an element and its position do not fit in 64 bits"


@lowers(ARG_REDUCE, declines=_declines_arg_reduce)
def lower_arg_reduce(builder: StepBuilder, node: Node) -> None:
    """Lowers argmax or argmin: reduces keys that pack value and index, and extracts the index."""
    result = builder.result(node.outputs[0])
    keys = builder.scratch(dtypes.UINT64, result.shape)
    _reduce(builder, "max" if node.attributes["last"] else "min", arg_reduce_source_of(builder, node), keys)
    low_words = StridedView(keys.buffer, dtypes.UINT32, keys.shape, tuple(2 * each for each in keys.strides))
    builder.copy(result, low_words)


def _reduce(builder: StepBuilder, op: str, x: ReductionSource, result: StridedView) -> None:
    (_reduce_rows if dims.same(x.shape[2], 1) else _reduce_columns)(builder, op, x, result)


def _splits(builder: StepBuilder, threads: int, iterations: int) -> int:
    """Returns how many pieces to split each reduction into, so that a few long ones fill the GPU."""
    if iterations < _FEWEST_TO_SPLIT:
        return 1
    return max(min(_BUSY_THREADS * builder.target.multiprocessors // threads, iterations), 1)


def _reduce_rows(builder: StepBuilder, op: str, x: ReductionSource, result: StridedView) -> None:
    """Emits a reduction along the contiguous axis, with a second launch if rows are split."""
    (rows, length, _), start = x.shape, result.dtype.type(reduction_identity(op, result.dtype))
    width, at_once = _loads(x)
    loads = max(dims.upper_bound(length) // width, 1)
    team = min(team_size(loads, at_once), _MOST_MEMBERS)
    splits = _splits(builder, dims.upper_bound(rows) * team, loads // (team * at_once))
    pieces = builder.scratch(result.dtype, (rows, splits)) if splits > 1 else result
    builder.launch(
        reduction_kernel("reduce_rows", op, x.type),
        *row_launch_shape(builder, rows * splits, team),
        (x.argument, writes(pieces), rows, length, splits, start),
        np.bool_(width > 1),
    )
    if splits > 1:
        builder.launch(
            reduction_kernel("reduce_pieces", op, x.type),
            *row_launch_shape(builder, rows, team_size(splits, _ELEMENTS_AT_ONCE)),
            (reads(pieces), writes(result), rows, splits, 1, start),
        )


def _reduce_columns(builder: StepBuilder, op: str, x: ReductionSource, result: StridedView) -> None:
    """Emits a reduction along a strided axis, in which neighbouring threads take neighbouring columns."""
    outer, length, inner = map(dims.upper_bound, x.shape)
    width, at_once = _loads(x)
    packs, busy = outer * inner // width, _BUSY_THREADS * builder.target.multiprocessors
    # A block is as tall as it takes to keep the GPU busy, and at least a cache line wide.
    narrowest = min(dims.next_power_of_two(inner // width), _CACHE_LINE // (width * x.itemsize))
    ways = min(busy // (2 * packs) + 1, dims.ceil_div(length, at_once))  # rounded up, it stays in one wave
    down = min(dims.next_power_of_two(ways), _THREADS // narrowest)
    across = _THREADS // down
    tiles = dims.ceil_div(packs, across)
    splits = _splits(builder, tiles * _THREADS, length // (down * at_once))
    pieces = builder.scratch(result.dtype, (splits, x.shape[0], x.shape[2])) if splits > 1 else None
    start = result.dtype.type(reduction_identity(op, result.dtype))
    grid = builder.grid_for(tiles * splits, 1)
    outputs = writes(pieces), writes(pieces and builder.counters(tiles)), writes(result)
    kernel = reduction_kernel("reduce_columns", op, x.type)
    problem = x.argument, *outputs, *x.shape, splits, start
    builder.launch(kernel, grid, (across, down), problem, np.bool_(width > 1))


@lowers(prims.SCAN)
def lower_scan(builder: StepBuilder, node: Node) -> None:
    x, result, op = builder.dense(node.operands[0]), builder.result(node.outputs[0]), node.attributes["op"]
    rows, length = dims.product(x.shape[:-1]), x.shape[-1]
    warps, total = _THREADS // WARP, accumulator_type(x.dtype)
    spare = 2 * warps * builder.target.multiprocessors // dims.upper_bound(rows)
    splits = max(min(spare, dims.upper_bound(length) // _SHORTEST_SCAN), 1)
    shape = builder.grid_for(rows * splits, warps), (WARP, warps)
    sizes = rows, length, splits, total.type(reduction_identity(op, total))
    totals = builder.scratch(total, (rows, splits)) if splits > 1 else None
    scan = kernel_with_reduce_op(
        "reductions/scan.cu", "scan", op, x.dtype, Result=result.dtype, THREADS=_THREADS
    )
    if totals is not None:
        builder.launch(replace(scan, name="total_pieces"), *shape, reads(x), writes(totals), *sizes)
    builder.launch(scan, *shape, reads(x), reads(totals), writes(result), *sizes)
