"""Reductions of segments of rows, which an embedding bag needs.

Result i reduces `(table[indices] * weights)[starts[i] : ends[i]]`, with Python's rules for a slice's bounds.
Without indices the rows are the table's own. An index out of range fails the run only inside a segment.
"""

from dataclasses import dataclass

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import NDArray
from gpurt.prims.core import GATHER
from gpurt.prims.generic import REDUCERS, accumulator_type, reduction_identity
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor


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
    firsts, is_filled = counts.cumsum() - counts, counts > 0
    positions = np.arange(counts.sum()) + (starts - firsts).repeat(counts)
    assert GATHER.reference is not None
    rows = GATHER.reference(table, positions if indices is None else indices[positions], axis=0)
    rows = rows.astype(accumulator_type(table.dtype))
    if weights is not None:
        rows *= weights[positions, None]
    combining = "sum" if reduction == "mean" else reduction
    result = np.full((len(counts), table.shape[1]), reduction_identity(combining, table.dtype), rows.dtype)
    result[is_filled] = REDUCERS[combining].reduceat(rows, firsts[is_filled])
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
