"""ONNX sequences and empty optionals, which are passed as 0-d host arrays with dtypes of their own.

A sequence that a trace builds is a `MAKE_SEQUENCE` node, which operators look through and no backend ever
sees. Any other is opaque until the model runs. An optional that has a value is just that value.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpurt.dtypes import DType, NDArray
from gpurt.prims.tape import literal, record
from gpurt.prims.tensor import Primitive, Tensor

SEQUENCE: DType = np.dtype([("sequence", object)])
EMPTY_OPTIONAL: DType = np.dtype([("empty optional", np.uint8)])
CONTAINERS = frozenset({SEQUENCE, EMPTY_OPTIONAL})

MAKE_SEQUENCE = Primitive("make_sequence", None)


def make_sequence(items: Sequence[Tensor]) -> Tensor:
    return record(MAKE_SEQUENCE, items, [(SEQUENCE, ())])[0]


def traced_items(sequence: Tensor) -> list[Tensor] | None:
    """Returns the sequence's tensors if this trace built it, and otherwise None."""
    node = sequence.node
    return node.operands if node is not None and node.primitive is MAKE_SEQUENCE else None


def empty_optional() -> Tensor:
    return literal(np.zeros((), EMPTY_OPTIONAL))


def box(arrays: Iterable[Any]) -> NDArray:
    """Wraps arrays as a run-time sequence value, without copying or moving them."""
    sequence = np.empty((), SEQUENCE)
    sequence["sequence"][()] = tuple(arrays)
    return sequence


def unbox(sequence: Any) -> tuple[Any, ...]:
    """Returns the arrays of a run-time sequence value."""
    arrays: tuple[Any, ...] = sequence["sequence"][()]
    return arrays
