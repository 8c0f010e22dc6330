"""Describes operands to TMA as tensor maps: the host's side of `kernels/common/tensor_map.cuh`."""

from collections.abc import Sequence

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops import caller_memory
from gpurt.backends.cuda.steps import TensorMap, WindowRange
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.views import StridedView
from gpurt.prims import Tensor
from gpurt.prims.sliding_window import SlidingWindow

_POSITION_BITS = {1: 16, 2: 8, 3: 5}  # of an im2col map's corners and offsets, by the spatial axes
_MOST_STRIDE = 8


def as_mappable(builder: StepBuilder, view: StridedView) -> StridedView:
    """Returns the view, or a copy if no single tensor map could describe it in every run."""
    return view if _is_mappable(view) else builder.copied(view)


def _is_mappable(view: StridedView) -> bool:
    """Whether one map serves every run: only the first size changes, and its bound lies within the buffer."""
    if not dims.is_static((view.shape[1:], view.strides, view.offset)) or not view.has_aligned_rows:
        return False
    axes = [(dims.upper_bound(size), int(step)) for size, step in zip(view.shape, view.strides, strict=True)]
    end = (int(view.offset) + sum((size - 1) * stride for size, stride in axes) + 1) * view.dtype.itemsize
    is_forward = all(size == 1 or (size > 1 and stride > 0) for size, stride in axes)
    return is_forward and end <= dims.upper_bound(view.buffer.nbytes)


def would_be_copied(builder: StepBuilder, tensor: Tensor, view: StridedView) -> bool:
    """Whether a tensor map would force a copy of the caller's memory that another kernel can avoid.

    A compiled model holds no such other kernel.
    """
    is_input = view.buffer in caller_memory.callers_inputs(builder)
    is_stored_there = view.buffer is builder.view(tensor).buffer
    is_output = is_stored_there and caller_memory.is_callers_output(builder.plan, tensor)
    return (is_input or is_output) and builder.target.precompiled is None


def window_ranges(window: SlidingWindow[Dim], lengths: Sequence[Dim]) -> list[WindowRange] | None:
    """Returns a window's ranges for an im2col tensor map, or None if they exceed TMA's limits."""
    if window.rank not in _POSITION_BITS or not dims.is_static((tuple(lengths), window.sizes, window.pads)):
        return None
    ranges = [
        WindowRange(-int(pad), int((size - 1) * stride - pad - (length - 1)), stride)
        for length, size, stride, pad in zip(lengths, window.sizes, window.strides, window.pads, strict=True)
    ]
    limit = 1 << (_POSITION_BITS[window.rank] - 1)
    reaches = [(taps - 1) * step for taps, step in zip(window.kernel, window.dilations, strict=True)]
    corners = [corner for each in ranges for corner in (each.first, each.last)]
    fits = all(-limit <= corner < limit for corner in corners) and max(reaches) < 2 * limit
    return ranges if fits and max(window.strides) <= _MOST_STRIDE else None


def tensor_map_for(
    builder: StepBuilder, view: StridedView, box: Sequence[int], windows: Sequence[WindowRange] = ()
) -> TensorMap:
    """Returns the tensor map argument that reads the view in boxes. With `use_tf32`, TMA rounds floats."""
    itemsize = view.dtype.itemsize
    axes = zip(view.shape[:-1], view.strides[:-1], strict=True)
    strides = tuple(ALIGNMENT if dims.same(size, 1) else int(stride) * itemsize for size, stride in axes)
    return TensorMap(
        view.buffer,
        view.offset * itemsize,
        writes=False,
        itemsize=itemsize,
        shape=view.shape,
        row_strides=strides,
        box=tuple(box),
        windows=tuple(windows),
        rounds_to_tf32=view.dtype == FLOAT32 and builder.target.use_tf32,
    )
