"""TfIdfVectorizer: counts of the n-grams that a model knows."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, STRING, NDArray
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.numpy_only import numpy_step


def _pooled_ngrams(pool: Sequence[Any], starts: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Yields the n-grams of a pool, which lists every 1-gram's items, then every 2-gram's, and so on."""
    for length, (start, end) in enumerate(itertools.pairwise([*starts, len(pool)]), 1):
        p.expect(
            0 <= start <= end <= len(pool) and (end - start) % length == 0,
            f"ngram_counts does not cut the pool into whole {length}-grams",
        )
        yield from (tuple(pool[first : first + length]) for first in range(start, end, length))


def _ngrams(items: Sequence[Any], length: int, max_skip: int) -> Iterator[tuple[Any, ...]]:
    """Yields the n-grams of `length` in `items`, at every skip up to `max_skip`."""
    widest = 1 if length == 1 else min(max_skip + 1, (len(items) - 1) // (length - 1))
    for step in range(1, widest + 1):
        yield from zip(*(items[offset * step :] for offset in range(length)), strict=False)


@operator("TfIdfVectorizer", since=9, host_only=True)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    p.expect(bool(pool_int64s) != bool(pool_strings), "exactly one of the two pools must be given")
    p.expect_type("the input", x, STRING if pool_strings else dtypes.INDICES)
    p.expect_rank("the input", x, 1, 2)
    p.expect(mode in ("TF", "IDF", "TFIDF"), f"mode must be TF, IDF or TFIDF, not {mode!r}")
    p.expect(0 < min_gram_length <= max_gram_length, "the lengths of n-grams are not a positive range")
    p.expect(max_skip_count >= 0, "max_skip_count is negative")
    pooled = list(_pooled_ngrams(pool_strings or pool_int64s, ngram_counts))
    p.expect(
        len(pooled) == len(ngram_indexes) > 0 and min(ngram_indexes) >= 0,
        f"ngram_indexes must give a place to each of the {len(pooled)} n-grams",
    )
    columns, width = dict(zip(pooled, ngram_indexes, strict=True)), max(ngram_indexes) + 1
    lengths = {len(ngram) for ngram in pooled if min_gram_length <= len(ngram) <= max_gram_length}

    def count_ngrams(items: NDArray) -> NDArray:
        counts = np.zeros((*items.shape[:-1], width), FLOAT32)
        for row, tally in zip(np.atleast_2d(items).tolist(), np.atleast_2d(counts), strict=True):
            seen = (ngram for length in lengths for ngram in _ngrams(row, length, max_skip_count))
            np.add.at(tally, [columns[ngram] for ngram in seen if ngram in columns], 1)
        return counts

    counts = numpy_step(count_ngrams, [x], (FLOAT32, (*x.shape[:-1], width)))
    counts = p.minimum(counts, 1) if mode == "IDF" else counts
    if mode == "TF" or not weights:
        return counts
    p.expect(len(weights) == len(pooled), f"there are {len(weights)} weights for {len(pooled)} n-grams")
    by_column = np.zeros(width, FLOAT32)
    by_column[list(ngram_indexes)] = weights
    return counts * p.literal(by_column)
