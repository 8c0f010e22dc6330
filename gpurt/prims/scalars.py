"""The elementwise scalar operations, each as a numpy function, a CUDA expression and a function of sizes."""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpurt.dims import Dim
from gpurt.dtypes import ARITHMETIC, BOOL, FLOATS, INTEGERS, NUMBERS, STRING, DType, NDArray
from gpurt.prims import special_functions


@dataclass(frozen=True)
class ScalarOp:
    """One elementwise operation. Half-precision operands reach `reference` and `cuda` as float32."""

    reference: Callable[..., Any]
    cuda: str  # an expression over {0}, {1}, ...; `scalar::` is kernels/elementwise/scalar.cuh
    types: Collection[DType] = FLOATS
    symbolic: Callable[..., Dim] | None = None
    returns_bool: bool = False


def _divide(a: NDArray, b: NDArray) -> Any:
    """Divides as C does: integers round toward zero."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _divide_dims_toward_zero(a: Dim, b: Dim) -> Dim:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _power(base: NDArray, exponent: NDArray) -> Any:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    # A negative power of an integer truncates to 0, except for bases of 1 and -1.
    negative = exponent < 0
    return np.where(
        negative & (abs(base) != 1), 0, np.power(base, np.where(negative, exponent & 1, exponent))
    )


def _binade(x: NDArray) -> Any:
    """Returns the power of two at or below `abs(x)`, or `abs(x)` itself for zero, infinity and NaN."""
    return np.where((x != 0) & np.isfinite(x), np.ldexp(x.dtype.type(0.5), np.frexp(x)[1]), abs(x))


_BITS = INTEGERS | {BOOL}

SCALARS: dict[str, ScalarOp] = {
    "add": ScalarOp(np.add, "{0} + {1}", NUMBERS, operator.add),
    "subtract": ScalarOp(np.subtract, "{0} - {1}", NUMBERS, operator.sub),
    "multiply": ScalarOp(np.multiply, "{0} * {1}", NUMBERS, operator.mul),
    "divide": ScalarOp(_divide, "{0} / {1}", NUMBERS, _divide_dims_toward_zero),  # integers round toward zero
    "modulo": ScalarOp(np.mod, "scalar::modulo({0}, {1})", NUMBERS, operator.mod),  # the divisor's sign
    "remainder": ScalarOp(np.fmod, "scalar::remainder({0}, {1})", NUMBERS),  # the dividend's sign
    "power": ScalarOp(_power, "scalar::power({0}, {1})", NUMBERS),
    "maximum": ScalarOp(np.maximum, "scalar::maximum({0}, {1})", ARITHMETIC, max),
    "minimum": ScalarOp(np.minimum, "scalar::minimum({0}, {1})", ARITHMETIC, min),
    "maximum_number": ScalarOp(np.fmax, "fmax({0}, {1})"),  # a NaN loses
    "negate": ScalarOp(np.negative, "-{0}", NUMBERS, operator.neg),
    "abs": ScalarOp(np.abs, "scalar::absolute({0})", NUMBERS, abs),
    "sign": ScalarOp(np.sign, "scalar::sign({0})", NUMBERS),
    "equal": ScalarOp(np.equal, "{0} == {1}", ARITHMETIC | {STRING}, operator.eq, returns_bool=True),
    "less": ScalarOp(np.less, "{0} < {1}", NUMBERS, operator.lt, returns_bool=True),
    "less_equal": ScalarOp(np.less_equal, "{0} <= {1}", NUMBERS, operator.le, returns_bool=True),
    "and": ScalarOp(np.bitwise_and, "{0} & {1}", _BITS),
    "or": ScalarOp(np.bitwise_or, "{0} | {1}", _BITS),
    "xor": ScalarOp(np.bitwise_xor, "{0} ^ {1}", _BITS),
    "not": ScalarOp(np.invert, "scalar::invert({0})", _BITS),
    "shift_left": ScalarOp(np.left_shift, "scalar::shift_left({0}, {1})", INTEGERS),
    "shift_right": ScalarOp(np.right_shift, "scalar::shift_right({0}, {1})", INTEGERS),
    "floor": ScalarOp(np.floor, "floor({0})"),
    "ceil": ScalarOp(np.ceil, "ceil({0})"),
    "round": ScalarOp(np.rint, "rint({0})"),
    "binade": ScalarOp(_binade, "scalar::binade({0})"),
    "sqrt": ScalarOp(np.sqrt, "sqrt({0})"),
    "exp": ScalarOp(np.exp, "exp({0})"),
    "expm1": ScalarOp(np.expm1, "expm1({0})"),
    "log": ScalarOp(np.log, "log({0})"),
    "log1p": ScalarOp(np.log1p, "log1p({0})"),
    "erf": ScalarOp(special_functions.erf, "erf({0})"),
    "gelu": ScalarOp(special_functions.gelu, "scalar::gelu({0})"),
    "gelu_tanh": ScalarOp(special_functions.gelu_tanh, "scalar::gelu_tanh({0})"),
    "sigmoid": ScalarOp(special_functions.sigmoid, "scalar::sigmoid({0})"),
    "sin": ScalarOp(np.sin, "sin({0})"),
    "cos": ScalarOp(np.cos, "cos({0})"),
    "tan": ScalarOp(np.tan, "tan({0})"),
    "asin": ScalarOp(np.arcsin, "asin({0})"),
    "acos": ScalarOp(np.arccos, "acos({0})"),
    "atan": ScalarOp(np.arctan, "atan({0})"),
    "sinh": ScalarOp(np.sinh, "sinh({0})"),
    "cosh": ScalarOp(np.cosh, "cosh({0})"),
    "tanh": ScalarOp(np.tanh, "tanh({0})"),
    "asinh": ScalarOp(np.arcsinh, "asinh({0})"),
    "acosh": ScalarOp(np.arccosh, "acosh({0})"),
    "atanh": ScalarOp(np.arctanh, "atanh({0})"),
}
