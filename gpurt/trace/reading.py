"""Computes shapes and indices from small graph inputs while tracing, which avoids a graph break."""

from collections.abc import Callable, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx_ir as ir

from gpurt import dims, dtypes, prims
from gpurt.dtypes import NDArray
from gpurt.prims import Tensor

_SHAPE_SIZED = 8  # the most elements in a tensor that counts as a shape


class InputReader:
    """Evaluates tensors from this run's inputs, so that one trace finds all inputs whose values matter."""

    def __init__(self, inputs: Mapping[ir.Value, Tensor], read: Callable[[ir.Value], NDArray]) -> None:
        self._inputs = {tensor: value for value, tensor in inputs.items()}
        self._read = read
        self._values: dict[Tensor, NDArray] = {}
        self.wanted: list[ir.Value] = []

    def try_evaluate(self, tensor: Tensor, operands: Sequence[Tensor | None]) -> NDArray | None:
        """Returns the value of `tensor` for a call with these operands, or None if it needs the device."""
        source = prims.unreshaped(tensor)
        if source not in self._inputs:
            # What an operator computes itself is work for the device, however small its inputs.
            is_operand = any(each is not None and prims.unreshaped(each) is source for each in operands)
            dependencies = self._shape_arithmetic(source) if is_operand else None
            if dependencies is None:
                return None
            for each in TopologicalSorter(dependencies).static_order():
                self._evaluate(each)
        value = self._evaluate(source).reshape([dims.traced_value(dim) for dim in tensor.shape])
        # Nothing guards the value, so only a trace that is going to be thrown away may have it.
        return value if self.wanted else None

    def _shape_arithmetic(self, result: Tensor) -> dict[Tensor, list[Tensor]] | None:
        """Returns the dependency graph of `result`, if it is only arithmetic on a few integers."""
        dependencies: dict[Tensor, list[Tensor]] = {}
        pending = [result]
        while pending:
            tensor = pending.pop()
            if tensor in dependencies or tensor in self._values or tensor.host is not None:
                continue
            node = tensor.node
            is_small = dims.is_static(tensor.shape) and tensor.size <= _SHAPE_SIZED
            is_flag = tensor.dtype == dtypes.BOOL and (
                tensor not in self._inputs or dims.same(tensor.size, 1)
            )
            if not (is_small and (tensor.dtype in dtypes.INDICES or is_flag)):
                return None
            if node and (
                node.primitive.symbolic is None
                or node.primitive is prims.REDUCE
                or not dims.is_static(node.attributes)
            ):
                return None
            dependencies[tensor] = node.operands if node else []
            pending += dependencies[tensor]
        return dependencies

    def _evaluate(self, tensor: Tensor) -> NDArray:
        """Returns a tensor's value, cached. Its operands must have been evaluated."""
        if tensor not in self._values:
            self._values[tensor] = np.asarray(self._compute(tensor))
        return self._values[tensor]

    def _compute(self, tensor: Tensor) -> Any:
        """Computes a tensor's value with numpy, and records any graph input that it reads."""
        if tensor.constant is not None:
            return tensor.constant.evaluate()
        if tensor.host is not None:
            return np.array(list(map(dims.traced_value, tensor.host.flat)), tensor.dtype).reshape(
                tensor.host.shape
            )
        if tensor.node is None:
            self.wanted.append(self._inputs[tensor])
            return self._read(self._inputs[tensor])
        node = tensor.node
        assert node.primitive.reference is not None
        with np.errstate(all="ignore"):
            return node.primitive.reference(*map(self._evaluate, node.operands), **node.attributes)
