"""Makes up a plan's outputs in a dry run, so that planning can go on past a graph break.

Sizes, counters and conditions come from small tensors, so those are computed with numpy. Every other result
is filled with ones. A boolean that is filled is true only at first, so that a loop runs and then ends.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpurt import dims, errors
from gpurt.dtypes import BOOL, NDArray
from gpurt.ep import Array, to_host
from gpurt.plan.plan import Plan
from gpurt.prims import Node, Tensor
from gpurt.prims.custom_call import CUSTOM_CALL
from gpurt.prims.node_errors import NODE_ERRORS

_MOST_COMPUTED = 1 << 14  # elements
_TRUE_RUNS = 2
_MOST_RUNS = 1 << 12


class PlaceholderOutputs:
    """Returns outputs of the right shapes and dtypes for each run of a plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._runs = plan, 0

    def __call__(self, inputs: Sequence[Array], symbol_values: Sequence[int]) -> list[Array | None]:
        self._runs += 1
        if self._runs > _MOST_RUNS:
            raise errors.Fail(f"a dry run follows a loop for at most {_MOST_RUNS:,} iterations")
        values = dict(zip(self._plan.inputs, map(to_host, inputs), strict=True))
        for node in self._plan.nodes:
            # Placeholders may be values that the node refuses.
            with contextlib.suppress(*NODE_ERRORS), np.errstate(all="ignore"):
                _compute_if_small(node, values, symbol_values)

        def output(tensor: Tensor) -> NDArray:
            if (value := _known_value(tensor, values, symbol_values)) is not None:
                return value
            fill = np.array(tensor.dtype != BOOL or self._runs <= _TRUE_RUNS).astype(tensor.dtype)
            return np.broadcast_to(fill, dims.evaluate_shape(tensor.shape, symbol_values))

        return [None if tensor is None else output(tensor) for tensor in self._plan.outputs]


def _compute_if_small(node: Node, values: dict[Tensor, NDArray], symbol_values: Sequence[int]) -> None:
    """Adds the node's results to `values`, if its tensors are small and its operands are known."""
    reference = node.primitive.reference
    if reference is None or node.primitive is CUSTOM_CALL:
        return
    if not all(_is_small(x, symbol_values) for x in (*node.operands, *node.outputs)):
        return
    operands = {x: _known_value(x, values, symbol_values) for x in node.operands}
    if any(value is None for value in operands.values()):
        return
    attributes: dict[str, Any] = {k: dims.substitute(v, symbol_values) for k, v in node.attributes.items()}
    if node.primitive.updates:
        attributes["in_place"] = set()
    results = reference(*(None if x is None else operands[x] for x in node.inputs), **attributes)
    for x, result in zip(node.outputs, results if len(node.outputs) > 1 else [results], strict=True):
        values[x] = np.asarray(result, x.dtype)


def _known_value(x: Tensor, values: dict[Tensor, NDArray], symbol_values: Sequence[int]) -> NDArray | None:
    if x.host is not None:
        return np.array(dims.evaluate_shape(tuple(x.host.flat), symbol_values), x.dtype).reshape(x.host.shape)
    if x.constant is not None and _is_small(x, symbol_values):
        return x.constant.evaluate()
    return values.get(x)


def _is_small(x: Tensor, symbol_values: Sequence[int]) -> bool:
    return math.prod(dims.evaluate_shape(x.shape, symbol_values)) <= _MOST_COMPUTED
