"""Tells the huge or infinite numbers that a mask puts into a tensor on purpose from computed ones.

A fill starts in a constant or an input, and stays one while nodes move it or add it to other numbers.
"""

from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import NDArray

LEAST_FILL = 5000  # BERT's is -10,000, and a score is added to it

_MOVEMENTS = {
    *("Cast", "CastLike", "Identity", "Where", "Neg", "Expand", "Tile", "Trilu", "Pad", "Concat", "Split"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Dropout", "TopK", "LogSoftmax"),
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "ReduceMin", "ReduceMax"),
}
_ARITHMETIC = {"Add", "Sub", "Sum", "Max", "Min", "Clip"}
_SCALINGS = {"Mul", "Div"}


def is_float_tensor(value: Any) -> TypeGuard[NDArray]:
    return isinstance(value, np.ndarray) and value.dtype in dtypes.FLOATS


def is_fill_constant(value: Any) -> bool:
    """Whether a constant's huge elements are all one number, of a kind that masks use."""
    huge = np.unique(_huge_elements(value))
    return huge.size == 1 and bool(huge[0] < 0 or np.isinf(huge[0]) or value.size == 1)


def is_mask_input(name: str, value: Any) -> bool:
    """Whether an input is an additive mask: by its name, or since it holds only zeros and a fill."""
    huge = _huge_elements(value)
    if not (huge.size and (huge < 0).all()):
        return False
    return "mask" in name.lower() or "bias" in name.lower() or np.count_nonzero(value) == huge.size


def may_pass_fills(op_type: str, result: NDArray) -> bool:
    """Whether the result's huge elements could be fills, before its operands are looked at."""
    if op_type not in (*_MOVEMENTS, *_ARITHMETIC, *_SCALINGS, "ConstantOfShape"):
        return False
    huge = _huge_elements(result)
    return bool(huge.size and ((huge < 0).all() or (huge > 0).all()))


def passes_fills(op_type: str, fills: Mapping[str, NDArray], others: Mapping[str, Any]) -> bool:
    """Whether a node hands on the fills of its operands, given those that hold some and the others."""
    if op_type == "ConstantOfShape":
        return True
    if not fills or op_type in _MOVEMENTS:
        return bool(fills)
    is_mask = any(each.size > 1 for each in fills.values())  # a lone number may be a bound or a factor
    if op_type in _ARITHMETIC:
        return is_mask or all(np.size(each) == 1 for each in others.values())
    return all((is_mask and each.size == 1) or np.isin(each, (-1, 0, 1)).all() for each in others.values())


def _huge_elements(value: Any) -> NDArray:
    if not is_float_tensor(value):
        return np.empty(0)
    numbers = value.astype(dtypes.widened(value.dtype), copy=False)
    return np.asarray(numbers[np.abs(numbers) >= LEAST_FILL])
