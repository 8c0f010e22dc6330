"""numpy attention from one token of each of several sequences, which share one ragged softmax."""

import itertools
from collections.abc import Callable

import numpy as np

from gpurt.dtypes import FLOAT32, NDArray
from gpurt.prims import buffers
from gpurt.prims.attention.definition import AttentionSettings
from gpurt.prims.attention.reference import LOWEST, TINY
from gpurt.prims.parallel import for_each, threads_for
from gpurt.prims.parallel_gemm import gemm_microseconds

_FEW_ROWS = 4  # up to this many, a GEMV for each beats one GEMM, which repacks the keys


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
    multiply = _gemv_per_row if rows <= _FEW_ROWS else np.matmul
    for_each(lambda i: multiply(heads[i], keys_of(i).mT, own_scores[i]), range(count), threads)
    if settings.softcap:
        np.multiply(np.tanh(scores / settings.softcap), settings.softcap, scores)

    sinks = None if sinks is None else sinks.astype(FLOAT32).reshape(groups, -1, 1)
    peak = np.maximum(np.maximum.reduceat(scores, offsets[:-1], 2), LOWEST if sinks is None else sinks)
    scores -= peak.repeat(key_counts, 2)
    np.exp(scores, scores)
    total = np.add.reduceat(scores, offsets[:-1], 2)
    total += TINY if sinks is None else np.exp(sinks - peak)

    for_each(lambda i: multiply(own_scores[i], values_of(i), heads[i]), range(count), threads)
    heads /= total.transpose(2, 0, 1)[..., None]
    return heads


def _gemv_per_row(a: NDArray, b: NDArray, out: NDArray) -> None:
    np.matmul(a[:, :, None], b[:, None], out[:, :, None])
