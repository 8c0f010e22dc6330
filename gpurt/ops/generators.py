"""Operators that make a tensor from a description of it. Constant nodes become weights on loading."""

import math

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.size_formulas import derived_numbers

_LONGEST_SYMBOLIC_RANGE = 2**22


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    extents = p.known_dims(shape)
    p.expect(all(extent >= 0 for extent in extents), f"the shape {dims.show(extents)} has a negative size")
    return p.broadcast(
        p.literal(0, dtypes.FLOAT32) if value is None else p.reshape(p.literal(value), ()), extents
    )


@operator("Range", since=11)
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    """Range. Half precision is always computed in float32, whatever `stash_type` allows."""
    dtype = p.common_type([start, limit, delta])
    p.expect_type("start", start, dtypes.NUMBERS)
    start, limit, delta = (p.reshape(x, ()) for x in (start, limit, delta))
    steps = p.cast(p.iota(max(_range_length(start, limit, delta), 0)), dtypes.widened(dtype))
    steps = steps if _is_constant(delta, 1) else steps * p.widen(delta)
    is_from_zero = _is_constant(start, 0) and (dtype in dtypes.INTEGERS or _is_constant(delta, 1))
    return p.cast(steps if is_from_zero else p.widen(start) + steps, dtype)


def _is_constant(scalar: Tensor, value: int) -> bool:
    return scalar.constant is not None and p.known_value(scalar).item() == value


def _range_length(start: Tensor, limit: Tensor, delta: Tensor) -> dims.Dim:
    """Returns the number of elements of a Range. It stays symbolic if it comes from sizes, even as floats."""
    if start.dtype in dtypes.FLOATS:
        low, high, stride = (p.cast(x, dtypes.FLOAT64) for x in (start, limit, delta))
        if (derived := derived_numbers((high - low) / stride, _ceiling)) and derived[0] > 0:
            return derived[0]
    first, end, step = (p.known_value(x).item() for x in (start, limit, delta))
    p.expect(step != 0, "delta is zero")
    if start.dtype in dtypes.FLOATS:
        p.expect(math.isfinite((end - first) / step), f"there is no range from {first} to {end} by {step}")
        return math.ceil(float(end - first) / float(step))
    count: dims.Dim = -((first - end) // step)
    # The bounds of two large numbers say nothing of their difference, and memory is sized by bounds.
    return int(count) if dims.upper_bound(count) > _LONGEST_SYMBOLIC_RANGE else count


def _ceiling(steps: float) -> int:
    """Rounds a Range's number of steps up, or returns 0 if it is not positive or is too large."""
    return math.ceil(steps) if 0 < steps < _LONGEST_SYMBOLIC_RANGE else 0


@operator("EyeLike", since=9)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    p.expect_rank("the input", x, 2)
    on_diagonal = p.equal(p.iota(x.shape[1]) - p.iota(x.shape[0], 0, 2), k)
    return p.cast(on_diagonal, x.dtype if dtype is None else dtypes.from_onnx(dtype))


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int, *, from_end: bool) -> Tensor:
    axis = p.normal_axis(axis, indices.rank + 1)
    p.expect_type("depth", depth, dtypes.NUMBERS)
    classes = p.known_value(p.reshape(depth, ())).item()
    if depth.dtype in dtypes.FLOATS:
        p.expect(math.isfinite(classes), f"depth is {classes}")
        classes = int(classes)
    p.expect(classes > 0, f"depth must be positive, not {dims.traced_value(classes)}")
    p.expect_shape("values", values, (2,))
    chosen = p.cast(p.unsqueeze(indices, axis), dtypes.INT64)
    if from_end and indices.dtype.kind != "u":
        chosen = p.where(chosen < 0, chosen + classes, chosen)
    is_on = p.equal(chosen, p.iota(classes, axis, chosen.rank))
    return p.where(is_on, p.narrow(values, 0, 1, 1), p.narrow(values, 0, 0, 1))


@operator("OneHot", since=9)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    return _one_hot(indices, depth, values, axis, from_end=False)


@operator("OneHot", since=11)
def one_hot_from_either_end(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    return _one_hot(indices, depth, values, axis, from_end=True)
