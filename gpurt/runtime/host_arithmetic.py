"""Finds the outputs of a plan that are arithmetic on a few host integers, such as a loop's condition.

The host computes those itself. On a device, reading one back would cost a wait for all the queued work.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gpurt import dims, dtypes
from gpurt.ep import Array
from gpurt.prims import Node, Tensor, core

# Returns a value, from a run's inputs and symbol values.
HostFormula: TypeAlias = Callable[[Sequence[Array], Sequence[int]], Any]

_MAX_ELEMENTS = 8
_MAX_NODES = 32  # evaluated for one output, in each run


def host_formula(result: Tensor, known: Callable[[Tensor], HostFormula | None]) -> HostFormula | None:
    """Returns a function that computes `result` with numpy, or None if that is work for the device.

    `known` returns the formula of a tensor whose value the host already has.
    """
    budget = iter(range(_MAX_NODES))

    def find(tensor: Tensor) -> HostFormula | None:
        is_small = dims.is_static(tensor.shape) and tensor.size <= _MAX_ELEMENTS
        if not (is_small and (tensor.dtype in dtypes.INDICES or tensor.dtype == dtypes.BOOL)):
            return None
        if (node := tensor.node) is None:
            return known(tensor)
        if not _is_arithmetic(node) or next(budget, None) is None:
            return None
        operands = [formula for each in node.operands if (formula := find(each))]
        if len(operands) < len(node.operands):
            return None
        assert node.primitive.reference is not None
        compute = functools.partial(node.primitive.reference, **node.attributes)
        return lambda *run: np.asarray(compute(*[operand(*run) for operand in operands]), order="C")

    formula = find(result)
    return None if formula is None else np.errstate(all="ignore")(formula)


def _is_arithmetic(node: Node) -> bool:
    """Whether the node is one that cannot fail, and whose attributes are the same in every run."""
    primitive = node.primitive
    is_simple = primitive.is_view or primitive in (core.MAP, core.CAST, core.WHERE, core.CONCAT)
    return is_simple and dims.is_static(node.attributes)
