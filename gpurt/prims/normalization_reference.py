"""Reference implementations of norms and softmax, one cache-sized block of rows at a time."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import DType, NDArray
from gpurt.prims import buffers
from gpurt.prims.cache_blocking import BLOCK_ELEMENTS, Index
from gpurt.prims.parallel import for_each_block

# A dot product adds in order, so a longer one would drift.
_LONGEST_DOT = 16384
_LONGEST_DOTTED_SUM = 1024  # as accurate as numpy's pairwise sum


@functools.cache
def _ones(dtype: DType) -> NDArray:
    return np.ones(_LONGEST_DOTTED_SUM, dtype)


def row_sums(x: NDArray) -> Any:
    """Sums contiguous rows, keeping the axis. A dot product takes a third of the time of numpy's sum."""
    length = x.shape[-1]
    return (np.vecdot(x, _ones(x.dtype)[:length]) if length <= _LONGEST_DOTTED_SUM else x.sum(-1))[..., None]


def _map_row_blocks(function: Callable[[NDArray, Any], NDArray], x: NDArray, dtype: DType) -> NDArray:
    """Calls `function(rows, out or None)` on each cache-sized block of rows, in float32 or wider."""
    wide = dtypes.widened(x.dtype)
    if x.size <= BLOCK_ELEMENTS:
        return function(x.astype(wide, "C", copy=False), None).astype(dtype, copy=False)
    result = buffers.empty(x.shape, dtype)

    def compute(index: Index) -> None:
        rows = x[index].astype(wide, "C", copy=False)
        if dtype == wide:
            function(rows, result[index])
        else:
            result[index] = function(rows, None)

    for_each_block(compute, x.shape[:-1], x.shape[-1])
    return result


def normalize_array(
    x: NDArray, weight: NDArray | None, bias: NDArray | None, *, epsilon: float, center: bool, dtype: DType
) -> NDArray:
    length, wide = x.shape[-1], dtypes.widened(x.dtype)
    weight, bias = (None if each is None else each.astype(wide, copy=False) for each in (weight, bias))

    def normalize(rows: NDArray, out: NDArray | None) -> NDArray:
        if center:
            rows = out = np.subtract(rows, row_sums(rows) / length, out)
        squares = np.vecdot(rows, rows)[..., None] if length <= _LONGEST_DOT else row_sums(rows * rows)
        result: NDArray = np.divide(rows, np.sqrt(squares / length + epsilon), out)
        if weight is not None:
            result *= weight
        if bias is not None:
            result += bias
        return result

    return _map_row_blocks(normalize, x, dtype)


def _softmax(rows: NDArray, out: NDArray | None) -> NDArray:
    result: NDArray = np.subtract(rows, np.maximum.reduce(rows, -1, keepdims=True, initial=-np.inf), out)
    np.exp(result, result)
    result /= row_sums(result)
    return result


def softmax_array(x: NDArray, *, dtype: DType) -> NDArray:
    return _map_row_blocks(_softmax, x, dtype)
