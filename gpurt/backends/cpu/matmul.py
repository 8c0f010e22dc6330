"""Picks the BLAS calls for a matmul."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt import dims
from gpurt.dtypes import FLOAT32, NDArray
from gpurt.prims import MATMUL, Node
from gpurt.prims.parallel import current_team, useful_threads
from gpurt.prims.parallel_gemm import gemm, gemm_microseconds

# Up to this many rows, a GEMV for each beats one GEMM, which repacks the weights.
_FEW_ROWS = 4
# In weights. OpenBLAS gives a smaller GEMV one core, and a larger block would leave the cache.
_BLOCK = 1 << 19

Matmul = Callable[[NDArray, NDArray], Any]


def bind_matmul(node: Node, is_large: bool) -> Matmul:
    """Returns the fastest numpy function for a matmul node. `is_large` says to pool the result's buffer."""
    a, b = node.operands
    assert MATMUL.reference is not None
    m, n, k = map(dims.upper_bound, (dims.product(node.outputs[0].shape[:-1]), b.shape[-1], b.shape[-2]))
    if not is_large and useful_threads(gemm_microseconds(1, m, n, k)) == 1:
        return np.matmul if dims.same(dims.product(a.shape[:-2]), 1) else MATMUL.reference
    if m == 1:
        return lambda a, b: a @ b if current_team.get() is None else _matmul(a, b)
    has_large_weights = b.constant is not None and b.rank == 2 and b.dtype == FLOAT32 and b.size >= _BLOCK
    return _matmul_by_large_weights if has_large_weights else _matmul


def _matmul(a: NDArray, b: NDArray) -> NDArray:
    if b.ndim > 2 or not a.size:
        return gemm(a, b)
    return gemm(a.reshape(-1, len(b)), b).reshape(*a.shape[:-1], b.shape[1])  # one GEMM for all the rows


def _matmul_by_large_weights(a: NDArray, b: NDArray) -> Any:
    has_few_rows = 1 < a.size // len(b) <= _FEW_ROWS
    return _blocked_gemv_per_row(a, b) if has_few_rows and current_team.get() is None else _matmul(a, b)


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
