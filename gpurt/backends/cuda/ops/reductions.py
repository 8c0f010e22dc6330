"""Reductions: the host's side of `kernels/reduce.cu`."""

from collections.abc import Sequence

import numpy as np

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import Kernel
from gpurt.backends.cuda.ops.generic import combining
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.ops.rows import team_size, teams
from gpurt.backends.cuda.steps import reads, writes
from gpurt.dims import Dim
from gpurt.dtypes import DType
from gpurt.plan.views import View
from gpurt.plan.wiring import ALIGNMENT
from gpurt.prims import Node, Tensor
from gpurt.prims.generic import reduction_start

_THREADS, _MOST_MEMBERS = 256, 512
_VECTORS_AT_ONCE, _ELEMENTS_AT_ONCE = 4, 8  # loads of a thread
_BUSY_THREADS = 1024  # on each multiprocessor, enough to keep memory busy
_FEWEST_TURNS_TO_SPLIT = 4  # of a thread's loop; a shorter one is not worth merging
_CACHE_LINE = 128


def reduction_kernel(name: str, op: str, dtype: DType) -> Kernel:
    return combining(
        *("reduce.cu", name, op, dtype),
        THREADS=_THREADS,
        MOST_MEMBERS=_MOST_MEMBERS,
        VECTOR=_vector(dtype),
        VECTORS_AT_ONCE=_VECTORS_AT_ONCE,
        ELEMENTS_AT_ONCE=_ELEMENTS_AT_ONCE,
    )


def _vector(dtype: DType) -> int:
    """Other types are rare in large reductions, so their kernels stay quick to compile."""
    return ALIGNMENT // dtype.itemsize if dtypes.widened(dtype) == dtypes.FLOAT32 else 1


def _loads(length: Dim, dtype: DType) -> tuple[int, int]:
    """The elements of one load from dense rows of that length, and how many a thread starts at once."""
    if _vector(dtype) > 1 and dims.always_multiple(length, _vector(dtype)):
        return _vector(dtype), _VECTORS_AT_ONCE
    return 1, _ELEMENTS_AT_ONCE


@lowers(prims.REDUCE)
def lower_reduce(builder: StepBuilder, node: Node) -> None:
    op, result = node.attributes["op"], builder.result(node.outputs[0])
    x = _in_three_axes(builder, node.operands[0], node.attributes["axes"])
    (_reduce_rows if dims.same(x.shape[2], 1) else _reduce_columns)(builder, op, x, result)


def _in_three_axes(builder: StepBuilder, tensor: Tensor, axes: Sequence[int]) -> View:
    """Dense as [outer, reduced, inner]. It is copied only if it lies in no such order."""
    kept = [axis for axis in range(tensor.rank) if axis not in axes]

    def shape(cut: int) -> list[Dim]:
        return [dims.product(tensor.shape[a] for a in part) for part in (kept[:cut], axes, kept[cut:])]

    view = builder.view(tensor)
    for cut in reversed(range(len(kept) + 1)):
        if (lying := view.permute([*kept[:cut], *axes, *kept[cut:]])).is_packed:
            return builder.reshaped(lying, shape(cut))
    if axes[-1] - axes[0] + 1 == len(axes):
        return builder.reshaped(builder.dense(tensor), shape(axes[0]))
    return builder.reshaped(builder.copied(view.permute([*kept, *axes])), shape(len(kept)))


def _splits(builder: StepBuilder, threads: int, turns: int) -> int:
    """A few long reductions would leave most of the GPU idle, so they are done in pieces."""
    if turns < _FEWEST_TURNS_TO_SPLIT:
        return 1
    return max(min(_BUSY_THREADS * builder.target.multiprocessors // threads, turns), 1)


def _reduce_rows(builder: StepBuilder, op: str, x: View, result: View) -> None:
    (rows, length, _), start = x.shape, result.dtype.type(reduction_start(op, result.dtype))
    width, at_once = _loads(length, x.dtype)
    loads = max(dims.upper_bound(length) // width, 1)
    team = min(team_size(loads, at_once), _MOST_MEMBERS)
    splits = _splits(builder, dims.upper_bound(rows) * team, loads // (team * at_once))
    pieces = builder.scratch(result.dtype, (rows, splits)) if splits > 1 else result
    builder.launch(
        reduction_kernel("reduce_rows", op, x.dtype),
        *teams(builder, rows * splits, team),
        (reads(x), writes(pieces), rows, length, splits, start),
        np.bool_(width > 1),
    )
    if splits > 1:
        builder.launch(
            reduction_kernel("reduce_pieces", op, x.dtype),
            *teams(builder, rows, team_size(splits, _ELEMENTS_AT_ONCE)),
            (reads(pieces), writes(result), rows, splits, 1, start),
        )


def _reduce_columns(builder: StepBuilder, op: str, x: View, result: View) -> None:
    outer, length, inner = map(dims.upper_bound, x.shape)
    width, at_once = _loads(x.shape[2], x.dtype)
    packs, busy = outer * inner // width, _BUSY_THREADS * builder.target.multiprocessors
    # A block is as tall as it takes to keep the GPU busy, and at least a cache line wide.
    narrowest = min(dims.next_power_of_two(inner // width), _CACHE_LINE // (width * x.dtype.itemsize))
    ways = min(dims.ceil_div(busy, packs), dims.ceil_div(length, at_once))
    down = min(dims.next_power_of_two(ways), _THREADS // narrowest)
    across = _THREADS // down
    tiles = dims.ceil_div(packs, across)
    splits = _splits(builder, tiles * _THREADS, length // (down * at_once))
    pieces = builder.scratch(result.dtype, (splits, x.shape[0], x.shape[2])) if splits > 1 else None
    start = result.dtype.type(reduction_start(op, result.dtype))
    builder.launch(
        reduction_kernel("reduce_columns", op, x.dtype),
        builder.grid_for(tiles * splits, 1),
        (across, down),
        (
            *(reads(x), writes(pieces), writes(pieces and builder.counters(tiles)), writes(result)),
            *(*x.shape, splits, start),
        ),
        np.bool_(width > 1),
    )
