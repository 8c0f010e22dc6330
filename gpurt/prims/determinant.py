"""Determinants."""

import numpy as np

from gpurt import dims
from gpurt.dtypes import FLOAT64
from gpurt.prims.checks import expect, expect_type
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor

DETERMINANT = Primitive("determinant", np.linalg.det)


def determinant(x: Tensor) -> Tensor:
    """Returns the determinants of the float64 matrices in the last two axes, with partial pivoting."""
    expect_type("the input", x, FLOAT64)
    is_square = x.rank >= 2 and x.shape[-2] == x.shape[-1]
    expect(is_square, f"the input has shape {dims.show(x.shape)}, but must end in a square matrix")
    return apply(DETERMINANT, [x], (FLOAT64, x.shape[:-2]))
