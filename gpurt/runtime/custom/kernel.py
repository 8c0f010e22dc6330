"""Creates and calls the custom kernel that was chosen for a node, and checks its outputs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gpurt import errors
from gpurt.dtypes import DType, NDArray
from gpurt.ep.arrays import HOST, Array, DeviceArray, MemorySpace, copy_to, read_only, to_host
from gpurt.ep.custom_kernels import CallKernel, CustomKernel, KernelInfo
from gpurt.ep.custom_schemas import InferredShape, OperatorDefinition
from gpurt.runtime.custom.catalog import NodeInfo
from gpurt.runtime.plugin_errors import blamed, blaming

Shapes: TypeAlias = tuple[tuple[int, ...] | None, ...]
InferredShapes: TypeAlias = tuple[InferredShape, ...]

_KERNELS_KEPT = 64  # for one node, where each is tied to its shapes


class BoundKernel:
    """A custom kernel bound to one node. It caches the callables that the kernel's factory creates."""

    def __init__(
        self,
        kernel: CustomKernel,
        definition: OperatorDefinition,
        node_info: NodeInfo,
        info: KernelInfo,
        scope: Callable[[], Any],
        call_kernel: CallKernel,
        memory: MemorySpace,
    ) -> None:
        self.node_info = node_info
        self._call_kernel, self._memory = call_kernel, memory
        self.overwrites_first_input = kernel.can_alias_first_input
        self.takes_64_bits_anywhere = kernel.supports_64bit_tensors_via_emulation
        self.host_inputs = {
            index for index in kernel.required_constant_cpu_inputs if 0 <= index < len(node_info.inputs)
        }
        self.has_constant_host_inputs = all(
            node_info.inputs[i] is None or node_info.constants[i] is not None for i in self.host_inputs
        )
        self.shape_inferrer = kernel.shape_inferrer or definition.shape_inferrer
        self.culprit = f"the custom kernel of the {node_info.label}"
        self._most_results = max(len(node_info.outputs), len(definition.schema.outputs))
        self._is_dynamic = kernel.description.allow_dynamic_input_shapes
        self._make = functools.lru_cache(_KERNELS_KEPT)(
            functools.partial(_create_kernel, kernel, info, self.culprit, scope)
        )

    def make_early(self) -> None:
        """Calls the kernel's factory at session creation, if enough is known by then."""
        node_info = self.node_info
        if self._is_dynamic:
            self._make(None, None)
        elif node_info.has_fixed_shapes and self.has_constant_host_inputs:
            self.prepare(tuple(node_info.fixed_shapes), node_info.constants)

    def prepare(
        self, shapes: Shapes, values: Sequence[NDArray | None]
    ) -> tuple[Callable[..., Any], InferredShapes | None]:
        """Returns the callable for these input shapes, and its output shapes if they can be inferred.

        `values` holds at least the host inputs.
        """
        outputs = None
        if self.shape_inferrer is not None:
            constants = enumerate(self.node_info.constants)
            known = [values[i] if i in self.host_inputs else constant for i, constant in constants]
            outputs = tuple(self.node_info.infer_shapes(self.shape_inferrer, shapes, known))
        return self._make(*((None, None) if self._is_dynamic else (shapes, outputs))), outputs

    def call_at_graph_break(
        self, kernel: Callable[..., Any], inputs: Sequence[Array | None], shapes: InferredShapes
    ) -> list[Array]:
        """Runs the kernel at a graph break, and returns a copy of each output that the node has."""
        memory = self._memory

        def placed(index: int, array: Array) -> Array:
            if index in self.host_inputs:
                return array
            if index == 0 and self.overwrites_first_input:
                return copy_to(array, memory)
            if memory is HOST:
                return read_only(to_host(array))
            is_there = isinstance(array, DeviceArray) and array.memory.location == memory.location
            return array if is_there else copy_to(array, memory)

        operands = [None if array is None else placed(index, array) for index, array in enumerate(inputs)]
        kinds = (np.ndarray, np.generic) if memory is HOST else (DeviceArray,)
        results = self._call_kernel(kernel, operands)
        checked = self.check_results(results, kinds, self.node_info.output_types, shapes)
        return [copy_to(each, memory) for each in checked if each is not None]

    def check_results(
        self,
        results: Any,
        kinds: tuple[type, ...],
        types: Sequence[DType | None],
        shapes: InferredShapes | None,
    ) -> list[Any]:
        """Validates what the kernel returned, and returns one array or None for each output."""
        arrays = list(results) if isinstance(results, list | tuple) else [results]
        outputs = self.node_info.outputs
        if len(arrays) > self._most_results:
            raise errors.Fail(f"{self.culprit} returned {len(arrays)} outputs, and not {len(outputs)}")
        arrays += [None] * (len(outputs) - len(arrays))
        for index, (array, output) in enumerate(zip(arrays, outputs, strict=False)):
            if output is not None:
                shape = shapes[index] if shapes else output.shape
                check_result(self.culprit, output.name, array, kinds, types[index], shape)
        return [None if output is None else array for array, output in zip(arrays, outputs, strict=False)]


def check_result(
    culprit: str,
    name: str,
    array: Any,
    kinds: tuple[type, ...],
    dtype: DType | None,
    shape: Sequence[Any] | None,
) -> None:
    """Raises `Fail`, naming `culprit`, unless a plugin's output has the right class, dtype and shape."""
    if not isinstance(array, kinds):
        raise errors.Fail(
            f"{culprit} returned {type(array)} for {name!r}, and not an array in the provider's memory"
        )
    actual_type, actual_shape = array.dtype, array.shape  # type: ignore[attr-defined]
    if dtype is not None and actual_type != dtype:
        raise errors.Fail(f"{culprit} returned the type {actual_type} for {name!r}, which must be {dtype}")
    if not shape_matches(actual_shape, shape):
        raise errors.Fail(
            f"{culprit} returned the shape {list(actual_shape)} for {name!r}, "
            f"which must be {list(shape or ())}"
        )


def shape_matches(shape: Sequence[int | None], expected: Sequence[Any] | None) -> bool:
    """Whether `shape` agrees with `expected`, where sizes that are not integers match anything."""
    if expected is None:
        return True
    differences = (isinstance(b, int) and a not in (b, None) for a, b in zip(shape, expected, strict=False))
    return len(shape) == len(expected) and not any(differences)


def _create_kernel(
    kernel: CustomKernel,
    info: KernelInfo,
    culprit: str,
    scope: Callable[[], Any],
    inputs: Shapes | None,
    outputs: Any,
) -> Callable[..., Any]:
    """Calls a kernel's factory, and wraps the result so that its errors name the kernel."""
    with blaming(f"the factory of {culprit}"), scope():
        made = kernel.factory(dataclasses.replace(info, _input_shapes=inputs, _output_shapes=outputs))
        if not callable(made):
            raise errors.Fail(f"it returned {made!r}, which cannot be called")

    def call(*arrays: Any) -> Any:
        try:
            return made(*arrays)
        except Exception as error:
            raise blamed(error, culprit) from error

    return call
