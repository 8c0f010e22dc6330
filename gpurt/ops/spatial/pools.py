"""Pooling."""

from collections.abc import Sequence
from dataclasses import replace

from gpurt import dims, dtypes, errors, prims
from gpurt.dims import Dim, Shape
from gpurt.dtypes import FLOAT32, INT32, INT64
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.ops.spatial.windows import WindowSpec, spatial_shape
from gpurt.prims import Tensor
from gpurt.prims.generic import flat_index
from gpurt.prims.pools import pool
from gpurt.prims.scatter import scatter_rows
from gpurt.prims.sliding_window import SlidingWindow


def _spatial_axes(x: Tensor) -> range:
    return range(2, 2 + len(spatial_shape(x)))


def _pool(op: str, x: Tensor, window: SlidingWindow[Dim]) -> Tensor:
    """Pools `x`. One window over the whole plane becomes a reduction, which uses more threads."""
    is_global = dims.same_shape(window.kernel, x.shape[2:]) and set(window.dilations) == {1}
    if is_global and dims.same_shape((*window.sizes, *window.pads), (*[1] * window.rank, *[0] * window.rank)):
        return prims.reduce(op, x, _spatial_axes(x))
    return pool(op, x, window)


def _in_column_major(indices: Tensor, plane: Shape) -> Tensor:
    """Converts flat row-major indices within `plane` to column-major ones."""
    result = prims.full((), 0, INT64)
    for length in reversed(plane):
        result = result * length + prims.elementwise("modulo", indices, max(length, 1))
        indices = indices / max(length, 1)
    return result


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    prims.expect(storage_order in (0, 1), f"storage_order must be 0 or 1, not {storage_order}")
    plane = spatial_shape(x)
    sliding = WindowSpec.checked(len(plane), kernel_shape, strides, dilations, pads, auto_pad)
    window = sliding.window_over(plane, ceil=bool(ceil_mode))
    found = pool("argmax", x, window)
    planes = prims.reshape(prims.iota(x.shape[0] * x.shape[1]), (*x.shape[:2], *[1] * len(plane)))
    indices = planes * dims.product(plane) + (_in_column_major(found, plane) if storage_order else found)
    return prims.cast(_pool("max", x, window), x.dtype), prims.where(found < 0, -1, indices)


