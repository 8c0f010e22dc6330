"""The table of scalar operations: each one's numpy form, its CUDA form and its form on sizes."""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpurt.dims import Dim
from gpurt.dtypes import ARITHMETIC, BOOL, FLOATS, INTEGERS, NUMBERS, STRING, DType, NDArray
from gpurt.prims import curves


@dataclass(frozen=True)
class Scalar:
    """Half-precision operands reach `numpy` and `cuda` as float32."""

    numpy: Callable[..., Any]
    cuda: str  # an expression over {0}, {1}, ...; `scalar::` is kernels/scalar.cuh
    types: Collection[DType] = FLOATS
    symbolic: Callable[..., Dim] | None = None
    gives_bool: bool = False


def _divide(a: NDArray, b: NDArray) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _divide_sizes(a: Dim, b: Dim) -> Dim:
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
    """The power of two at or below the magnitude. Zero, infinity and NaN give their magnitudes."""
    return np.where((x != 0) & np.isfinite(x), np.ldexp(x.dtype.type(0.5), np.frexp(x)[1]), abs(x))


_BITS = INTEGERS | {BOOL}

SCALARS: dict[str, Scalar] = {
    "add": Scalar(np.add, "{0} + {1}", NUMBERS, operator.add),
    "subtract": Scalar(np.subtract, "{0} - {1}", NUMBERS, operator.sub),
    "multiply": Scalar(np.multiply, "{0} * {1}", NUMBERS, operator.mul),
    "divide": Scalar(_divide, "{0} / {1}", NUMBERS, _divide_sizes),  # integers round toward zero
    "modulo": Scalar(np.mod, "scalar::modulo({0}, {1})", NUMBERS, operator.mod),  # the divisor's sign
    "remainder": Scalar(np.fmod, "scalar::remainder({0}, {1})", NUMBERS),  # the dividend's sign
    "power": Scalar(_power, "scalar::power({0}, {1})", NUMBERS),
    "maximum": Scalar(np.maximum, "scalar::maximum({0}, {1})", ARITHMETIC, max),
    "minimum": Scalar(np.minimum, "scalar::minimum({0}, {1})", ARITHMETIC, min),
    "maximum_number": Scalar(np.fmax, "fmax({0}, {1})"),  # a NaN loses
    "negate": Scalar(np.negative, "-{0}", NUMBERS, operator.neg),
    "abs": Scalar(np.abs, "scalar::absolute({0})", NUMBERS, abs),
    "sign": Scalar(np.sign, "scalar::sign({0})", NUMBERS),
    "equal": Scalar(np.equal, "{0} == {1}", ARITHMETIC | {STRING}, operator.eq, gives_bool=True),
    "less": Scalar(np.less, "{0} < {1}", NUMBERS, operator.lt, gives_bool=True),
    "less_equal": Scalar(np.less_equal, "{0} <= {1}", NUMBERS, operator.le, gives_bool=True),
    "and": Scalar(np.bitwise_and, "{0} & {1}", _BITS),
    "or": Scalar(np.bitwise_or, "{0} | {1}", _BITS),
    "xor": Scalar(np.bitwise_xor, "{0} ^ {1}", _BITS),
    "not": Scalar(np.invert, "scalar::invert({0})", _BITS),
    "shift_left": Scalar(np.left_shift, "scalar::shift_left({0}, {1})", INTEGERS),
    "shift_right": Scalar(np.right_shift, "scalar::shift_right({0}, {1})", INTEGERS),
    "floor": Scalar(np.floor, "floor({0})"),
    "ceil": Scalar(np.ceil, "ceil({0})"),
    "round": Scalar(np.rint, "rint({0})"),
    "binade": Scalar(_binade, "scalar::binade({0})"),
    "sqrt": Scalar(np.sqrt, "sqrt({0})"),
    "exp": Scalar(np.exp, "exp({0})"),
    "expm1": Scalar(np.expm1, "expm1({0})"),
    "log": Scalar(np.log, "log({0})"),
    "log1p": Scalar(np.log1p, "log1p({0})"),
    "erf": Scalar(curves.erf, "erf({0})"),
    "gelu": Scalar(curves.gelu, "scalar::gelu({0})"),
    "gelu_tanh": Scalar(curves.gelu_tanh, "scalar::gelu_tanh({0})"),
    "sigmoid": Scalar(curves.sigmoid, "scalar::sigmoid({0})"),
    "sin": Scalar(np.sin, "sin({0})"),
    "cos": Scalar(np.cos, "cos({0})"),
    "tan": Scalar(np.tan, "tan({0})"),
    "asin": Scalar(np.arcsin, "asin({0})"),
    "acos": Scalar(np.arccos, "acos({0})"),
    "atan": Scalar(np.arctan, "atan({0})"),
    "sinh": Scalar(np.sinh, "sinh({0})"),
    "cosh": Scalar(np.cosh, "cosh({0})"),
    "tanh": Scalar(np.tanh, "tanh({0})"),
    "asinh": Scalar(np.arcsinh, "asinh({0})"),
    "acosh": Scalar(np.arccosh, "acosh({0})"),
    "atanh": Scalar(np.arctanh, "atanh({0})"),
}
