"""Computes a constant a slab at a time, so that no merged, permuted or cast weight is whole in memory."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from gpurt import dims
from gpurt.dtypes import NDArray
from gpurt.prims.core import CAST, CONCAT, MAP, PERMUTE, RESHAPE, SLICE, WHERE
from gpurt.prims.tensor import Recipe

_Extents: TypeAlias = tuple[int, ...]
_Cutter: TypeAlias = Callable[[int, int], NDArray]  # from a start and a stop along one axis to that part

_MAX_STEPS = 64  # a recipe that uses a part twice would otherwise be followed exponentially often
_MAX_SPARE = 1 << 16  # elements that a cut through a reshape may compute in vain


def slabs(recipe: Recipe, shape: _Extents, size: int) -> Iterator[NDArray]:
    """Arrays of about `size` elements, maybe strided, whose C orders one after another are the value's."""
    total = math.prod(shape)
    if total <= 1 or (total <= size and not _takes_a_part(recipe)):
        yield recipe.evaluate()
        return
    axis = next(axis for axis, extent in enumerate(shape) if extent > 1)
    cut, step = _cutter(recipe, shape, axis, iter(range(_MAX_STEPS))), max(size * shape[axis] // total, 1)
    for start in range(0, shape[axis], step):
        yield cut(start, min(start + step, shape[axis]))


def _takes_a_part(recipe: Recipe) -> bool:
    """Whether it views a slice of another constant, as each layer's share of stacked weights does."""
    while recipe.primitive in (PERMUTE, RESHAPE):
        operand: Any = recipe.inputs[0]
        recipe = operand.constant
    return recipe.primitive is SLICE


def _cutter(recipe: Recipe, shape: _Extents, axis: int, steps: Iterator[int]) -> _Cutter:
    operands: Any = recipe.inputs

    def inner(operand: Any, along: int) -> _Cutter:
        return _cutter(operand.constant, operand.shape, along, steps)

    if recipe.value is None and next(steps, None) is not None:
        primitive, attributes = recipe.primitive, recipe.attributes
        if primitive is PERMUTE:
            source = inner(operands[0], attributes["axes"][axis])
            return lambda start, stop: source(start, stop).transpose(attributes["axes"])
        if primitive is SLICE and attributes["step"] == 1 and attributes["count"]:
            first, source = attributes["start"], inner(operands[0], attributes["axis"])
            if attributes["axis"] == axis:
                return lambda start, stop: source(first + start, first + stop)
            part = source(first, first + attributes["count"])
            return lambda start, stop: part[(*[slice(None)] * axis, slice(start, stop))]
        if primitive is CONCAT and attributes["axis"] % len(shape) == axis:
            return _joined([inner(x, axis) for x in operands], [x.shape[axis] for x in operands], axis)
        if primitive in (CONCAT, MAP, CAST, WHERE):
            back = axis - len(shape)  # broadcasting counts axes from the last
            cut = [x for x in operands if len(x.shape) >= -back and x.shape[back] == shape[axis]]
            parts = {x.constant.key: inner(x, len(x.shape) + back) for x in cut}
            whole = {x.constant.key: x.constant.evaluate() for x in operands if x.constant.key not in parts}
            return lambda start, stop: recipe._compute(
                whole | {key: part(start, stop) for key, part in parts.items()}
            )
        if primitive is RESHAPE and (along := _same_cut(operands[0].shape, shape, axis)) is not None:
            return _reshaped(
                inner(operands[0], along), math.prod(operands[0].shape[along + 1 :]), shape, axis
            )
    value = recipe.evaluate()
    return lambda start, stop: value[(*[slice(None)] * axis, slice(start, stop))]


def _joined(parts: list[_Cutter], extents: list[int], axis: int) -> _Cutter:
    limits = list(itertools.pairwise(itertools.accumulate(extents, initial=0)))

    def cut(start: int, stop: int) -> NDArray:
        pieces = [
            part(max(start, low) - low, min(stop, high) - low)
            for part, (low, high) in zip(parts, limits, strict=True)
            if max(start, low) < min(stop, high)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)

    return cut


def _same_cut(source: _Extents, shape: _Extents, axis: int) -> int | None:
    """The source's axis that has as many elements before it, if it can be cut finely enough."""
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    for along in range(len(source)):
        if math.prod(source[:along]) == before and math.prod(source[along + 1 :]) <= max(after, _MAX_SPARE):
            return along
    return None


def _reshaped(source: _Cutter, source_row: int, shape: _Extents, axis: int) -> _Cutter:
    before, row = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])

    def cut(start: int, stop: int) -> NDArray:
        first, skipped = divmod(start * row, source_row)
        flat = source(first, dims.ceil_div(stop * row, source_row)).reshape(before, -1)
        kept = flat[:, skipped : skipped + (stop - start) * row]
        return kept.reshape(*shape[:axis], stop - start, *shape[axis + 1 :])

    return cut
