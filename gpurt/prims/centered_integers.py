"""Exact 8-bit arithmetic for a backend that multiplies in float32, as BLAS does.

A quantized value minus its zero point is *centered*. Products of centered operands need no correction
afterwards, and zero padding is right for them. They are exact while no partial sum passes 2^24.

An integer tensor that was computed in float32 is traced as a cast marked `exact`. Readers that want float32
look through it, so that between two layers no integer array is made.
"""

import weakref
from collections.abc import Callable

from gpurt import dims, dtypes
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, DType, NDArray
from gpurt.prims.convolutions import convolve
from gpurt.prims.core import CAST
from gpurt.prims.dynamic_quantization import center_dynamically
from gpurt.prims.gemm import matmul
from gpurt.prims.pointwise import cast, elementwise, minimum, scalar
from gpurt.prims.sliding_window import SlidingWindow
from gpurt.prims.tape import current_tape, known_value, record
from gpurt.prims.tensor import LazyConstant, Node, Primitive, Tensor
from gpurt.prims.views import narrow, reshape, swap_axes, unreshaped

FLOAT32_WHOLE = 2**24  # float32 holds every integer up to this
_SPAN = 255  # of 8-bit values, whatever their zero point
_MOST_PIECES = 64  # of K; a longer sum runs in float64

# Every plan asks again, and the answer reads all the weights. By stored weight, then by the constant's key.
_piece_lengths: weakref.WeakKeyDictionary[LazyConstant, dict[bytes, int | None]] = weakref.WeakKeyDictionary()


CENTER_DYNAMICALLY = Primitive("center_dynamically", center_dynamically)


def backend_centers_integers() -> bool:
    """Whether the backend being traced for computes this way, rather than in integer kernels."""
    return current_tape().declines(Node(CENTER_DYNAMICALLY, (), {}, "")) is None


def _exact_cast(whole: Tensor, dtype: DType) -> Tensor:
    """Casts float32 values that are all whole, and within the range of the integer `dtype`."""
    if whole.constant is not None:
        return cast(whole, dtype)
    return record(CAST, [whole], [(dtype, whole.shape)], dtype=dtype, exact=True)[0]


def before_exact_cast(x: Tensor) -> Tensor | None:
    """Returns an integer tensor's values in float32, if they were computed that way."""
    casting = x.made_by(CAST)
    return casting[0] if casting and casting[1].get("exact") else None


def _in_float32(x: Tensor) -> Tensor:
    whole = before_exact_cast(unreshaped(x))
    return cast(x, FLOAT32) if whole is None else reshape(whole, x.shape)


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the three outputs of DynamicQuantizeLinear."""
    results = [(FLOAT32, x.shape), (FLOAT32, ()), (FLOAT32, ())]
    centered, scale, zero = record(CENTER_DYNAMICALLY, [x], results)
    return _exact_cast(centered + zero, UINT8), scale, _exact_cast(zero, UINT8)


def saturate_centered(rounded: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Adds the zero point to whole float32 values, and saturates them to `dtype`. NaN becomes the lowest."""
    lowest, highest = dtypes.finite_limits(dtype)
    offset = scalar(0, FLOAT32) if zero is None else _in_float32(zero)
    centered = minimum(elementwise("maximum_number", rounded, lowest - offset), highest - offset)
    return _exact_cast(centered + offset, dtype)  # an offset of 0 turns -0 into 0


def _centered(values: Tensor, zero: Tensor | None) -> Tensor:
    """Returns `values - zero` in float32, which quantization may have computed already."""
    offset = scalar(0, FLOAT32) if zero is None else _in_float32(zero)
    whole = before_exact_cast(values)
    if whole is not None and whole.node is not None and whole.node.attributes.get("op") == "add":
        centered, added = whole.node.operands
        if _is_same_scalar(added, offset):
            return centered
    return _in_float32(values) if zero is None else _in_float32(values) - offset


def _is_same_scalar(a: Tensor, b: Tensor) -> bool:
    if not (dims.same(a.size, 1) and dims.same(b.size, 1)):
        return False
    if a.constant is not None and b.constant is not None:
        return bool(known_value(a).item() == known_value(b).item())
    return unreshaped(a) is unreshaped(b)


