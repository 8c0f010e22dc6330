"""Reductions of segments of rows, which an embedding bag needs.

Result i reduces `(table[indices] * weights)[starts[i] : ends[i]]`, with Python's rules for a slice's bounds.
Without indices the rows are the table's own. An index out of range fails the run only inside a segment.
"""

from dataclasses import dataclass

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import NDArray
from gpurt.prims.cache_blocking import BLOCK_ELEMENTS
from gpurt.prims.core import GATHER
from gpurt.prims.generic import REDUCERS, accumulator_type, reduction_identity
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor


def _blocks_of_segments(counts: NDArray, width: int) -> list[NDArray]:
    """Groups the segments that have rows into blocks that stay in the cache, and returns their numbers.

    Segments may overlap, as those of a running mean do, so all their rows together might not fit in memory.
    """
    (filled,) = counts.nonzero()
    blocks = (counts.cumsum() - counts)[filled] * width // BLOCK_ELEMENTS
    return np.split(filled, np.flatnonzero(np.diff(blocks)) + 1) if filled.size else []


def _segment_reduce_reference(
    table: NDArray,
    indices: NDArray | None,
    weights: NDArray | None,
    starts: NDArray,
    ends: NDArray,
    *,
    reduction: str,
) -> NDArray:
    length = len(table if indices is None else indices)
    bounds = np.array([starts, ends])
    starts, ends = np.minimum(np.maximum(bounds + (bounds < 0) * length, 0), length)
    counts = np.maximum(ends - starts, 0)
    combining = "sum" if reduction == "mean" else reduction
    reducer, wide = REDUCERS[combining], accumulator_type(table.dtype)
    result = np.full((len(counts), table.shape[1]), reduction_identity(combining, table.dtype), wide)
    assert GATHER.reference is not None
    for block in _blocks_of_segments(counts, table.shape[1]):
        firsts = counts[block].cumsum() - counts[block]
        positions = np.arange(counts[block].sum()) + (starts[block] - firsts).repeat(counts[block])
        rows = GATHER.reference(table, positions if indices is None else indices[positions], axis=0)
        rows = rows.astype(wide, copy=False)
        if weights is not None:
            rows *= weights[positions, None]
        # `reduceat` is far slower than `reduce` on a long segment.
        result[block] = reducer.reduceat(rows, firsts) if len(block) > 1 else reducer.reduce(rows)
    return (result / np.maximum(counts, 1)[:, None] if reduction == "mean" else result).astype(table.dtype)


SEGMENT_REDUCE = Primitive("segment_reduce", _segment_reduce_reference)


@dataclass(frozen=True)
class Segments:
    """The operands that the module describes. The table is a float matrix, and the others are vectors."""

    table: Tensor
    indices: Tensor | None
    weights: Tensor | None  # of the table's dtype
    starts: Tensor  # int64, like the ends
    ends: Tensor

    def reduce(self, reduction: str) -> Tensor:
        """Returns each segment's "sum", "mean", "max" or "min". The mean of no rows is 0."""
        assert self.table.dtype in dtypes.FLOATS
        operands = self.table, self.indices, self.weights, self.starts, self.ends
        shape = self.starts.size, self.table.shape[1]
        return apply(SEGMENT_REDUCE, operands, (self.table.dtype, shape), reduction=reduction)
