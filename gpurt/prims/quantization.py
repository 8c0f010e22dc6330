"""Affine quantization, where `q` stands for `(q - zero) * scale`, and exact int8 matmuls and convolutions."""

import numpy as np

from gpurt import dims, dtypes
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from gpurt.prims.centered_integers import (
    backend_centers_integers,
    centered_convolve,
    centered_matmul,
    saturate_centered,
)
from gpurt.prims.checks import expect_type
from gpurt.prims.conversions import convert
from gpurt.prims.convolutions import convolve_int8
from gpurt.prims.gemm import matmul_shape
from gpurt.prims.generic import reduce
from gpurt.prims.pointwise import cast, elementwise, full, minimum
from gpurt.prims.sliding_window import SlidingWindow
from gpurt.prims.tape import known_value, record
from gpurt.prims.tensor import Primitive, Tensor
from gpurt.prims.views import broadcast, reshape, unsqueeze

INT8_TYPES = frozenset({INT8, UINT8})

_MOST_READ_ZEROS = 2**18  # every plan reads them again


def _drop_if_all_zero(zero: Tensor | None) -> Tensor | None:
    """Returns None for a constant zero point of all zeros, which symmetric quantization often spells out."""
    if zero is None or zero.constant is None or zero.size > _MOST_READ_ZEROS:
        return zero
    return zero if np.any(known_value(zero)) else None


def to_quantized(steps: Tensor, zero: Tensor | None, dtype: DType, *, saturate: bool = True) -> Tensor:
    """Quantizes values already divided by their scale. For an integer dtype, NaN becomes the lowest value."""
    is_whole = dtype not in dtypes.NARROW_FLOATS
    steps = elementwise("round", steps) if is_whole else steps
    zero = _drop_if_all_zero(zero)
    if (
        dtype in INT8_TYPES
        and steps.dtype == FLOAT32
        and steps.constant is None
        and backend_centers_integers()
    ):
        return saturate_centered(steps, zero, dtype)
    if zero is not None:
        steps = steps + convert(zero, steps.dtype)
    if is_whole:
        lowest, highest = dtypes.finite_limits(dtype)
        steps = minimum(elementwise("maximum_number", steps, lowest), highest)
    return convert(steps, dtype, saturate=saturate)


def from_quantized(values: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Dequantizes to float32."""
    steps = convert(values, FLOAT32)
    if (zero := _drop_if_all_zero(zero)) is not None:
        steps = steps - convert(zero, FLOAT32)
    return steps * convert(scale, FLOAT32)


# The zero points are scalars, and absent if `b` is constant.
INTEGER_MATMUL = Primitive("integer_matmul", None)


def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """Returns `(a - a_zero) @ (b - b_zero)` in int32, which wraps around. The operands are int8 or uint8.

    `a_zero` broadcasts to [..., M, 1], and `b_zero` to [..., 1, N]. Each has its operand's type.
    """
    expect_type("the first operand", a, INT8_TYPES)
    expect_type("the second operand", b, INT8_TYPES)
    result, zeros = [(INT32, matmul_shape(a, b))], [_drop_if_all_zero(a_zero), _drop_if_all_zero(b_zero)]
    if backend_centers_integers():
        return centered_matmul(a, b, *zeros)
    if b.constant is None and all(zero is None or dims.same(zero.size, 1) for zero in zeros):
        scalars = (None if zero is None else reshape(zero, ()) for zero in zeros)
        return record(INTEGER_MATMUL, [a, b, *scalars], result)[0]
    return _subtract_zero_points(record(INTEGER_MATMUL, [a, b, None, None], result)[0], a, b, *zeros)


def _subtract_zero_points(
    y: Tensor, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None
) -> Tensor:
    """Corrects `y = a @ b` for the zero points, using the sums of the rows of `a` and the columns of `b`."""
    if b_zero is not None:
        y = y - reduce("sum", cast(a, INT32), [-1]) * cast(b_zero, INT32)
    if a_zero is not None:
        columns = reduce("sum", cast(b, INT32), [-2])
        if b_zero is not None:
            columns = columns - cast(b_zero, INT32) * a.shape[-1]
        y = y - cast(a_zero, INT32) * columns
    return y


def integer_convolve(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    window: SlidingWindow[Dim],
    groups: int,
) -> Tensor:
    """Convolves `x - x_zero` with `weights - w_zero`, in int32. The operands are int8 or uint8.

    `x_zero` has one element, and `w_zero` one or one for each output. As in `integer_matmul`, they are
    subtracted afterwards. The padding holds `x_zero`, so that the same correction serves every pixel.
    """
    x_zero, w_zero = _drop_if_all_zero(x_zero), _drop_if_all_zero(w_zero)
    if backend_centers_integers():
        return centered_convolve(x, weights, x_zero, w_zero, window, groups)
    padding = None if x_zero is None else reshape(x_zero, ())
    outputs, ones = weights.shape[0], (1,) * window.rank

    def convolve_centered_x(filters: Tensor) -> Tensor:
        sums = convolve_int8(x, filters, padding, window, groups)
        if padding is None:
            return sums
        totals = reduce("sum", cast(filters, INT32), range(1, filters.rank))
        return sums - cast(padding, INT32) * reshape(totals, (filters.shape[0], *ones))

    y = convolve_centered_x(weights)
    if w_zero is None:
        return y
    window_sums = convolve_centered_x(full((groups, *weights.shape[1:]), 1, weights.dtype))
    if groups > 1:
        images, _, *plane = y.shape
        repeated = broadcast(unsqueeze(window_sums, 2), (images, groups, outputs // groups, *plane))
        window_sums = reshape(repeated, y.shape)
    return y - window_sums * reshape(cast(w_zero, INT32), (w_zero.size, *ones))
