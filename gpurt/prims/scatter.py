"""Deterministic scatter primitives, which write to positions that are known only at run time.

Both primitives see `x` as rows, one for each position in its `leading` axes. A negative row is skipped.
"""

import math
from collections.abc import Collection

import numpy as np

from gpurt import dims, dtypes
from gpurt.dtypes import NDArray
from gpurt.prims.checks import common_type, expect_shape, expect_type
from gpurt.prims.generic import REDUCERS, accumulator_type
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor
from gpurt.prims.views import reshape


def _as_rows(x: NDArray, rows: NDArray, updates: NDArray, leading: int) -> tuple[NDArray, NDArray, NDArray]:
    """Returns `x` as a matrix that shares its memory, and the rows and updates that are not skipped."""
    width = math.prod(x.shape[leading:])
    matrix = np.reshape(x, (math.prod(x.shape[:leading]), width), copy=False)
    updates, wanted = updates.reshape(rows.size, width), rows >= 0
    # numpy assigns in order, except that it may take arrays that run backwards in memory in reverse.
    if wanted.all():
        return matrix, np.ascontiguousarray(rows), updates
    return matrix, rows[wanted], updates[wanted]


def _scatter_reference(
    x: NDArray,
    rows: NDArray,
    updates: NDArray,
    *,
    leading: int,
    distinct: bool,
    in_place: Collection[int] = (),
) -> NDArray:
    result = x if in_place else np.array(x, order="C")
    matrix, rows, updates = _as_rows(result, rows, updates, leading)
    matrix[rows] = updates
    return result


def _scatter_reduce_reference(
    x: NDArray, rows: NDArray, updates: NDArray, *, leading: int, op: str
) -> NDArray:
    result = np.array(x, accumulator_type(x.dtype), order="C")
    matrix, rows, updates = _as_rows(result, rows, updates, leading)
    # `at` is quick only on vectors of one type.
    elements = rows[:, None] * matrix.shape[1] + np.arange(matrix.shape[1])
    REDUCERS[op].at(matrix.ravel(), elements.ravel(), updates.astype(matrix.dtype, copy=False).ravel())
    return result.astype(x.dtype, copy=False)


SCATTER = Primitive("scatter", _scatter_reference, updates={0: 0})
SCATTER_REDUCE = Primitive("scatter_reduce", _scatter_reduce_reference)


def scatter_rows(
    x: Tensor,
    rows: Tensor,
    updates: Tensor,
    *,
    leading: int = 1,
    op: str | None = None,
    distinct: bool = False,
) -> Tensor:
    """Returns `x` with each update written to the row that the int64 `rows` names, or nowhere for -1.

    The caller keeps `rows` within the `leading` axes. Of updates to one row the last wins, unless `op` names
    a reduction, which takes in the row's old value too. `distinct` promises that no row is named twice.
    """
    dtype = common_type([x, updates])
    expect_shape("the updates", updates, (*rows.shape, *x.shape[leading:]))
    if dims.same(rows.size, 0):
        return x
    rows = reshape(rows, (rows.size,))
    if op is None:
        distinct = distinct or dims.same(rows.size, 1)
        return apply(SCATTER, [x, rows, updates], (dtype, x.shape), leading=leading, distinct=distinct)
    expect_type("the data", x, dtypes.ARITHMETIC)
    return apply(SCATTER_REDUCE, [x, rows, updates], (dtype, x.shape), leading=leading, op=op)
