"""Reductions, scans, gathers, concat and iota. Each has one kernel template on CUDA."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from gpurt import dims, dtypes
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT64, INT64, DType, NDArray
from gpurt.prims.checks import common_type, expect, expect_type, normal_axes, normal_axis
from gpurt.prims.core import CONCAT, GATHER, INDEX_OUT_OF_RANGE, IOTA
from gpurt.prims.pointwise import cast, require, where, widen
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor
from gpurt.prims.views import reshape

REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "log_sum_exp": np.logaddexp,
}
# numpy adds this many float32 terms one after another with no error worth a wider type.
_SHORT_SUM = 128


def reduction_identity(op: str, dtype: DType) -> float:
    lowest, highest = dtypes.limits(dtype)
    return {"sum": 0, "product": 1, "max": lowest, "min": highest, "log_sum_exp": lowest}[op]


def accumulator_type(dtype: DType) -> DType:
    """Returns the dtype in which many values of `dtype` can be accumulated one at a time without drift."""
    return FLOAT64 if dtype in dtypes.FLOATS else dtype


def _accurate_sum(x: NDArray, axes: tuple[int, ...]) -> Any:
    """Sums over `axes`, in float64 where numpy would not sum pairwise and a long float32 sum would drift."""
    first = x.ndim - len(axes)
    is_pairwise = x.flags.c_contiguous and all(axis % x.ndim >= first for axis in axes)
    if is_pairwise or math.prod(x.shape[axis] for axis in axes) <= _SHORT_SUM:
        return np.add.reduce(x, axes, x.dtype, keepdims=True)
    return np.add.reduce(x, axes, accumulator_type(x.dtype), keepdims=True).astype(x.dtype, copy=False)


def _reduce_reference(x: NDArray, *, op: str, axes: tuple[int, ...]) -> Any:
    x = x.astype(dtypes.widened(x.dtype), copy=False)
    if op == "sum":
        return _accurate_sum(x, axes)
    return REDUCERS[op].reduce(x, axes, x.dtype, keepdims=True, initial=reduction_identity(op, x.dtype))


def _scan_reference(x: NDArray, *, op: str, dtype: DType) -> Any:
    totals = x.astype(accumulator_type(x.dtype))
    return REDUCERS[op].accumulate(totals, -1, totals.dtype, totals).astype(dtype, copy=False)


def _reduce_symbolic(x: NDArray, *, op: str, axes: tuple[int, ...]) -> Any:
    return REDUCERS[op].reduce(x, axes, keepdims=True) if x.size else None


REDUCE = Primitive("reduce", _reduce_reference, symbolic=_reduce_symbolic)
SCAN = Primitive("scan", _scan_reference)


def reduce(op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Reduces `axes` with `op`, keeping them with size 1. Half precision is reduced to a float32 result."""
    expect_type("the input", x, dtypes.ARITHMETIC if op in ("max", "min") else dtypes.NUMBERS)
    axes = tuple(sorted(normal_axes(axes, x.rank)))
    if not axes:
        return widen(x)
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
    return apply(REDUCE, [x], (dtypes.widened(x.dtype), shape), op=op, axes=axes)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce("sum", x, axes) / dims.product(x.shape[axis] for axis in normal_axes(axes, x.rank))


def scan(op: Literal["sum", "product", "log_sum_exp"], x: Tensor) -> Tensor:
    """Returns the inclusive prefix scan along the last axis. Floats are accumulated in float64."""
    expect_type("the input", x, dtypes.FLOATS if op == "log_sum_exp" else dtypes.NUMBERS)
    return apply(SCAN, [x], (x.dtype, x.shape), op=op, dtype=x.dtype)


def running_sum(x: Tensor) -> Tensor:
    return scan("sum", x)


def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Takes `indices` along `axis`. Negative ones count from the end, and one out of range fails the run."""
    expect_type("the indices", indices, dtypes.INDICES)
    axis = normal_axis(axis, x.rank)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return apply(GATHER, [x, indices], (x.dtype, shape), axis=axis)


def flat_index(coordinates: Sequence[Tensor], extents: Sequence[Dim]) -> Tensor:
    """Returns the int64 row-major index of `coordinates`, which broadcast, within the leading `extents`.

    Negative coordinates count from the end. One out of range fails the run, and yields -1 until then.
    """
    positions: list[Tensor] = []
    checks = []
    for coordinate, extent in zip(coordinates, extents, strict=False):
        expect_type("the indices", coordinate, dtypes.INDICES)
        index = cast(coordinate, INT64)
        checks.append((index >= -extent) & (index < extent))
        index = require(index, checks[-1], INDEX_OUT_OF_RANGE)
        index = where(index < 0, index + extent, index)
        positions.append(positions[-1] * extent + index if positions else index)
    return where(functools.reduce(Tensor.__and__, checks), positions[-1], -1)


def gather_at(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """Returns `x[coordinates]`, with one index tensor for each leading axis. The indices broadcast."""
    leading = len(coordinates)
    table = reshape(x, (dims.product(x.shape[:leading]), *x.shape[leading:]))
    return gather(table, flat_index(coordinates, x.shape))


def coordinates_along(indices: Tensor, axis: int) -> list[Tensor]:
    """Returns each element's own coordinates, with `indices` replacing the coordinate on `axis`."""
    coordinates = [iota(extent, other, indices.rank) for other, extent in enumerate(indices.shape)]
    coordinates[normal_axis(axis, indices.rank)] = indices
    return coordinates


def gather_along(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """Like numpy's `take_along_axis`, without its broadcasting."""
    return gather_at(x, coordinates_along(indices, axis))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    dtype = common_type(parts)
    # As in onnxruntime, an empty part need not have the others' shape.
    parts = [part for part in parts if not dims.same(part.size, 0)] or parts
    first = parts[0]
    axis = normal_axis(axis, first.rank)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        fits = part.rank == first.rank and part.shape[:axis] == before and part.shape[axis + 1 :] == after
        expect(fits, f"cannot join {dims.show(first.shape)} and {dims.show(part.shape)} on axis {axis}")
    parts = [part for part in parts if not dims.same(part.shape[axis], 0)] or [first]
    if len(parts) == 1:
        return parts[0]
    return apply(
        CONCAT, parts, (dtype, (*before, sum(part.shape[axis] for part in parts), *after)), axis=axis
    )


def iota(count: Dim, axis: int = -1, rank: int = 1) -> Tensor:
    """Returns the int64 values 0 to `count` - 1, along `axis` of a tensor whose other sizes are 1."""
    shape: list[Dim] = [1] * rank
    shape[axis] = count
    return reshape(apply(IOTA, [], (INT64, (count,)), count=count), shape)
