"""Elementwise arithmetic, comparison and logic."""

from functools import reduce

import numpy as np

from gpurt import dtypes
from gpurt import prims as p
from gpurt.ops import integers
from gpurt.ops.registry import operator
from gpurt.prims import Tensor


def _register_unary(name: str, op: str, since: int) -> None:
    operator(name, since=since)(lambda x: p.elementwise(op, x))


def _register_binary(name: str, op: str, since: int) -> None:
    operator(name, since=since)(lambda a, b: p.elementwise(op, a, b))


def _register_variadic(name: str, op: str) -> None:
    operator(name, since=6)(lambda *terms: reduce(lambda a, b: p.elementwise(op, a, b), terms))


for _name in ("Abs", "Ceil", "Exp", "Floor", "Log", "Sigmoid", "Sqrt", "Tanh"):
    _register_unary(_name, _name.lower(), 6)
for _name in ("Acos", "Asin", "Atan", "Cos", "Sin", "Tan"):
    _register_unary(_name, _name.lower(), 7)
for _name in ("Acosh", "Asinh", "Atanh", "Cosh", "Sign", "Sinh"):
    _register_unary(_name, _name.lower(), 9)
_register_unary("Expm1", "expm1", 29)
_register_unary("Log1p", "log1p", 29)
_register_unary("Neg", "negate", 6)
_register_unary("Round", "round", 11)
_register_unary("Not", "not", 1)
_register_unary("BitwiseNot", "not", 18)
for _name in ("And", "Or", "Xor"):
    _register_binary(_name, _name.lower(), 7)
    _register_binary(f"Bitwise{_name}", _name.lower(), 18)
_register_binary("Add", "add", 7)
_register_binary("Sub", "subtract", 7)
_register_binary("Mul", "multiply", 7)
_register_binary("Equal", "equal", 7)
_register_binary("Less", "less", 7)
_register_binary("LessOrEqual", "less_equal", 12)
_register_variadic("Max", "maximum")
_register_variadic("Min", "minimum")


@operator("Greater", since=7)
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual", since=12)
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


def _checked_divisor(b: Tensor) -> Tensor:
    """Passes a divisor through, and fails the run if it is an integer zero."""
    if b.dtype not in dtypes.INTEGERS:
        return b
    return p.require(b, p.cast(b, dtypes.BOOL), "an integer is divided by zero")


@operator("Div", since=7)
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / _checked_divisor(b)


@operator("Mod", since=10)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    p.expect(fmod in (0, 1), f"fmod must be 0 or 1, not {fmod}")
    return p.elementwise("remainder" if fmod else "modulo", a, _checked_divisor(b))


@operator("Reciprocal", since=6)
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@operator("Sum", since=6)
def sum_(*terms: Tensor) -> Tensor:
    return p.cast(reduce(Tensor.__add__, map(p.widen, terms)), p.common_type(terms))


@operator("Mean", since=6)
def mean(*terms: Tensor) -> Tensor:
    return p.cast(reduce(Tensor.__add__, map(p.widen, terms)) / len(terms), p.common_type(terms))


@operator("Erf", since=9)
def erf(x: Tensor) -> Tensor:
    return p.cast(p.elementwise("erf", x if x.dtype in dtypes.FLOATS else p.cast(x, dtypes.FLOAT64)), x.dtype)


@operator("Pow", since=7)
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.constant is not None and exponent.size == 1 and exponent.rank <= base.rank:
        degree = p.known_value(exponent).item()
        if degree in (2, 3):  # as norms and GELU are exported; a general power is many times slower
            wide = p.widen(base)
            return p.cast(wide * wide if degree == 2 else wide * wide * wide, base.dtype)
    if base.dtype in dtypes.INTEGERS:
        return p.cast(integers.power(base, exponent), base.dtype)
    is_narrower = exponent.dtype in (base.dtype, *dtypes.HALVES)
    working = dtypes.widened(base.dtype) if is_narrower else dtypes.FLOAT64
    result = p.elementwise("power", p.cast(base, working), p.cast(exponent, working))
    if exponent.dtype in dtypes.INTEGERS:
        # Past 2^53 a float no longer knows whether the exponent is odd.
        result = p.where(p.cast(exponent & 1, dtypes.BOOL) & (base < 0), -abs(result), result)
    return p.cast(result, base.dtype)


@operator("BitShift", since=11)
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    p.expect(direction in ("LEFT", "RIGHT"), f"direction must be LEFT or RIGHT, not {direction!r}")
    return p.elementwise(f"shift_{direction.lower()}", x, amount)


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype in dtypes.FLOATS else p.convert(x, dtypes.FLOAT32)


@operator("IsNaN", since=9)
def is_nan(x: Tensor) -> Tensor:
    x = _as_float(x)
    return ~p.equal(x, x)


@operator("IsInf", since=10)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = _as_float(x)
    x = p.round_to(x, x.dtype)  # models ask this to find what has overflowed float16
    return (p.equal(x, -np.inf) & bool(detect_negative)) | (p.equal(x, np.inf) & bool(detect_positive))


@operator("Where", since=9)
def where(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return p.where(condition, chosen, other)


@operator("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else p.maximum(x, p.reshape(low, ()))
    return x if high is None else p.minimum(x, p.reshape(high, ()))


_FLOAT32_MAX = float(np.finfo(np.float32).max)


@operator("Clip", since=6)
def clip_by_attributes(x: Tensor, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Tensor:
    return p.cast(p.clip(p.widen(x), min, max), x.dtype)
