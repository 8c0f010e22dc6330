"""The core primitives, which constant folding has to recognise: views, elementwise ops, gather and concat.

Their shape rules, and the functions that trace them, are in `views.py`, `pointwise.py` and `generic.py`.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import BOOL, DType, NDArray
from gpurt.errors import InvalidArgument
from gpurt.prims.scalars import SCALARS
from gpurt.prims.tensor import Primitive

INDEX_OUT_OF_RANGE = "an index is out of range"


def _view_primitive(name: str, reference: Callable[..., NDArray]) -> Primitive:
    return Primitive(name, reference, is_view=True, symbolic=reference)


def slice_index(*, axis: int, start: int, count: int, step: int) -> tuple[slice, ...]:
    """Returns the numpy index for the attributes of a SLICE node."""
    stop = start + count * step
    return (*[slice(None)] * axis, slice(start, stop if stop >= 0 else None, step) if count else slice(0))


RESHAPE = _view_primitive("reshape", lambda x, *, shape: x.reshape(shape))
PERMUTE = _view_primitive("permute", lambda x, *, axes: x.transpose(axes))
SLICE = _view_primitive("slice", lambda x, **where: x[slice_index(**where)])
BROADCAST = _view_primitive("broadcast", lambda x, *, shape: np.broadcast_to(x, shape))


def _per_element(function: Callable[..., Any], *operands: NDArray) -> Any:
    return np.frompyfunc(function, len(operands), 1)(*operands)


def _map(*operands: NDArray, op: str) -> Any:
    """The reference implementation of the scalar operation `op`. Half precision is computed in float32."""
    scalar, dtype = SCALARS[op], operands[0].dtype
    if dtype not in dtypes.HALVES:
        return scalar.reference(*operands)
    result = scalar.reference(*[operand.astype(np.float32) for operand in operands])
    return result if scalar.returns_bool else result.astype(dtype)


def _map_symbolic(*operands: NDArray, op: str) -> Any:
    symbolic = SCALARS[op].symbolic
    return None if symbolic is None else _per_element(symbolic, *operands)


def _cast_symbolic(x: NDArray, *, dtype: DType) -> Any:
    """Casts an array of `Dim`s, or returns None if one does not fit the dtype."""
    if dtype == BOOL:
        return _per_element(bool, x)
    limits = np.iinfo(dtype)
    return x if all(limits.min <= value <= limits.max for value in x.flat) else None


def _require(x: NDArray, condition: NDArray, *, message: str) -> NDArray:
    """Returns a copy of `x`, or raises `message` if any of `condition` is false."""
    x, condition = np.broadcast_arrays(x, condition)
    if not condition.all():
        raise InvalidArgument(f"{message} (found {x[~condition].flat[0]})")
    return x.copy()


def _require_symbolic(x: NDArray, condition: NDArray, *, message: str) -> NDArray:
    return _require(x, condition.astype(bool), message=message)


MAP = Primitive("map", _map, symbolic=_map_symbolic)
CAST = Primitive(
    "cast", lambda x, *, dtype, rounds=False, exact=False: x.astype(dtype), symbolic=_cast_symbolic
)
WHERE = Primitive("where", np.where, symbolic=np.where)
REQUIRE = Primitive("require", _require, symbolic=_require_symbolic)
ELEMENTWISE = (MAP, CAST, WHERE, REQUIRE)


def _gather(x: NDArray, indices: NDArray, *, axis: int) -> Any:
    indices = indices.astype(np.intp, copy=False)
    if x.flags.c_contiguous and x.size and indices.ndim:
        with contextlib.suppress(IndexError):  # the check below names the index
            return x.take(indices, axis)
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
