"""The position of the largest or the smallest element along an axis."""

from typing import Any, Literal

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import INT64, NDArray
from gpurt.prims.checks import expect_type
from gpurt.prims.generic import iota, reduce
from gpurt.prims.maps import equal, where, widen
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor


def _position(x: NDArray, *, op: str, axes: tuple[int], last: bool) -> Any:
    (axis,), find = axes, np.argmax if op == "max" else np.argmin
    x = x.astype(dtypes.widened(x.dtype), copy=False)
    found = find(np.flip(x, axis) if last else x, axis, keepdims=True).astype(INT64, copy=False)
    return x.shape[axis] - 1 - found if last else found


def _position_in_steps(x: Tensor, *, op: str, axes: tuple[int], last: bool) -> Tensor:
    length = x.shape[axes[0]]
    found = equal(widen(x), reduce(op, x, axes)) | ~equal(x, x)
    candidates = where(found, iota(length, axes[0], x.rank), -1 if last else length)
    return reduce("max" if last else "min", candidates, axes)


POSITION = Primitive("position", _position, decomposition=_position_in_steps)


def position_of(op: Literal["max", "min"], x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """Of the first or the last extreme. The axis stays, with size 1. A NaN is both extremes of its row."""
    expect_type("the input", x, dtypes.ARITHMETIC)
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return apply(POSITION, [x], (INT64, shape), op=op, axes=(axis,), last=last)
