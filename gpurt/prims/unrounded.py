"""Folds float16 constants with float32's range between the steps, as plans do for data.

So the norm of a weight does not overflow where the norm of an input would not.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpurt.dtypes import FLOAT16, FLOAT32, DType
from gpurt.prims.core import BROADCAST, CAST, CONCAT, PERMUTE, RESHAPE, SLICE
from gpurt.prims.tensor import Primitive, Tensor, TensorType

_COMPUTING = frozenset(
    {"map", "cast", "where", "reduce", "pool", "position", "scan", "softmax", "matmul", "convolve", "sort"}
)
_AMPLIFYING = frozenset({"multiply", "divide", "power", "exp", "sinh", "cosh"})
_MAX_MOVEMENTS = 8  # between two steps


def fold_unrounded(
    apply: Callable[..., Tensor],
    primitive: Primitive,
    operands: Sequence[Tensor | None],
    result: TensorType,
    attributes: Mapping[str, Any],
) -> Tensor | None:
    """The result of a primitive on constants, from what those were before they were rounded, if any was."""

    def cast(x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else apply(CAST, [x], (dtype, x.shape), dtype=dtype)

    def in_float32(
        primitive: Primitive,
        operands: Sequence[Tensor | None],
        result: TensorType,
        attributes: Mapping[str, Any],
    ) -> Tensor:
        dtype = FLOAT32 if result[0] == FLOAT16 else result[0]
        retyped = {**attributes, "dtype": dtype} if "dtype" in attributes else attributes
        wide = [None if each is None else unrounded(each) for each in operands]
        return apply(primitive, wide, (dtype, result[1]), **retyped)

    def unrounded(x: Tensor) -> Tensor:
        if x.constant is None or x.constant.primitive is None or not _was_rounded(x):
            return cast(x, FLOAT32) if x.dtype == FLOAT16 else x
        sources = [each for each in x.constant.inputs if each is not None]
        if x.constant.primitive is CAST:
            return cast(sources[0], FLOAT32)
        return in_float32(x.constant.primitive, sources, (x.dtype, x.shape), x.constant.attributes)

    given = [each for each in operands if each is not None]
    if primitive.name not in _COMPUTING or not any(map(_was_rounded, given)):
        return None
    if primitive is CAST:
        wide = unrounded(given[0])
        return wide if wide.dtype == result[0] else apply(CAST, [wide], result, **attributes)
    return cast(in_float32(primitive, operands, result, attributes), result[0])


def _was_rounded(x: Tensor, depth: int = _MAX_MOVEMENTS) -> bool:
    """Whether the constant may have lost range. A lone sum does not count, so that masks keep their form."""
    recipe = x.constant
    if x.dtype != FLOAT16 or recipe is None or recipe.primitive is None:
        return False
    if recipe.primitive in (RESHAPE, PERMUTE, SLICE, BROADCAST, CONCAT):
        return depth > 0 and any(_was_rounded(each, depth - 1) for each in recipe.inputs if each is not None)
    if recipe.primitive is CAST:
        return "rounds" not in recipe.attributes
    return recipe.primitive.name == "scan" or recipe.attributes.get("op") in _AMPLIFYING
