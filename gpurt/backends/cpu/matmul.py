"""Picks the BLAS calls for a matmul."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt import dims
from gpurt.dtypes import FLOAT32, NDArray
from gpurt.prims import MATMUL, Node, buffers

# Up to this many rows, a GEMV for each beats one GEMM, which repacks the weights.
_FEW_ROWS = 4
# In weights. OpenBLAS gives a smaller GEMV one core, and a larger block would leave the cache.
_BLOCK = 1 << 19

Matmul = Callable[[NDArray, NDArray], Any]


def bind_matmul(node: Node, is_large: bool) -> Matmul:
    """Returns the fastest numpy function for a matmul node. `is_large` says to pool the result's buffer."""
    a, b = node.operands
    assert MATMUL.reference is not None
    is_one_matrix = dims.same(dims.product(a.shape[:-2]), 1)
    general: Matmul = (
        _matmul_into_pooled_buffer if is_large else np.matmul if is_one_matrix else MATMUL.reference
    )
    has_large_weights = b.constant is not None and b.rank == 2 and b.dtype == FLOAT32 and b.size >= _BLOCK
    if not has_large_weights or dims.same(dims.product(a.shape[:-1]), 1):
        return general
    return lambda a, b: _blocked_gemv_per_row(a, b) if 1 < a.size // len(b) <= _FEW_ROWS else general(a, b)


def _matmul_into_pooled_buffer(a: NDArray, b: NDArray) -> NDArray:
    leading = a.shape[:-2] if b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = buffers.empty((*leading, a.shape[-2], b.shape[-1]), a.dtype)
    if b.ndim == 2 and a.size and b.size:  # one BLAS call for all rows
        np.matmul(a.reshape(-1, len(b)), b, out=result.reshape(-1, b.shape[1]))
    else:
        np.matmul(a, b, out=result)
    return result


def _blocked_gemv_per_row(a: NDArray, b: NDArray) -> Any:
    """Multiplies a few rows by GEMV, one block of weights at a time, so later rows find it in the cache."""
    k, columns = b.shape
    rows, blocks = np.ascontiguousarray(a).reshape(-1, 1, k), b.size // _BLOCK
    if b.strides[0] > b.strides[1]:  # a block is a stretch of memory, whichever way the matrix lies
        step = dims.ceil_div(k, blocks)
        result = rows[..., :step] @ b[:step]
        for start in range(step, k, step):
            result += rows[..., start : start + step] @ b[start : start + step]
    else:
        step = dims.ceil_div(columns, blocks)
        result = np.concatenate([rows @ b[:, start : start + step] for start in range(0, columns, step)], 2)
    return result.reshape(*a.shape[:-1], columns)
