"""Convolution and its transpose, in any number of dimensions."""

from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32, FLOAT64, INT32, NDArray
from gpurt.prims.blocked_convolution import im2col_convolve
from gpurt.prims.checks import common_type, expect_type
from gpurt.prims.col2im import col2im_convolve_transpose
from gpurt.prims.pointwise import cast, widen
from gpurt.prims.sliding_window import SlidingWindow
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor

_BLAS_TYPES = (FLOAT32, FLOAT64)


def _convolve_reference(
    x: NDArray,
    weights: NDArray,
    bias: NDArray | None,
    padding: NDArray | None = None,
    *,
    widens: bool = False,
    **attributes: Any,
) -> NDArray:
    """Convolves arrays. With `widens`, set only by backends, the bias and the result are float32."""
    if x.dtype in dtypes.INTEGERS:
        return _convolve_int8_reference(x, weights, 0 if padding is None else int(padding), **attributes)
    if x.dtype in _BLAS_TYPES:
        return _convolve_with_blas(x, weights, bias, **attributes)
    operands: list[Any] = [None if each is None else each.astype(FLOAT32) for each in (x, weights, bias)]
    return _convolve_with_blas(*operands, **attributes).astype(FLOAT32 if widens else x.dtype)


def _convolve_int8_reference(x: NDArray, weights: NDArray, padding: int, **attributes: Any) -> NDArray:
    """Convolves 8-bit arrays exactly. BLAS has no integers, so it uses floats too wide for a sum to round."""
    filters, k_axes = weights.astype(FLOAT32), tuple(range(1, weights.ndim))
    is_small = 255 * np.abs(filters).sum(k_axes).max(initial=0) < 2**24
    filters = filters if is_small else filters.astype(FLOAT64)
    centered = np.subtract(x, padding, dtype=filters.dtype)
    sums = _convolve_with_blas(centered, filters, padding * filters.sum(k_axes), **attributes)
    return (sums if is_small else sums.astype(np.int64)).astype(INT32)


def _convolve_with_blas(
    x: NDArray, weights: NDArray, bias: NDArray | None, *, groups: int, transposed: bool, **geometry: Any
) -> NDArray:
    shape = (len(x), weights.shape[1] * groups if transposed else len(weights), *geometry["sizes"])
    if 0 in (x.size, weights.size, *shape):
        return np.full(shape, 0 if bias is None else bias.reshape(-1, *[1] * (x.ndim - 2)), x.dtype)
    function = col2im_convolve_transpose if transposed else im2col_convolve
    return function(x, weights, bias, groups, **geometry)


def _convolve_in_float32(
    x: Tensor, weights: Tensor, bias: Tensor | None, widens: bool = False, **attributes: Any
) -> Tensor:
    sums = _apply_convolve(widen(x), widen(weights), None if bias is None else widen(bias), **attributes)
    return sums if widens else cast(sums, x.dtype)


CONVOLVE = Primitive("convolve", _convolve_reference, decomposition=_convolve_in_float32)


def _apply_convolve(x: Tensor, weights: Tensor, bias: Tensor | None, **attributes: Any) -> Tensor:
    outputs = weights.shape[1] * attributes["groups"] if attributes["transposed"] else weights.shape[0]
    result = (x.dtype, (x.shape[0], outputs, *attributes["sizes"]))
    return apply(CONVOLVE, [x, weights, bias], result, **attributes)


def convolve(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: SlidingWindow[Dim],
    *,
    groups: int = 1,
    transposed: bool = False,
) -> Tensor:
    """Traces a float convolution, or its transpose. Operands are as in ONNX, with shapes already checked.

    Half precision sums in float32.
    """
    expect_type("the input", x, dtypes.FLOATS)
    dtype = common_type([x, weights])
    if bias is not None:
        expect_type("the bias", bias, dtype)
    return _apply_convolve(x, weights, bias, groups=groups, transposed=transposed, **vars(window))


def convolve_int8(
    x: Tensor, weights: Tensor, padding: Tensor | None, window: SlidingWindow[Dim], groups: int
) -> Tensor:
    """Convolves int8 or uint8 operands into int32, which wraps around. `padding` is the value to pad with."""
    for operand in (x, weights):
        expect_type("an integer operand", operand, dtypes.INT8, dtypes.UINT8)
    result = (INT32, (x.shape[0], weights.shape[0], *window.sizes))
    return apply(
        CONVOLVE, [x, weights, None, padding], result, groups=groups, transposed=False, **vars(window)
    )
