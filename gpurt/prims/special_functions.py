"""erf, GELU and sigmoid on numpy arrays. They work in place on one or two temporaries.

numpy has no erf, and its exp takes half the time of its tanh, so GELU is computed as a logistic function.
"""

import math
from typing import Any

import numpy as np

from gpurt.dtypes import FLOAT64, NDArray

GELU_CUBIC = 0.044715  # in the approximation by tanh

# erf(x) = tanh(x * P(x * x)), highest power first: a minimax fit on [-4, 4], relative error 2.1e-7.
# Further out P only grows, and tanh has reached 1.
_ERF = (
    5.42157619e-09, 2.7576789e-08, -4.79461211e-06, 8.45966157e-05,
    -0.000614838314, -0.00019528809, 0.102769864, 1.12837925,
)  # fmt: skip
_ERF_TERMS = [np.array(term, np.float32) for term in _ERF]
# (1 + tanh(u)) / 2 = 1 / (1 + exp(-2 * u)), and GELU takes erf at x / sqrt(2).
_GELU_TERMS = [
    np.array(-math.sqrt(2) * term / 2**power, np.float32) for power, term in enumerate(reversed(_ERF))
][::-1]
_GELU_TANH_TERMS = [-2 * math.sqrt(2 / math.pi) * term for term in (GELU_CUBIC, 1)]

_exact_erf = np.vectorize(math.erf, otypes=[FLOAT64])
_exact_erfc = np.vectorize(math.erfc, otypes=[FLOAT64])


def _odd_polynomial(x: NDArray, terms: list[Any]) -> Any:
    """Evaluates `x * P(x * x)` by Horner's rule. `terms` are P's coefficients, highest power first."""
    square = np.square(x)
    total = square * terms[0]
    for term in terms[1:-1]:
        total += term
        total *= square
    total += terms[-1]
    total *= x
    return total


def _over_one_plus_exp(numerator: NDArray | float, exponent: Any) -> Any:
    """Returns `numerator / (1 + exp(exponent))`, and overwrites `exponent`."""
    scratch = np.asarray(exponent)  # arithmetic on 0-d arrays gives scalars
    np.exp(scratch, scratch)
    scratch += 1
    return np.divide(numerator, scratch, scratch)


def erf(x: NDArray) -> Any:
    return _exact_erf(x) if x.dtype == FLOAT64 else np.tanh(_odd_polynomial(x, _ERF_TERMS))


def sigmoid(x: NDArray) -> Any:
    return _over_one_plus_exp(1, -x)


def gelu(x: NDArray) -> Any:
    if x.dtype == FLOAT64:
        return 0.5 * x * _exact_erfc(x * -math.sqrt(0.5))
    return _over_one_plus_exp(x, _odd_polynomial(x, _GELU_TERMS))


def gelu_tanh(x: NDArray) -> Any:
    return _over_one_plus_exp(x, _odd_polynomial(x, _GELU_TANH_TERMS))
