"""numpy attention from one token of each of several sequences, which share one ragged softmax."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt.dtypes import FLOAT32, NDArray
from gpurt.prims import buffers
from gpurt.prims.attention.definition import AttentionSettings
from gpurt.prims.attention.reference import LOWEST, TINY
from gpurt.prims.parallel import for_each, threads_for
from gpurt.prims.parallel_gemm import gemm_microseconds

# GEMM repacks the keys. A GEMV for each row rereads them, which is quicker while they stay in the L2 cache.
_MOST_GEMV_ROWS = 4
_MOST_GEMV_ELEMENTS = 1 << 16


def attend_ragged(
    query: NDArray,
    keys_of: Callable[[int], NDArray],
    values_of: Callable[[int], NDArray],
    key_counts: list[int],
    sinks: NDArray | None,
    settings: AttentionSettings,
) -> NDArray:
    """Attends from `query` [sequences, G, N / G, H]. The callables read a sequence as float32 [G, keys, H].

    The sequences' scores lie side by side, unpadded.
    """
    (count, groups, rows, size), offsets = query.shape, [0, *itertools.accumulate(key_counts)]
    threads = threads_for(gemm_microseconds(groups, rows, offsets[-1], size))
    heads: NDArray = query * settings.scale
    scores = buffers.empty((groups, rows, offsets[-1]), FLOAT32)
    own_scores = [scores[..., start:end] for start, end in itertools.pairwise(offsets)]
    for_each(lambda i: matmul_heads(heads[i], keys_of(i).mT, own_scores[i]), range(count), threads)
    if settings.softcap:
        np.multiply(np.tanh(scores / settings.softcap), settings.softcap, scores)

    sinks = None if sinks is None else sinks.astype(FLOAT32).reshape(groups, -1, 1)
    peak = np.maximum(np.maximum.reduceat(scores, offsets[:-1], 2), LOWEST if sinks is None else sinks)
    scores -= peak.repeat(key_counts, 2)
    np.exp(scores, scores)
    total = np.add.reduceat(scores, offsets[:-1], 2)
    total += TINY if sinks is None else np.exp(sinks - peak)

    for_each(lambda i: matmul_heads(own_scores[i], values_of(i), heads[i]), range(count), threads)
    heads /= total.transpose(2, 0, 1)[..., None]
    return heads


def matmul_heads(a: NDArray, b: NDArray, out: NDArray | None = None) -> Any:
    """Multiplies each group's few query rows by its keys or values, by GEMV where that beats GEMM."""
    if a.shape[-2] > _MOST_GEMV_ROWS or b.shape[-2] * b.shape[-1] > _MOST_GEMV_ELEMENTS:
        return np.matmul(a, b, out)
    return np.matmul(a[..., None, :], b[..., None, :, :], None if out is None else out[..., None, :])[
        ..., 0, :
    ]
