"""The primitive that calls a user's custom kernel, which is opaque to every pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpurt.dtypes import NDArray
from gpurt.prims.tape import record
from gpurt.prims.tensor import Primitive, Tensor, TensorType


@dataclass(frozen=True)
class CustomCallTarget:
    """The custom kernel that a call node runs."""

    name: str
    # Takes the operands as arrays of the backend's own kind, and returns a checked array for each result.
    function: Callable[[Sequence[Any], tuple[type, ...]], list[Any]]
    overwrites_first_input: bool


def _call_on_host(*operands: NDArray | None, opaque: CustomCallTarget) -> Any:
    """Calls the kernel on read-only numpy operands, and returns results that alias nothing else."""
    arrays = [None if operand is None else np.asarray(operand, order="C").view() for operand in operands]
    for array in arrays:
        if array is not None:
            array.flags.writeable = False
    if opaque.overwrites_first_input and arrays[0] is not None:
        arrays[0] = arrays[0].copy()
    # A kernel may return an operand, or a buffer that it will write again.
    results = opaque.function(arrays, (np.ndarray, np.generic))
    is_private = opaque.overwrites_first_input and np.may_share_memory(results[0], arrays[0])
    fresh = [each if index == 0 and is_private else np.array(each) for index, each in enumerate(results)]
    return fresh[0] if len(fresh) == 1 else fresh


CUSTOM_CALL = Primitive("call", _call_on_host)


def custom_call(
    opaque: CustomCallTarget, operands: Sequence[Tensor | None], results: Sequence[TensorType]
) -> tuple[Tensor, ...]:
    """Records a call of a custom kernel. It is never folded, since a kernel need not be a pure function."""
    return record(CUSTOM_CALL, operands, results, opaque=opaque)
