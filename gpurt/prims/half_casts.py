"""Conversions of arrays to and from half precision.

numpy converts float16 one element at a time, with branches. A dozen vectorised passes over the bits of a
block that stays in the cache take a third of that time or less, and give the same results.
"""

from collections.abc import Callable

import numpy as np

from gpurt.dtypes import FLOAT16, FLOAT32, DType, NDArray
from gpurt.prims import buffers
from gpurt.prims.parallel import for_each_block

_FEWEST_ELEMENTS = 8192  # below this, the calls cost more than numpy's own cast
_OVERFLOWS = 65520.0  # the least magnitude that rounds to infinity
_SMALLEST_NORMAL = 2.0**-14
_EXPONENT = 0x7F800000
_DROPPED_BITS = 13  # of the mantissa


def cast_array(x: NDArray, dtype: DType) -> NDArray:
    """Returns `x.astype(dtype)`, faster between float16 and float32."""
    if x.size >= _FEWEST_ELEMENTS:
        if x.dtype == FLOAT16 and dtype == FLOAT32:
            return _map_blocks(_widen, x, dtype)
        if x.dtype == FLOAT32 and dtype == FLOAT16:
            return _map_blocks(_narrow, x, dtype)
    return x.astype(dtype)


def round_array(x: NDArray, *, precision: DType) -> NDArray:
    """Rounds a float32 array to the values of a half-precision type. The result is float32."""
    if precision == FLOAT16 and x.size >= _FEWEST_ELEMENTS:
        return _map_blocks(_round, x, FLOAT32)
    return x.astype(precision).astype(FLOAT32)


def _map_blocks(convert: Callable[[NDArray, NDArray], None], x: NDArray, dtype: DType) -> NDArray:
    result = buffers.empty(x.shape, dtype)
    for_each_block(lambda index: convert(x[index], result[index]), x.shape)
    return result


def _widen(x: NDArray, out: NDArray) -> None:
    bits = out.view(np.int32)
    bits[...] = x.view(np.int16)
    bits <<= _DROPPED_BITS
    bits &= ~0x70000000  # the copies of the sign
    out *= 2.0**112  # the difference of the exponents' biases
    if out.max() > _OVERFLOWS or out.min() < -_OVERFLOWS:  # which is how infinities and NaN come out
        out[...] = x


def _rounding_offsets(magnitudes: NDArray) -> NDArray:
    """Returns the powers of two at which float32 has the spacing that float16 has at `magnitudes`.

    Adding one to its magnitude rounds that to float16's precision, with ties to even.
    """
    offsets: NDArray = magnitudes.clip(_SMALLEST_NORMAL, _OVERFLOWS)  # `maximum` is slow with a scalar
    bits = offsets.view(np.uint32)
    bits &= _EXPONENT
    offsets *= 2.0**_DROPPED_BITS
    return offsets


def _round(x: NDArray, out: NDArray) -> None:
    if not np.abs(x, out).max() < _OVERFLOWS:
        out[...] = x.astype(FLOAT16)
        return
    offsets = _rounding_offsets(out)
    out += offsets
    out -= offsets
    bits = out.view(np.uint32)
    bits |= np.bitwise_and(x.view(np.uint32), 0x80000000, offsets.view(np.uint32))


def _narrow(x: NDArray, out: NDArray) -> None:
    sums = np.abs(x)
    if not sums.max() < _OVERFLOWS:
        out[...] = x
        return
    offsets = _rounding_offsets(sums)
    sums += offsets
    # A sum's low bits are now the mantissa. Its leading 1, or a carry, adds to the exponent.
    bits, scratch = sums.view(np.uint32), offsets.view(np.uint32)
    bits += np.right_shift(bits, _DROPPED_BITS, scratch)
    bits -= 126 << 10  # the smallest offset's exponent
    np.right_shift(x.view(np.uint32), 16, scratch)
    scratch &= 0x8000
    bits |= scratch
    out.view(np.uint16)[...] = bits
