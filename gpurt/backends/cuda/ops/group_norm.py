"""Lowers the mean and variance of a group norm: the host's side of `kernels/norms/group_norm.cu`."""

import math
from typing import NamedTuple

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import Argument, reads, writes
from gpurt.dims import Dim
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.views import StridedView
from gpurt.prims import Node
from gpurt.prims.group_norm import GROUP_STATISTICS

_THREADS = 256
_ROWS_IN_FLIGHT = 4
_RESIDENT_BLOCKS = 3  # on a multiprocessor
_CACHE_LINE = 128
_MOMENTS = 3  # a count, a mean and a sum of squares


class _GroupedMatrices(NamedTuple):
    """The input as the kernel reads it: a batch of matrices, in which a group is a range of columns."""

    view: StridedView  # [matrices, rows, columns], where only the columns' count and the strides matter
    elements: Dim  # of one matrix
    group_columns: int
    tile_groups: int

    @property
    def groups_per_matrix(self) -> int:
        return int(self.view.shape[2]) // self.group_columns

    @property
    def argument(self) -> Argument:
        (count, _, columns), (stride, row_stride, _) = self.view.shape, self.view.strides
        return reads(self.view), count, stride, row_stride, columns, self.elements


@lowers(GROUP_STATISTICS)
def lower_group_statistics(builder: StepBuilder, node: Node) -> None:
    (tensor,), groups = node.operands, node.attributes["groups"]
    mean, inverse_deviation = map(builder.result, node.outputs)
    view = builder.view(tensor)
    x = _as_channels_last(view, groups) or _as_channels_first(builder, view, groups)
    matrices = x.view.shape[0]
    tiles = dims.upper_bound(matrices) * dims.ceil_div(x.groups_per_matrix, x.tile_groups)
    splits = _row_splits(x, tiles, builder.target.multiprocessors)
    partials_shape = matrices, x.groups_per_matrix, splits, _MOMENTS
    partials = builder.scratch(mean.dtype, partials_shape) if splits > 1 else None
    constants = {"THREADS": _THREADS, "RESIDENT_BLOCKS": _RESIDENT_BLOCKS, "ROWS_IN_FLIGHT": _ROWS_IN_FLIGHT}
    constants["MOMENTS_FIELDS"] = _MOMENTS
    builder.launch(
        CudaKernel.of("norms/group_norm.cu", "group_statistics", T=tensor.dtype, **constants),
        builder.grid_for(tiles * splits, 1),
        _THREADS,
        *(x.argument, (x.group_columns, x.tile_groups, splits)),
        *(writes(partials), writes(partials and builder.counters(tiles))),
        (writes(mean), writes(inverse_deviation), tensor.shape[1] // groups),
        np.float64(node.attributes["epsilon"]),
    )


def _as_channels_last(x: StridedView, groups: Dim) -> _GroupedMatrices | None:
    """Views a channels-last input as [images, pixels, channels], if a block can hold whole groups."""
    images, channels, *plane = x.shape
    planes = x.reshape((images, channels, dims.product(plane)))
    if planes is None or not (isinstance(channels, int) and isinstance(groups, int)):
        return None
    width, group_columns = ALIGNMENT // x.dtype.itemsize, channels // groups
    narrowest = math.lcm(group_columns, width)
    if x.is_dense or not dims.same(planes.strides[1], 1) or narrowest > _THREADS * width:
        return None
    tile_columns = dims.round_up(min(_CACHE_LINE // x.dtype.itemsize, channels), narrowest)
    elements = planes.shape[2] * channels
    return _GroupedMatrices(planes.transposed(), elements, group_columns, tile_columns // group_columns)


def _as_channels_first(builder: StepBuilder, x: StridedView, groups: Dim) -> _GroupedMatrices:
    """Views the input with each group as one contiguous matrix, copying it if necessary."""
    x = x if x.is_dense else builder.copied(x)
    columns = _CACHE_LINE // x.dtype.itemsize
    elements = x.shape[1] // groups * dims.product(x.shape[2:])
    rows = StridedView(x.buffer, x.dtype, (x.shape[0] * groups, 1, columns), (elements, columns, 1), x.offset)
    return _GroupedMatrices(rows, elements, columns, 1)


def _row_splits(x: _GroupedMatrices, tiles: int, multiprocessors: int) -> int:
    """Returns how many blocks share a tile's rows: enough to fill the SMs while loads still overlap."""
    rows = dims.ceil_div(dims.upper_bound(x.elements), int(x.view.shape[2]))
    rows_at_once = _THREADS * ALIGNMENT // (x.tile_groups * x.group_columns * x.view.dtype.itemsize)
    filling = min(dims.ceil_div(multiprocessors, tiles), 4 * rows // rows_at_once)
    busy = min(_RESIDENT_BLOCKS * multiprocessors // tiles, rows // (rows_at_once * _ROWS_IN_FLIGHT))
    return max(min(filling, rows), busy, 1)
