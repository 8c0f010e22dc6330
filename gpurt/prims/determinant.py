"""Determinants and inverses of matrices."""

import numpy as np

from gpurt import dims
from gpurt.dtypes import FLOAT64, NDArray
from gpurt.prims.checks import expect, expect_type
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor


def _inverse_reference(x: NDArray) -> NDArray:
    is_singular = (np.linalg.slogdet(x).sign == 0)[..., None, None]  # for which numpy would raise
    return np.where(is_singular, np.nan, np.linalg.inv(np.where(is_singular, np.eye(x.shape[-1]), x)))


DETERMINANT = Primitive("determinant", np.linalg.det)
INVERSE = Primitive("inverse", _inverse_reference)


def determinant(x: Tensor) -> Tensor:
    """Returns the determinants of the float64 matrices in the last two axes, with partial pivoting."""
    _check_square(x)
    return apply(DETERMINANT, [x], (FLOAT64, x.shape[:-2]))


def inverse(x: Tensor) -> Tensor:
    """Returns the inverses of the float64 matrices in the last two axes. A singular one's is all NaN."""
    _check_square(x)
    return apply(INVERSE, [x], (FLOAT64, x.shape))


def _check_square(x: Tensor) -> None:
    expect_type("the input", x, FLOAT64)
    is_square = x.rank >= 2 and x.shape[-2] == x.shape[-1]
    expect(is_square, f"the input has shape {dims.show(x.shape)}, but must end in a square matrix")
