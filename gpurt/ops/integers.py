"""Integer formulas that stay exact where the obvious one would overflow, or round through float64."""

from collections.abc import Sequence

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import FLOAT64, INT64, UINT64, DType
from gpurt.prims import Tensor
from gpurt.prims.tensor import Operand


def widest(dtype: DType) -> DType:
    """Returns the 64-bit integer dtype that holds every value of `dtype`."""
    return dtype if dtype == UINT64 else INT64


def wrapped_literal(value: int, dtype: DType) -> Tensor:
    """Returns `value` as a constant of an integer dtype, wrapping around if it does not fit."""
    return p.literal(np.array(value % 2**64, UINT64).astype(dtype))


def divmod_of_sum(quotients: Tensor, remainders: Tensor, count: Operand) -> tuple[Tensor, Tensor]:
    """Returns `divmod(total, count)` for a total that may overflow, from its terms' summed `divmod` parts."""
    rest = p.elementwise("modulo", remainders, count)
    return quotients + (remainders - rest) / count, rest


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Returns the exact mean of integers, rounded toward zero. The mean of nothing is 0."""
    count = max(dims.product(x.shape[axis] for axis in axes), 1)
    x = p.cast(x, widest(x.dtype))
    parts = (p.reduce("sum", p.elementwise(op, x, count), axes) for op in ("divide", "remainder"))
    whole, rest = divmod_of_sum(next(parts), next(parts), count)
    return p.where((whole < 0) & (rest > 0), whole + 1, whole)


def l2_norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Returns the L2 norm of integers as uint64, rounded down: a float64 estimate, corrected twice."""
    x = p.cast(abs(p.cast(x, widest(x.dtype))), UINT64)
    squares = [p.reduce("sum", part, axes) for part in _square_in_parts(x)]

    def excess_over(root: Tensor) -> Tensor:
        """Returns the sum of squares minus `root` squared, exactly where that is small."""
        high, middle, low = (
            total - part for total, part in zip(squares, _square_in_parts(root), strict=True)
        )
        rough = p.cast(p.cast(high, INT64), FLOAT64) * 2.0**64 + middle
        return p.where(abs(rough) < 2.0**62, p.cast(p.cast(low, INT64), FLOAT64), rough)

    estimate = p.sqrt(p.cast(squares[0], FLOAT64) * 2.0**64 + squares[1])
    root = p.cast(p.minimum(estimate, np.nextafter(2.0**64, 0)), UINT64)
    step = p.elementwise("round", excess_over(root) / p.maximum(2 * estimate, 1))
    root = root + p.cast(p.cast(step, INT64), UINT64)
    return p.where(excess_over(root) < 0, root - 1, root)


def _square_in_parts(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Squares uint64 values as: the high half's square, the rest in float64, and the low 64 bits."""
    high, low = p.elementwise("shift_right", x, 32), p.cast(x & 0xFFFFFFFF, FLOAT64)
    return high * high, (p.cast(high, FLOAT64) * 2.0**33 + low) * low, x * x


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """Raises integers to an integer or float power, in int64, rounded toward zero."""
    base = p.cast(base, INT64)
    if exponent.dtype in dtypes.INTEGERS:
        return p.elementwise("power", base, p.cast(exponent, INT64))
    exponent = p.cast(exponent, FLOAT64)
    is_whole = p.equal(exponent, p.elementwise("floor", exponent)) & (abs(exponent) < 2.0**63)
    exact = p.elementwise("power", base, p.cast(p.where(is_whole, exponent, 0), INT64))
    real = p.elementwise("power", p.cast(base, FLOAT64), exponent)
    # A GPU's power may fall just short of a whole result, which the cast would turn into the one below.
    nearest = p.elementwise("round", real)
    real = p.where(abs(real - nearest) <= abs(nearest) * 2**-50, nearest, real)
    return p.where(is_whole, exact, p.cast(real, INT64))