def centered_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """Returns `(a - a_zero) @ (b - b_zero)` in int32, which wraps around."""
    left, right = _centered(a, a_zero), _centered(b, b_zero)
    by_column = swap_axes(right) if right.constant is not None else None
    length = _piece_length(a.shape[-1], _largest(a, a_zero) * _largest(b, b_zero), by_column, taps=1)

    def multiply(start: Dim, count: Dim, dtype: DType) -> Tensor:
        rows, columns = narrow(left, -1, start, count), narrow(right, -2, start, count)
        return matmul(cast(rows, dtype), cast(columns, dtype))

    return _sum_pieces(multiply, a.shape[-1], length)


def centered_convolve(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    window: SlidingWindow[Dim],
    groups: int,
) -> Tensor:
    """Convolves `x - x_zero` with `weights - w_zero`, in int32. K is split between a group's channels."""
    x_zero = None if x_zero is None else reshape(x_zero, ())
    w_zero = None if w_zero is None else reshape(w_zero, (w_zero.size, *[1] * (weights.rank - 1)))
    image, filters = _centered(x, x_zero), _centered(weights, w_zero)
    (images, _, *plane), channels, taps = x.shape, weights.shape[1], dims.product(window.kernel)
    is_constant = filters.constant is not None
    by_output = reshape(filters, (weights.shape[0], channels * taps)) if is_constant else None
    length = _piece_length(channels, _largest(x, x_zero) * _largest(weights, w_zero), by_output, taps)

    def multiply(start: Dim, count: Dim, dtype: DType) -> Tensor:
        part = narrow(reshape(image, (images, groups, channels, *plane)), 2, start, count)
        part = cast(reshape(part, (images, groups * count, *plane)), dtype)
        return convolve(part, cast(narrow(filters, 1, start, count), dtype), None, window, groups=groups)

    return _sum_pieces(multiply, channels, length)


def _largest(values: Tensor, zero: Tensor | None) -> int:
    """Returns the largest magnitude that a centered value can have."""
    return 128 if values.dtype == INT8 and zero is None else _SPAN


def _sum_pieces(multiply: Callable[[Dim, Dim, DType], Tensor], count: Dim, length: Dim | None) -> Tensor:
    """Sums `multiply(start, count, dtype)` in int32 over pieces of this length, or with none, in float64."""
    if length is None:
        return cast(cast(multiply(0, count, FLOAT64), INT64), INT32)
    if dims.same(length, count):
        return _exact_cast(multiply(0, count, FLOAT32), INT32)
    pieces = (multiply(at, min(length, count - at), FLOAT32) for at in range(0, count, length))
    first, *others = (_exact_cast(piece, INT32) for piece in pieces)
    return sum(others, first)


def _piece_length(count: Dim, largest_product: int, weights: Tensor | None, taps: Dim) -> Dim | None:
    """Returns how many of `count` channels of `taps` products each a float32 sum can take, or None.

    `weights`, if constant, are centered, with K last. Their values allow far longer sums than their type.
    """
    longest = FLOAT32_WHOLE // (largest_product * max(dims.upper_bound(taps), 1))
    if dims.upper_bound(count) <= longest:
        return count
    if not isinstance(count, int):
        return None
    if weights is None or weights.constant is None:
        fits = longest * _MOST_PIECES >= count
        return dims.ceil_div(count, dims.ceil_div(count, longest)) if fits else None
    known = _piece_lengths.setdefault(_stored_source(weights.constant), {})
    if weights.constant.key not in known:
        known[weights.constant.key] = _longest_exact_piece(known_value(weights).reshape(-1, count, int(taps)))
    return known[weights.constant.key]


def _stored_source(constant: LazyConstant) -> LazyConstant:
    """Returns the stored weight or literal that a constant's first operands lead back to."""
    while constant.inputs and (source := constant.inputs[0]) is not None and source.constant is not None:
        constant = source.constant
    return constant


def _longest_exact_piece(weights: NDArray) -> int | None:
    """Returns the length of the fewest equal pieces of channels over which these weights sum exactly.

    They are [outputs, channels, taps]. The other operand lies in a range of 255 that includes 0, so no
    partial sum passes 255 times the larger of the positive weights' total and the negative ones'.
    """
    count = weights.shape[1]
    for pieces in range(1, min(count, _MOST_PIECES) + 1):
        length = dims.ceil_div(count, pieces)
        parts = (weights[:, start : start + length] for start in range(0, count, length))
        twice_larger = (abs(part).sum((1, 2), FLOAT64) + abs(part.sum((1, 2), FLOAT64)) for part in parts)
        if all(_SPAN * each.max(initial=0) <= 2 * FLOAT32_WHOLE for each in twice_larger):
            return length
    return None
