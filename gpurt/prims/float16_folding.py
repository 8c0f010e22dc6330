"""Constant-folds float16 arithmetic with float32 intermediates, as plans compute it on run-time data.

So the norm of a weight does not overflow where the norm of an input would not.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpurt.dtypes import FLOAT16, FLOAT32, DType
from gpurt.prims.core import BROADCAST, CAST, CONCAT, PERMUTE, RESHAPE, SLICE
from gpurt.prims.tensor import Primitive, Tensor, TensorType

_ARITHMETIC_PRIMITIVES = frozenset(
    {"map", "cast", "where", "reduce", "pool", "arg_reduce", "scan", "softmax", "matmul", "convolve", "sort"}
)
_OVERFLOWING_OPS = frozenset({"multiply", "divide", "power", "exp", "sinh", "cosh"})
_MAX_VIEWS = 8  # looked through between two arithmetic steps


def fold_in_float32(
    apply: Callable[..., Tensor],
    primitive: Primitive,
    operands: Sequence[Tensor | None],
    result: TensorType,
    attributes: Mapping[str, Any],
) -> Tensor | None:
    """Folds a primitive from its operands' float32 values. Returns None if none was rounded to float16."""

    def cast(x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else apply(CAST, [x], (dtype, x.shape), dtype=dtype)

    def apply_in_float32(
        primitive: Primitive,
        operands: Sequence[Tensor | None],
        result: TensorType,
        attributes: Mapping[str, Any],
    ) -> Tensor:
        dtype = FLOAT32 if result[0] == FLOAT16 else result[0]
        retyped = {**attributes, "dtype": dtype} if "dtype" in attributes else attributes
        wide = [None if each is None else float32_value(each) for each in operands]
        return apply(primitive, wide, (dtype, result[1]), **retyped)

    def float32_value(x: Tensor) -> Tensor:
        if x.constant is None or x.constant.primitive is None or not _was_rounded(x):
            return cast(x, FLOAT32) if x.dtype == FLOAT16 else x
        sources = [each for each in x.constant.inputs if each is not None]
        if x.constant.primitive is CAST:
            return cast(sources[0], FLOAT32)
        return apply_in_float32(x.constant.primitive, sources, (x.dtype, x.shape), x.constant.attributes)

    given = [each for each in operands if each is not None]
    if primitive.name not in _ARITHMETIC_PRIMITIVES or not any(map(_was_rounded, given)):
        return None
    if primitive is CAST:
        wide = float32_value(given[0])
        return wide if wide.dtype == result[0] else apply(CAST, [wide], result, **attributes)
    return cast(apply_in_float32(primitive, operands, result, attributes), result[0])


def _was_rounded(x: Tensor, depth: int = _MAX_VIEWS) -> bool:
    """Whether a float16 constant may have overflowed. A lone sum does not count, so masks keep their form."""
    lazy = x.constant
    if x.dtype != FLOAT16 or lazy is None or lazy.primitive is None:
        return False
    if lazy.primitive in (RESHAPE, PERMUTE, SLICE, BROADCAST, CONCAT):
        return depth > 0 and any(each is not None and _was_rounded(each, depth - 1) for each in lazy.inputs)
    if lazy.primitive is CAST:
        return "rounds" not in lazy.attributes
    return lazy.primitive.name == "scan" or lazy.attributes.get("op") in _OVERFLOWING_OPS
