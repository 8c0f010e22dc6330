"""Stable argsort along the last axis, whole or only the top k."""

from typing import Any

import numpy as np

from gpurt import dims, dtypes
from gpurt.dims import Dim
from gpurt.dtypes import INT64, NDArray
from gpurt.prims.checks import expect, expect_type
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor

# Selecting before sorting pays only if it discards this many elements of each row, and most of them.
_WORTH_SELECTING = 64


def _stable_argsort(x: NDArray, descending: bool) -> Any:
    if not descending:
        return np.argsort(x, -1, kind="stable")
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1]


def _argsort_top_k(lines: NDArray, count: int, descending: bool) -> Any:
    """Returns the first `count` indices of each row's stable argsort, sorting only what a partition keeps."""
    kth = lines.shape[-1] - count if descending else count - 1
    bounds = np.partition(lines, kth)[:, kth, None]
    line, position = np.divmod(
        np.flatnonzero(~(lines < bounds if descending else lines > bounds)), lines.shape[-1]
    )
    order = _stable_argsort(lines[line, position], descending)
    order = order[np.argsort(line[order], kind="stable")]
    starts = np.searchsorted(line, np.arange(len(lines)))
    return position[order[starts[:, None] + np.arange(count)]]


def _sort_reference(x: NDArray, *, count: int, descending: bool) -> Any:
    x = x.astype(dtypes.widened(x.dtype), copy=False)
    if count == 0 or x.shape[-1] < 4 * count + _WORTH_SELECTING:
        return _stable_argsort(x, descending)[..., :count].astype(INT64)
    return _argsort_top_k(x.reshape(-1, x.shape[-1]), count, descending).reshape(*x.shape[:-1], count)


SORT = Primitive("sort", _sort_reference)


def sort_order(x: Tensor, count: Dim | None = None, *, descending: bool = False) -> Tensor:
    """Returns the int64 argsort of the last axis, or its first `count` indices.

    Equal elements keep their order in both directions. The two zeros are equal, and NaN is the largest.
    """
    expect_type("the input", x, dtypes.ARITHMETIC, dtypes.STRING)
    count = x.shape[-1] if count is None else count
    expect(0 <= count <= x.shape[-1], f"cannot take {dims.traced_value(count)} of {dims.show(x.shape[-1:])}")
    return apply(SORT, [x], (INT64, (*x.shape[:-1], count)), count=count, descending=descending)
