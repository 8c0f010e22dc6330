"""Pooling: sum, max and argmax over a sliding window. Padding takes no part in them."""

import math
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dims import Dim, ceil_div
from gpurt.dtypes import INT64, DType, NDArray
from gpurt.prims import buffers
from gpurt.prims.cache_blocking import Index
from gpurt.prims.checks import expect_type
from gpurt.prims.parallel import for_each_block
from gpurt.prims.sliding_window import SlidingWindow, pad_for_windows, window_view
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor

_MOST_LOOPED_TAPS = 16  # beyond this, one reduction beats a numpy call for each tap
_MOST_PADDING = 4  # a padded plane over the plane


def _result_type(op: str, dtype: DType) -> DType:
    return {"sum": dtypes.widened(dtype), "max": dtype, "argmax": INT64}[op]


def _windows_along_axis(x: NDArray, window: SlidingWindow[int], axis: int, fill: float) -> NDArray:
    """Returns the windows along one axis, as [taps, *x.shape] with the output's size on that axis."""
    x, length = np.moveaxis(x, 2 + axis, -1), x.shape[2 + axis]
    line: SlidingWindow[int] = SlidingWindow(*(field[axis : axis + 1] for field in vars(window).values()))
    if line.kernel[0] <= length:
        taps = window_view(pad_for_windows(x, line, fill), line, line.sizes)
    else:
        # Mostly padding, so each element is a tap instead, of the windows that reach it.
        reached = np.arange(length)[:, None] + line.pads[0] - np.arange(line.sizes[0]) * line.strides[0]
        tap, miss = np.divmod(reached, line.dilations[0])
        taps = np.where((tap >= 0) & (tap < line.kernel[0]) & (miss == 0), x[..., None], x.dtype.type(fill))
    return np.moveaxis(taps, (-2, -1), (0, 3 + axis))


def _reduce_windows(x: NDArray, window: SlidingWindow[int], combine: np.ufunc, start: float) -> NDArray:
    """Reduces each window with `combine`, one axis at a time, so the work grows with the sum of its sides."""
    span = window.input_span(window.sizes)
    if max(window.kernel) > _MOST_LOOPED_TAPS or math.prod(span) > _MOST_PADDING * math.prod(x.shape[2:]):
        for axis in range(window.rank):
            x = combine.reduce(_windows_along_axis(x, window, axis, start), 0, initial=start)
        return x
    result = buffers.empty((*x.shape[:2], *window.sizes), x.dtype)

    def compute(index: Index) -> None:
        result[index] = _reduce_planes(pad_for_windows(x[index], window, start), window, combine)

    for_each_block(compute, x.shape[:2], ceil_div(math.prod(span), 2))  # it has few temporaries
    return result


def _reduce_planes(x: NDArray, window: SlidingWindow[int], combine: np.ufunc) -> NDArray:
    """Reduces the windows of a padded block of image planes.

    numpy is fast only along contiguous memory, so a tap is a shift of the whole flattened block. That reduces
    a window at every position. Those that run off their row, or lie between strides, are dropped.
    """
    axes = zip(window.kernel, window.dilations, window.strides, window.sizes, strict=True)
    for axis, (taps, dilation, stride, size) in enumerate(axes, x.ndim - window.rank):
        if taps > 1:
            flat, shift = x.reshape(-1), dilation * math.prod(x.shape[axis + 1 :])
            x = np.empty(x.shape, x.dtype)
            count = flat.size - (taps - 1) * shift
            reduced = combine(flat[:count], flat[shift : shift + count], out=x.reshape(-1)[:count])
            for tap in range(2, taps):
                combine(reduced, flat[tap * shift :][:count], out=reduced)
        x = x[*[slice(None)] * axis, : size * stride : stride]
    return x


def _argmax_windows(x: NDArray, window: SlidingWindow[int]) -> NDArray:
    """Returns the flat index of each window's maximum. The last axis goes first, so earlier rows win ties."""
    indices = np.broadcast_to(np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:]), x.shape)
    lowest = dtypes.limits(x.dtype)[0]
    for axis in reversed(range(window.rank)):
        values = _windows_along_axis(x, window, axis, lowest)
        candidates = _windows_along_axis(indices, window, axis, -1)
        x = values.max(0, initial=lowest)
        indices = np.full(x.shape, -1)
        for value, candidate in zip(values[::-1], candidates[::-1], strict=True):
            np.copyto(indices, candidate, where=((value == x) | (value != value)) & (candidate >= 0))
    return indices


def _pool_reference(x: NDArray, *, op: str, **geometry: Any) -> NDArray:
    window: SlidingWindow[int] = SlidingWindow(**geometry)
    dtype = _result_type(op, x.dtype)
    if 0 in window.sizes:
        return np.empty((*x.shape[:2], *window.sizes), dtype)
    x = x.astype(dtypes.widened(x.dtype), copy=False)
    if op == "sum":
        return _reduce_windows(x, window, np.add, 0)
    if op == "max":
        return _reduce_windows(x, window, np.maximum, dtypes.limits(x.dtype)[0]).astype(dtype, copy=False)
    return _argmax_windows(x, window)


POOL = Primitive("pool", _pool_reference)


def pool(op: str, x: Tensor, window: SlidingWindow[Dim]) -> Tensor:
    """Pools `x` with `op`: sum, max or argmax. Sums of half precision are float32, and NaN is the largest.

    argmax is the flat index of the first maximum in its image's plane, or -1 for a window of padding alone.
    """
    expect_type("the input", x, dtypes.FLOATS if op == "sum" else dtypes.NUMBERS)
    return apply(POOL, [x], (_result_type(op, x.dtype), (*x.shape[:2], *window.sizes)), op=op, **vars(window))
