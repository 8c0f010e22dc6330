"""Runs a group of custom kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from gpurt.ep import Array, NodeGroup, PlanReport, copy_to, to_host
from gpurt.ep.arrays import read_only
from gpurt.prims.notes import Note
from gpurt.providers.computes.base import PluginCompute
from gpurt.providers.instance import SessionProvider
from gpurt.runtime.custom.kernel import BoundKernel


class CustomKernelGroup(PluginCompute):
    """Calls each node's kernel in turn, outside any plan."""

    def __init__(
        self,
        group: NodeGroup,
        provider: SessionProvider,
        kernels: Mapping[ir.Node, BoundKernel],
        notes: Sequence[Note],
    ) -> None:
        super().__init__(group, provider)
        self._call_kernel = provider.ep.bound("call_kernel")
        self._kernels, self._notes = kernels, tuple(notes)
        for node in group.nodes:
            bound = kernels[node]
            for index, value in enumerate(node.inputs):
                if value in group.constants and value is not None and index not in bound.host_inputs:
                    self._weights[value] = self._store_weight(value, narrow=not bound.takes_64_bits_anywhere)

    def reports(self) -> list[PlanReport]:
        steps = tuple(self._kernels[node].culprit for node in self._group.nodes)
        return [PlanReport(self._name, (), steps, self._notes)]

    def _compute(self, arrays: dict[ir.Value, Array], in_flight: list[Array]) -> None:
        constants, resources = self._group.constants, self._resources
        for node in self._group.nodes:
            bound = self._kernels[node]
            narrow = not bound.takes_64_bits_anywhere
            operands: list[Any] = []
            for index, value in enumerate(node.inputs):
                if value is None:
                    operands.append(None)
                elif index in bound.host_inputs:
                    on_host = constants[value] if value in constants else to_host(arrays[value])
                    operands.append(read_only(on_host))
                elif value in constants:
                    operands.append(self._weights[value])
                else:
                    operands.append(self._to_provider(value, arrays[value], in_flight, narrow=narrow))
            has_device_operand = operands and operands[0] is not None and 0 not in bound.host_inputs
            if bound.overwrites_first_input and has_device_operand:
                resources.synchronize()
                operands[0] = copy_to(operands[0], resources.memory)
            in_flight += [each for each in operands if each is not None]

            input_shapes = tuple(None if each is None else each.shape for each in operands)
            kernel, shapes = bound.prepare(input_shapes, operands)
            types = [
                resources.stored_type(dtype) if narrow and dtype is not None else dtype
                for dtype in bound.node_info.output_types
            ]
            results = self._call_kernel(kernel, operands, resources)
            checked = bound.check_results(results, self._kinds, types, shapes)
            made = {
                value: array for value, array in zip(node.outputs, checked, strict=True) if array is not None
            }
            # The kernel may write those buffers again, for a later node.
            if node is not self._group.nodes[-1]:
                resources.synchronize()
                made = {value: copy_to(array, resources.memory) for value, array in made.items()}
            arrays.update(made)
