"""The core primitives, which constant folding has to recognise: views, elementwise ops, gather and concat.

Their shape rules, and the functions that trace them, are in `views.py`, `pointwise.py` and `generic.py`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import BOOL, DType, NDArray
from gpurt.errors import InvalidArgument
from gpurt.prims.scalars import SCALARS
from gpurt.prims.tensor import Primitive

INDEX_OUT_OF_RANGE = "an index is out of range"


def _view(name: str, meaning: Callable[..., NDArray]) -> Primitive:
    return Primitive(name, meaning, is_view=True, symbolic=meaning)


def slice_index(*, axis: int, start: int, count: int, step: int) -> tuple[slice, ...]:
    stop = start + count * step
    return (*[slice(None)] * axis, slice(start, stop if stop >= 0 else None, step) if count else slice(0))


RESHAPE = _view("reshape", lambda x, *, shape: x.reshape(shape))
PERMUTE = _view("permute", lambda x, *, axes: x.transpose(axes))
SLICE = _view("slice", lambda x, **where: x[slice_index(**where)])
BROADCAST = _view("broadcast", lambda x, *, shape: np.broadcast_to(x, shape))


def _each(function: Callable[..., Any], *operands: NDArray) -> Any:
    return np.frompyfunc(function, len(operands), 1)(*operands)


def _map(*operands: NDArray, op: str) -> Any:
    scalar, dtype = SCALARS[op], operands[0].dtype
    if dtype not in dtypes.HALVES:
        return scalar.numpy(*operands)
    result = scalar.numpy(*[operand.astype(np.float32) for operand in operands])
    return result if scalar.gives_bool else result.astype(dtype)


def _map_sizes(*operands: NDArray, op: str) -> Any:
    symbolic = SCALARS[op].symbolic
    return None if symbolic is None else _each(symbolic, *operands)


def _cast_sizes(x: NDArray, *, dtype: DType) -> Any:
    if dtype == BOOL:
        return _each(bool, x)
    limits = np.iinfo(dtype)
    return x if all(limits.min <= value <= limits.max for value in x.flat) else None


def _require(x: NDArray, condition: NDArray, *, message: str) -> NDArray:
    x, condition = np.broadcast_arrays(x, condition)
    if not condition.all():
        raise InvalidArgument(f"{message} (found {x[~condition].flat[0]})")
    return x.copy()


def _require_sizes(x: NDArray, condition: NDArray, *, message: str) -> NDArray:
    return _require(x, condition.astype(bool), message=message)


MAP = Primitive("map", _map, symbolic=_map_sizes)
CAST = Primitive("cast", lambda x, *, dtype, rounds=False: x.astype(dtype), symbolic=_cast_sizes)
WHERE = Primitive("where", np.where, symbolic=np.where)
REQUIRE = Primitive("require", _require, symbolic=_require_sizes)
ELEMENTWISE = (MAP, CAST, WHERE, REQUIRE)


def _gather(x: NDArray, indices: NDArray, *, axis: int) -> Any:
    indices = indices.astype(np.intp, copy=False)
    outside = (indices < -x.shape[axis]) | (indices >= x.shape[axis])
    if outside.any():
        raise InvalidArgument(f"{INDEX_OUT_OF_RANGE} (found {indices[outside].flat[0]})")
    # `np.take` would first copy all of a transposed table.
    rows = x[(slice(None),) * axis + (indices.reshape(-1),)]
    return rows.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _concat(*parts: NDArray, axis: int) -> NDArray:
    return np.concatenate(parts, axis)


GATHER = Primitive("gather", _gather, symbolic=_gather)
CONCAT = Primitive("concat", _concat, symbolic=_concat)
IOTA = Primitive("iota", lambda *, count: np.arange(count, dtype=np.int64))
