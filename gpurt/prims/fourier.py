"""The discrete Fourier transform. A complex tensor has a last axis of two: the real and imaginary parts."""

import math
from typing import Any

import numpy as np

from gpurt import dims
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32, FLOAT64, NDArray
from gpurt.prims.checks import expect_type
from gpurt.prims.gemm import matmul
from gpurt.prims.generic import concat, iota
from gpurt.prims.pointwise import cast, elementwise, full, minimum, where
from gpurt.prims.tape import apply, literal
from gpurt.prims.tensor import Primitive, Tensor
from gpurt.prims.views import flip, narrow, reshape

_LONGEST_BY_MATRIX = 64  # beyond it, GPUs with little float64 are faster by Bluestein's algorithm


def conjugate(x: Tensor) -> Tensor:
    return x * literal([1, -1], x.dtype)


def _complex_multiply(a: Tensor, b: Tensor) -> Tensor:
    return a * narrow(b, -1, 0, 1) - conjugate(flip(a, -1)) * narrow(b, -1, 1, 1)


def crop_or_zero_pad(x: Tensor, axis: int, length: Dim) -> Tensor:
    missing = length - x.shape[axis]
    if missing <= 0:
        return narrow(x, axis, 0, length)
    shape = list(x.shape)
    shape[axis] = missing
    return concat([x, full(tuple(shape), 0, x.dtype)], axis)


def _fourier_reference(x: NDArray, *, inverse: bool) -> Any:
    numbers = np.ascontiguousarray(x).view(np.result_type(x.dtype, np.complex64))
    return np.ascontiguousarray((np.fft.ifft if inverse else np.fft.fft)(numbers, axis=-2)).view(x.dtype)


def _chirp(positions: Tensor, length: Dim) -> Tensor:
    """Returns exp(i pi k^2 / length) at `positions`. The angle is reduced as an integer, to stay exact."""
    angles = cast(elementwise("remainder", positions * positions, 2 * length), FLOAT64) * math.pi / length
    return where(literal([True, False]), elementwise("cos", angles), elementwise("sin", angles))


def _bluestein(x: Tensor) -> Tensor:
    """Computes a DFT of any length by Bluestein's algorithm, as a convolution of a power-of-two length.

    It rounds three transforms and three multiplications, so it works in float64.
    """
    length = x.shape[-2]
    size = dims.next_power_of_two(2 * dims.upper_bound(length) - 1)
    positions = iota(size, 0, 2)
    chirp = _chirp(minimum(positions, size - positions), length)
    twist = conjugate(narrow(chirp, 0, 0, length))
    twisted = crop_or_zero_pad(_complex_multiply(cast(x, FLOAT64), twist), -2, size)
    convolved = fourier(_complex_multiply(fourier(twisted), fourier(chirp)), inverse=True)
    return cast(_complex_multiply(narrow(convolved, -2, 0, length), twist), x.dtype)


def _by_matrix(x: Tensor, length: int) -> Tensor:
    """Computes a short DFT as one float64 matmul. A bin that has to be real comes out exactly real."""
    steps = np.outer(np.arange(length), np.arange(length)) % length
    angles = steps * math.tau / length
    cos, sin = np.cos(angles), np.where(2 * steps % length == 0, 0, np.sin(angles))
    matrix = np.stack([np.stack([cos, -sin], -1), np.stack([sin, cos], -1)], 1)
    rows = reshape(cast(x, FLOAT64), (*x.shape[:-2], 2 * length))
    return reshape(cast(matmul(rows, literal(matrix.reshape(2 * length, -1))), x.dtype), x.shape)


def _decompose_fourier(x: Tensor, *, inverse: bool) -> Tensor:
    length = x.shape[-2]
    if inverse:  # exchanging the real and imaginary parts turns the transform's direction round
        return flip(fourier(flip(x, -1)), -1) / length
    return (
        _by_matrix(x, length) if isinstance(length, int) and length <= _LONGEST_BY_MATRIX else _bluestein(x)
    )


FOURIER = Primitive("fourier", _fourier_reference, decomposition=_decompose_fourier)


def fourier(x: Tensor, *, inverse: bool = False) -> Tensor:
    """Returns the DFT of [..., length, 2], for a length of 1 or more. The inverse divides by the length."""
    expect_type("the input", x, FLOAT32, FLOAT64)
    return x if x.shape[-2] == 1 else apply(FOURIER, [x], (x.dtype, x.shape), inverse=inverse)