@operator("MaxpoolWithMask", domain=MICROSOFT)
def maxpool_with_mask(
    x: Tensor,
    mask: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    storage_order: int = 0,  # there are no indices to order
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Max pooling in which each row of a window ends at its first 0 in the mask, whose planes repeat."""
    prims.expect_type("the input", x, FLOAT32)
    prims.expect_type("the mask", mask, INT32)
    plane = spatial_shape(x)
    prims.expect_shape("the mask", mask, (*mask.shape[:2], *plane))
    prims.expect(mask.size > 0 or x.size == 0, "the mask is empty")
    sliding = WindowSpec.checked(len(plane), kernel_shape, strides, None, pads, auto_pad)
    is_short = all(pad < size for pad, size in zip(sliding.pads, sliding.kernel * 2, strict=True))
    prims.expect(is_short, "pads must be smaller than the kernel")
    window = sliding.window_over(plane)
    planes, mask_planes = x.shape[0] * x.shape[1], mask.shape[0] * mask.shape[1]
    is_stop = prims.reshape(prims.equal(mask, 0), (mask_planes, *plane))
    if len(plane) > 1:  # as in onnxruntime, the first pixel of an image always counts
        is_stop = is_stop & (prims.reshape(prims.iota(dims.product(plane)), plane) > 0)

    starts = prims.iota(window.sizes[-1], 0, 2) * window.strides[-1] - window.pads[-1]
    taps = prims.clip(starts + prims.iota(window.kernel[-1]), 0, plane[-1] - 1)  # padding repeats an edge
    has_stopped = prims.running_sum(prims.cast(prims.gather(is_stop, taps, -1), INT32)) > 0
    if mask_planes != 1:
        has_stopped = prims.gather(has_stopped, prims.elementwise("modulo", prims.iota(planes), mask_planes))
        has_stopped = prims.reshape(has_stopped, (*x.shape[:-1], *taps.shape))
    kept = prims.where(has_stopped, dtypes.finite_limits(FLOAT32)[0], prims.gather(x, taps, -1))
    rows = prims.select(prims.reduce("max", kept, [-1]), -1, 0)
    across_rows = replace(
        window,
        kernel=(*window.kernel[:-1], 1),
        strides=(*window.strides[:-1], 1),
        pads=(*window.pads[:-1], 0),
    )
    return pool("max", rows, across_rows)


def _taps_between(window: SlidingWindow[Dim], axis: int, start: Dim, stop: Dim) -> Tensor | int:
    """Returns how many taps of each window lie from `start` to `stop` along the axis."""
    taps, stride, step = window.kernel[axis], window.strides[axis], window.dilations[axis]
    size, first = window.sizes[axis], -window.pads[axis]
    if first >= start and first + (size - 1) * stride + (taps - 1) * step < stop:
        return taps
    origins = prims.iota(size, axis, window.rank) * stride + first
    low, high = (
        prims.clip((edge + step - 1 - origins) / step, 0, taps) for edge in map(prims.sizes, (start, stop))
    )
    return high - low


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    prims.expect_type("the input", x, dtypes.FLOATS)
    plane = spatial_shape(x)
    sliding = WindowSpec.checked(len(plane), kernel_shape, strides, dilations, pads, auto_pad)
    window = sliding.window_over(plane, ceil=bool(ceil_mode))
    sums = _pool("sum", x, window)
    if count_include_pad and max(window.dilations) > 1 and window.sizes != sliding.window_over(plane).sizes:
        raise errors.NotImplemented(
            "a dilated window overhangs the padding, and ONNX and onnxruntime disagree on whether "
            "count_include_pad counts the overhang"
        )
    counts = prims.full((), 1, INT64)
    for axis, length in enumerate(plane):
        before, after = sliding.padding(axis, length)
        # What overhangs the padding never counts, as in PyTorch and onnxruntime.
        counted = (-before, length + after) if count_include_pad else (0, length)
        counts = counts * _taps_between(window, axis, *counted)
    return prims.cast(sums / prims.cast(prims.maximum(counts, 1), sums.dtype), x.dtype)


def _power(x: Tensor, exponent: float) -> Tensor:
    if exponent in (1, 2, 0.5):
        return x if exponent == 1 else x * x if exponent == 2 else prims.sqrt(x)
    return prims.elementwise("power", x, exponent)


def _abs_to_the_power(x: Tensor, order: int) -> Tensor:
    prims.expect_type("the input", x, dtypes.FLOATS)
    prims.expect(order >= 1, f"p must be at least 1, not {order}")
    return _power(abs(prims.widen(x)), order)


@operator("LpPool", since=2)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: int = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    plane = spatial_shape(x)
    sliding = WindowSpec.checked(len(plane), kernel_shape, strides, dilations, pads, auto_pad)
    sums = _pool("sum", _abs_to_the_power(x, p), sliding.window_over(plane, ceil=bool(ceil_mode)))
    return prims.cast(_power(sums, 1 / p), x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    prims.expect_type("the input", x, dtypes.FLOATS)
    return prims.cast(prims.mean(x, _spatial_axes(x)), x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return prims.cast(prims.reduce("max", x, _spatial_axes(x)), x.dtype)


@operator("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    sums = prims.reduce("sum", _abs_to_the_power(x, p), _spatial_axes(x))
    return prims.cast(_power(sums, 1 / p), x.dtype)


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    plane = spatial_shape(x)
    prims.expect_type("the indices", indices, INT64)
    prims.expect_shape("the indices", indices, x.shape)
    sliding = WindowSpec.checked(len(plane), kernel_shape, strides, None, pads)
    if output_shape is None:
        shape = (*x.shape[:2], *sliding.transposed(plane, [0] * len(plane), None).sizes)
    else:
        prims.expect_type("output_shape", output_shape, INT64)
        prims.expect_shape("output_shape", output_shape, (x.rank,))
        shape = tuple(prims.known_dims(output_shape))
        prims.expect(all(length >= 0 for length in shape), f"output_shape is {dims.show(shape)}")
    zeros = prims.full((dims.product(shape),), 0, x.dtype)
    return prims.reshape(scatter_rows(zeros, flat_index([indices], zeros.shape), x), shape)
