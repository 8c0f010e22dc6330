"""argmax and argmin along an axis."""

from typing import Any, Literal

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import INT64, NDArray
from gpurt.prims.checks import expect_type
from gpurt.prims.generic import iota, reduce
from gpurt.prims.pointwise import equal, where, widen
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor


def _arg_reduce_reference(x: NDArray, *, op: str, axes: tuple[int], last: bool) -> Any:
    (axis,), find = axes, np.argmax if op == "max" else np.argmin
    x = x.astype(dtypes.widened(x.dtype), copy=False)
    found = find(np.flip(x, axis) if last else x, axis, keepdims=True).astype(INT64, copy=False)
    return x.shape[axis] - 1 - found if last else found


def _decompose_arg_reduce(x: Tensor, *, op: str, axes: tuple[int], last: bool) -> Tensor:
    length = x.shape[axes[0]]
    found = equal(widen(x), reduce(op, x, axes)) | ~equal(x, x)
    candidates = where(found, iota(length, axes[0], x.rank), -1 if last else length)
    return reduce("max" if last else "min", candidates, axes)


ARG_REDUCE = Primitive("arg_reduce", _arg_reduce_reference, decomposition=_decompose_arg_reduce)


def arg_reduce(op: Literal["max", "min"], x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """Returns the first or last argmax or argmin, keeping the axis. A NaN counts as both extremes."""
    expect_type("the input", x, dtypes.ARITHMETIC)
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return apply(ARG_REDUCE, [x], (INT64, shape), op=op, axes=(axis,), last=last)
