"""The copies around a plugin's group: inputs to the provider's memory, and outputs to their targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from gpurt import profiling
from gpurt.dtypes import DType
from gpurt.ep import NodeGroup
from gpurt.ep.arrays import (
    HOST,
    Array,
    DeviceArray,
    DeviceMemory,
    MemorySpace,
    OutputTarget,
    copy_to,
    read_only,
    span_of,
    to_host,
)
from gpurt.ep.views import element_type
from gpurt.graph import describe_node
from gpurt.providers.instance import SessionProvider
from gpurt.runtime.stages import check_bound_output


class PluginCompute:
    """The base of groups that run without a plan. It makes the copies, and a subclass computes."""

    def __init__(self, group: NodeGroup, provider: SessionProvider) -> None:
        self._group = group
        self._name = provider.name
        self._resources = provider.resources
        self._kinds = (np.ndarray, np.generic) if provider.resources.memory is HOST else (DeviceArray,)
        self._weights: dict[ir.Value, Array] = {}
        self._step = profiling.ProfiledStep("compute", provider.name, list(map(describe_node, group.nodes)))
        provider.releases.callback(self._weights.clear)

    def __call__(self, inputs: Sequence[Array], targets: Sequence[OutputTarget]) -> list[Array | None]:
        group = self._group
        wanted = {
            value: target for value, target in zip(group.outputs, targets, strict=True) if target is not None
        }
        if not wanted:
            return [None] * len(targets)
        arrays = dict(zip(group.inputs, inputs, strict=True))
        with self._resources.working() as in_flight, profiling.span(self._step):
            self._compute(arrays, in_flight)
        written = [span_of(target) for target in wanted.values() if not isinstance(target, MemorySpace)]
        results = {}
        for value, target in wanted.items():
            array = arrays[value] if value in arrays else group.constants[value]
            array = _widened(array, element_type(value))
            if not isinstance(target, MemorySpace):
                check_bound_output(value, target, array.shape, array.dtype)
            # It may be an input as it came, which another output is about to overwrite.
            is_at_risk = any(span_of(array).overlaps(span) for span in written)
            results[value] = copy_to(array, HOST) if is_at_risk else array
        delivered = {value: self._deliver(array, wanted[value]) for value, array in results.items()}
        return list(map(delivered.get, group.outputs))

    def _compute(self, arrays: dict[ir.Value, Array], in_flight: list[Array]) -> None:
        """Runs the group, and adds its outputs to `arrays`. `in_flight` keeps arrays alive meanwhile."""
        raise NotImplementedError

    def _to_provider(
        self, value: ir.Value, array: Array, in_flight: list[Array], *, narrow: bool = True
    ) -> Array:
        """Returns the array in the provider's memory, starting a copy on its stream if need be."""
        resources, memory = self._resources, self._resources.memory
        array = resources.narrowed(array, repr(value.name)) if narrow else array
        if not isinstance(memory, DeviceMemory):
            return read_only(to_host(array))
        if isinstance(array, DeviceArray):
            return array if array.memory.location == memory.location else copy_to(array, memory)
        source, target = np.asarray(array, order="C"), memory.allocate(array.shape, array.dtype)
        in_flight += [source, target]
        memory.copy([target], [source], resources.stream)
        return target

    def _store_weight(self, value: ir.Value, *, narrow: bool = True) -> Array:
        """Returns a constant in the provider's memory for weights."""
        resources, weight = self._resources, self._group.constants[value]
        stored = resources.narrowed(weight, repr(value.name)) if narrow else weight
        if resources.weights_memory is HOST:
            return read_only(to_host(stored))
        return copy_to(stored, resources.weights_memory)

    def _deliver(self, array: Array, target: Array | MemorySpace) -> Array:
        """Copies an output to its target, or to the host if that is a device that lacks its dtype."""
        is_unsupported = target is self._resources.memory and not self._resources.has_type(array.dtype)
        return copy_to(array, HOST if is_unsupported else target)


def _widened(array: Any, dtype: DType | None) -> Array:
    """Casts an output back to its declared dtype, if the device held it in a narrower one."""
    array = array if isinstance(array, DeviceArray) else np.asarray(array, order="C")
    return array if dtype is None or array.dtype == dtype else to_host(array).astype(dtype)
