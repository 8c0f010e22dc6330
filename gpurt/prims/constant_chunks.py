"""Evaluates a lazy constant in chunks, so no concatenated, permuted or cast weight is whole in memory."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from gpurt import dims
from gpurt.dtypes import NDArray
from gpurt.prims.core import CAST, CONCAT, MAP, PERMUTE, RESHAPE, SLICE, WHERE
from gpurt.prims.tensor import LazyConstant

_Extents: TypeAlias = tuple[int, ...]
_Slicer: TypeAlias = Callable[[int, int], NDArray]  # computes the slice from start to stop along one axis

_MAX_STEPS = 64  # a constant that uses an input twice would otherwise be visited exponentially often
_MAX_WASTED = 1 << 16  # extra elements that a slice through a reshape may compute


def evaluate_in_chunks(constant: LazyConstant, shape: _Extents, size: int) -> Iterator[NDArray]:
    """Yields the constant's elements in C order, as arrays of about `size` elements that may be strided."""
    total = math.prod(shape)
    if total <= 1 or (total <= size and not _is_view_of_slice(constant)):
        yield constant.evaluate()
        return
    axis = next(axis for axis, extent in enumerate(shape) if extent > 1)
    compute_slice = _make_slicer(constant, shape, axis, iter(range(_MAX_STEPS)))
    step = max(size * shape[axis] // total, 1)
    for start in range(0, shape[axis], step):
        yield compute_slice(start, min(start + step, shape[axis]))


def _is_view_of_slice(constant: LazyConstant) -> bool:
    """Whether the constant views a slice of another, as each layer's share of stacked weights does."""
    while constant.primitive in (PERMUTE, RESHAPE):
        operand: Any = constant.inputs[0]
        constant = operand.constant
    return constant.primitive is SLICE


def _make_slicer(constant: LazyConstant, shape: _Extents, axis: int, steps: Iterator[int]) -> _Slicer:
    """Returns a function that computes one slice of the constant along `axis`, and little else."""
    operands: Any = constant.inputs

    def operand_slicer(operand: Any, along: int) -> _Slicer:
        return _make_slicer(operand.constant, operand.shape, along, steps)

    if constant.value is None and next(steps, None) is not None:
        primitive, attributes = constant.primitive, constant.attributes
        if primitive is PERMUTE:
            source = operand_slicer(operands[0], attributes["axes"][axis])
            return lambda start, stop: source(start, stop).transpose(attributes["axes"])
        if primitive is SLICE and attributes["step"] == 1 and attributes["count"]:
            first, source = attributes["start"], operand_slicer(operands[0], attributes["axis"])
            if attributes["axis"] == axis:
                return lambda start, stop: source(first + start, first + stop)
            part = source(first, first + attributes["count"])
            return lambda start, stop: part[(*[slice(None)] * axis, slice(start, stop))]
        if primitive is CONCAT and attributes["axis"] % len(shape) == axis:
            return _concat_slicer(
                [operand_slicer(x, axis) for x in operands], [x.shape[axis] for x in operands], axis
            )
        if primitive in (CONCAT, MAP, CAST, WHERE):
            back = axis - len(shape)  # broadcasting counts axes from the last
            sliced = [x for x in operands if len(x.shape) >= -back and x.shape[back] == shape[axis]]
            parts = {x.constant.key: operand_slicer(x, len(x.shape) + back) for x in sliced}
            whole = {x.constant.key: x.constant.evaluate() for x in operands if x.constant.key not in parts}
            return lambda start, stop: constant._compute(
                whole | {key: part(start, stop) for key, part in parts.items()}
            )
        if primitive is RESHAPE and (along := _source_axis(operands[0].shape, shape, axis)) is not None:
            return _reshape_slicer(
                operand_slicer(operands[0], along), math.prod(operands[0].shape[along + 1 :]), shape, axis
            )
    value = constant.evaluate()
    return lambda start, stop: value[(*[slice(None)] * axis, slice(start, stop))]


def _concat_slicer(parts: list[_Slicer], extents: list[int], axis: int) -> _Slicer:
    limits = list(itertools.pairwise(itertools.accumulate(extents, initial=0)))

    def compute_slice(start: int, stop: int) -> NDArray:
        pieces = [
            part(max(start, low) - low, min(stop, high) - low)
            for part, (low, high) in zip(parts, limits, strict=True)
            if max(start, low) < min(stop, high)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)

    return compute_slice


def _source_axis(source: _Extents, shape: _Extents, axis: int) -> int | None:
    """Returns the axis of a reshape's input that can be sliced in place of its output's `axis`, or None."""
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    for along in range(len(source)):
        if math.prod(source[:along]) == before and math.prod(source[along + 1 :]) <= max(after, _MAX_WASTED):
            return along
    return None


def _reshape_slicer(source: _Slicer, source_row: int, shape: _Extents, axis: int) -> _Slicer:
    before, row = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])

    def compute_slice(start: int, stop: int) -> NDArray:
        first, skipped = divmod(start * row, source_row)
        flat = source(first, dims.ceil_div(stop * row, source_row)).reshape(before, -1)
        kept = flat[:, skipped : skipped + (stop - start) * row]
        return kept.reshape(*shape[:axis], stop - start, *shape[axis + 1 :])

    return compute_slice
