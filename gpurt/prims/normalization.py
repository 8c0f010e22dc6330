"""Fused primitives over the last axis: norms and softmax."""

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.prims.checks import expect_type
from gpurt.prims.generic import mean, reduce
from gpurt.prims.normalization_reference import normalize_array, softmax_array
from gpurt.prims.pointwise import cast, elementwise, equal, exp, sqrt, where, widen
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor


def inverse_deviation(x: Tensor, *, epsilon: float, center: bool) -> Tensor:
    """Returns each row's `1 / sqrt(variance + epsilon)`, or its inverse RMS without `center`."""
    x = widen(x) - mean(x, [-1]) if center else widen(x)
    return 1 / sqrt(mean(x * x, [-1]) + epsilon)


def _decompose_normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, epsilon: float, center: bool, dtype: DType
) -> Tensor:
    y = widen(x) - mean(x, [-1]) if center else widen(x)
    y = y * inverse_deviation(y, epsilon=epsilon, center=False)
    y = y if weight is None else y * cast(weight, y.dtype)
    return cast(y if bias is None else y + cast(bias, y.dtype), dtype)


def _decompose_softmax(x: Tensor, *, dtype: DType) -> Tensor:
    weights = exp(widen(x) - reduce("max", x, [-1]))
    return cast(weights / reduce("sum", weights, [-1]), dtype)


def _decompose_log_softmax(x: Tensor, *, dtype: DType) -> Tensor:
    shifted = widen(x) - reduce("max", x, [-1])
    # The peak's own 1 is kept out of the sum, where it would swallow the small terms.
    is_peak = equal(shifted, 0)
    others = reduce("sum", where(is_peak, 0, exp(shifted)), [-1])
    ties = reduce("sum", cast(is_peak, shifted.dtype), [-1]) - 1
    return cast(shifted - elementwise("log1p", others + ties), dtype)


NORMALIZE = Primitive("normalize", normalize_array, decomposition=_decompose_normalize)
SOFTMAX = Primitive("softmax", softmax_array, decomposition=_decompose_softmax)
LOG_SOFTMAX = Primitive("log_softmax", None, decomposition=_decompose_log_softmax)


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, epsilon: float, center: bool, dtype: DType
) -> Tensor:
    """Applies layer norm, or RMS norm without `center`, over the last axis, in float32 or wider."""
    expect_type("the input", x, dtypes.FLOATS)
    return apply(NORMALIZE, [x, weight, bias], (dtype, x.shape), epsilon=epsilon, center=center, dtype=dtype)


def softmax(x: Tensor) -> Tensor:
    expect_type("the input", x, dtypes.FLOATS)
    return apply(SOFTMAX, [x], (x.dtype, x.shape), dtype=x.dtype)


def log_softmax(x: Tensor) -> Tensor:
    expect_type("the input", x, dtypes.FLOATS)
    if x.constant is not None:  # only its decomposition can be folded
        return _decompose_log_softmax(x, dtype=x.dtype)
    return apply(LOG_SOFTMAX, [x], (x.dtype, x.shape), dtype=x.dtype)
