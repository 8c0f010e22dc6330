"""Recognises tensors that hold one of two constants, chosen by one condition.

Exporters reach a mask through triangles of ones, comparisons, casts and arithmetic. Working out both values
sees through all of those.
"""

import functools
from typing import NamedTuple

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import NDArray
from gpurt.plan.rewrites.matching import MAX_DEPTH, operands_if
from gpurt.prims import Tensor


class TwoValued(NamedTuple):
    """`where(condition, *values)`, ignoring broadcasting. A constant has no condition."""

    condition: Tensor | None
    values: NDArray


def as_two_valued(tensor: Tensor) -> TwoValued | None:
    """Expresses a tensor as a choice between two constants. A boolean tensor can be its own condition."""

    @functools.cache
    def cases(x: Tensor, depth: int) -> TwoValued | None:
        while (source := _broadcast_source(x)) is not None:
            x = source
        if x.dtype not in dtypes.ARITHMETIC:
            return None
        if x.constant is not None and x.size == 1:
            return TwoValued(None, x.constant.evaluate().repeat(2))
        maker = x.node or x.constant
        if depth and maker is not None and maker.primitive in (p.MAP, p.CAST, p.WHERE):
            parts = [part for each in maker.inputs if (part := cases(each, depth - 1))]
            conditions = {part.condition for part in parts} - {None}
            if len(parts) == len(maker.inputs) and len(conditions) <= 1:
                assert maker.primitive.reference is not None
                with np.errstate(all="ignore"):
                    values = maker.primitive.reference(*(part.values for part in parts), **maker.attributes)
                return TwoValued(next(iter(conditions), None), values)
        return TwoValued(x, np.array([True, False])) if x.dtype == dtypes.BOOL else None

    return cases(tensor, MAX_DEPTH)


def _broadcast_source(x: Tensor) -> Tensor | None:
    """Returns the operand of a broadcast, or of a reshape that only adds leading axes."""
    source = p.unreshaped(x)
    if source is not x and dims.same_shape(source.shape, x.shape[max(x.rank - source.rank, 0) :]):
        return source
    return next(iter(operands_if(x, p.BROADCAST)), None)
