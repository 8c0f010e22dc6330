"""Conversions that a C cast cannot do: narrow types, strings, and bit casts."""

import math
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import FLOAT8_E8M0, FLOAT32, FLOAT64, INT32, STRING, DType, NDArray
from gpurt.errors import InvalidArgument
from gpurt.prims.checks import expect
from gpurt.prims.pointwise import cast, clip, elementwise, round_to, where
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor


def _format_number(value: Any) -> str:
    if isinstance(value, int):
        return str(int(value))
    return f"{value:.8g}".replace("nan", "NaN").replace("inf", "INF")


def _parse_numbers(text: NDArray, *, dtype: DType) -> NDArray:
    def number(item: str) -> float:
        return int(item) if dtype != FLOAT64 and item.strip().lstrip("+-").isdigit() else float(item)

    try:
        return np.array(np.frompyfunc(number, 1, 1)(text), dtype)
    except (ValueError, OverflowError) as error:
        raise InvalidArgument(f"cannot read a string as {dtypes.type_name(dtype)}: {error}") from None


FORMAT = Primitive("format", lambda x: np.array(np.frompyfunc(_format_number, 1, 1)(x), STRING))
PARSE = Primitive("parse", _parse_numbers)
REINTERPRET = Primitive("reinterpret", lambda x, *, dtype: x.view(dtype), is_view=True)


def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    """Returns a view of the same bytes as another dtype of the same size."""
    expect(
        x.dtype.itemsize == dtype.itemsize and STRING not in (x.dtype, dtype),
        f"the bytes of {dtypes.type_name(x.dtype)} cannot be read as {dtypes.type_name(dtype)}",
    )
    return x if x.dtype == dtype else apply(REINTERPRET, [x], (dtype, x.shape), dtype=dtype)


def convert(x: Tensor, dtype: DType, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """Applies ONNX's Cast between any two dtypes. All but the steps on strings are elementwise, so they fuse.

    `saturate` bears on the float8 types, and `round_mode` on e8m0 alone.
    """
    if x.dtype == dtype:
        return x
    if {x.dtype, dtype} <= dtypes.ARITHMETIC:
        return round_to(x, dtype)
    x = _to_arithmetic_type(x, dtype)
    if dtype == STRING:
        return apply(FORMAT, [x], (STRING, x.shape))
    if dtype in dtypes.NARROW_FLOATS and x.dtype not in dtypes.FLOATS:
        x = cast(x, FLOAT64 if dtype == FLOAT8_E8M0 else FLOAT32)
    if dtype == FLOAT8_E8M0:
        x = _round_to_power_of_two(abs(x), saturate, round_mode)
    elif saturate and dtype in dtypes.FLOAT8S:
        x = clip(x, *dtypes.finite_limits(dtype))
    return x if x.dtype == dtype else round_to(x, dtype)


def _to_arithmetic_type(x: Tensor, goal: DType) -> Tensor:
    """Converts strings, narrow types and half precision to a plain C type, on the way to `goal`."""
    if x.dtype == STRING:
        dtype = goal if goal in dtypes.INTEGERS else INT32 if goal in dtypes.NARROW_INTEGERS else FLOAT64
        return apply(PARSE, [x], (dtype, x.shape), dtype=dtype)
    if x.dtype in dtypes.NARROW_INTEGERS:
        return cast(x, INT32)
    return cast(x, FLOAT32) if x.dtype in dtypes.NARROW_FLOATS | dtypes.HALVES else x


def _round_to_power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    smallest, largest = dtypes.finite_limits(FLOAT8_E8M0)
    x = clip(x, smallest, largest) if saturate else where((x >= smallest) & (x <= largest), x, math.nan)
    below = elementwise("binade", x)
    if round_mode == "down":
        return below
    return where(x > below if round_mode == "up" else x >= below * 1.5, below * 2, below)
