"""DynamicQuantizeLinear on arrays, in as few passes and numpy calls as its definition allows.

The quantized values stay in float32, and centered: the zero point is not added.
"""

import math

import numpy as np

from gpurt.dtypes import FLOAT32, NDArray
from gpurt.prims import buffers
from gpurt.prims.parallel import SMALLEST_SHARED_ARRAY, for_each_block

_STEPS = 255
_ZERO, _ONE = np.float32(0), np.float32(1)


def center_dynamically(
    x: NDArray, *, is_rectified: bool = False, overwrites: bool = False
) -> tuple[NDArray, np.float32, np.float32]:
    """Returns the centered values, the scale and the zero point.

    A backend may promise that no value is negative, or that nothing else reads `x`.
    """
    is_small = x.size < SMALLEST_SHARED_ARRAY
    lowest, highest = _range_with_zero(x, is_rectified) if is_small else _range_by_blocks(x, is_rectified)
    scale = _ONE if highest == lowest else (highest - lowest) / _STEPS
    below, above = float(abs(lowest) / scale), float(highest / scale)
    zero = 0 if math.isnan(below) else round(min(below, _STEPS))
    # The extremes tell whether anything saturates, which takes a tie in rounding, an infinity or NaN.
    saturates = not math.isfinite(below + above) or round(below) + round(above) > _STEPS
    bounds = (-zero, _STEPS - zero) if saturates else None
    centered = x if overwrites and x.ndim else buffers.empty(x.shape, FLOAT32)
    if is_small:
        _quantize(x, scale, bounds, centered)
    else:
        for_each_block(lambda index: _quantize(x[index], scale, bounds, centered[index]), x.shape)
    return centered, scale, np.float32(zero)


def _range_with_zero(x: NDArray, is_rectified: bool) -> tuple[np.float32, np.float32]:
    lowest = _ZERO if is_rectified else np.minimum.reduce(x, None, initial=_ZERO)
    return lowest, np.maximum.reduce(x, None, initial=_ZERO)


def _range_by_blocks(x: NDArray, is_rectified: bool) -> tuple[np.float32, np.float32]:
    ends: list[np.float32] = []
    for_each_block(lambda index: ends.extend(_range_with_zero(x[index], is_rectified)), x.shape)
    return _range_with_zero(np.array(ends), is_rectified)


def _quantize(x: NDArray, scale: np.float32, bounds: tuple[int, int] | None, out: NDArray) -> None:
    np.rint(np.divide(x, scale, out), out)
    if bounds is not None:
        np.minimum(np.fmax(out, bounds[0], out=out), bounds[1], out=out)
