"""The description of a custom kernel, and the information that its factory receives."""

from __future__ import annotations

import enum
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from gpurt import errors
from gpurt.dtypes import DType, NDArray
from gpurt.ep.arrays import read_only
from gpurt.ep.custom_schemas import InferredShape, ShapeInferrer
from gpurt.ep.devices import CPU, CUDA
from gpurt.ep.resources import ComputeContext
from gpurt.ep.views import NodeView

NARROWED = {np.dtype(np.int64): np.dtype(np.int32), np.dtype(np.uint64): np.dtype(np.uint32)}

# Calls a kernel on arrays in a provider's memory, as that provider presents them, and waits for it.
CallKernel: TypeAlias = Callable[[Callable[..., Any], Sequence[Any]], Any]


class ExecutionType(enum.IntEnum):
    CPU = 1  # numpy arrays
    GPU = 2  # CuPy arrays


@dataclass(frozen=True)
class KernelDescription:
    """The operator, opsets, device and dtypes that a custom kernel implements."""

    domain: str
    name: str
    minimum_version: int = 1  # the kernel serves from this opset until the schema next changes
    # In a registry that a plugin gives as its own, every kernel is the plugin's, whatever this says.
    execution_type: ExecutionType = ExecutionType.CPU
    type_constraints: Mapping[str, Collection[Any]] = field(default_factory=dict)
    default_attributes: Mapping[str, Any] = field(default_factory=dict)
    # With this, one kernel serves a node at every shape. Without, one is made for each set of input shapes.
    allow_dynamic_input_shapes: bool = False

    @property
    def provider(self) -> str:
        return CUDA if self.execution_type == ExecutionType.GPU else CPU


@dataclass(frozen=True)
class KernelInfo:
    """What a kernel's factory is told about its node and its session."""

    node_name: str
    op_type: str
    attributes: Mapping[str, Any]  # with the defaults filled in
    input_types: Sequence[DType | None]
    output_types: Sequence[DType | None]
    constant_inputs: Sequence[NDArray | None]  # the value of each input that is a weight
    logger: logging.Logger
    context: ComputeContext  # for the kernels of a plugin with its own memory
    _config: Mapping[str, str]
    _call_kernel: CallKernel
    _input_shapes: Sequence[tuple[int, ...] | None] | None = None
    _output_shapes: Sequence[InferredShape] | None = None

    @property
    def input_shapes(self) -> Sequence[tuple[int, ...] | None]:
        if self._input_shapes is None:
            raise errors.Fail("a kernel that allows dynamic input shapes cannot read them when it is made")
        return self._input_shapes

    @property
    def output_shapes(self) -> Sequence[InferredShape]:
        if self._output_shapes is None:
            raise errors.Fail("only a kernel with fixed input shapes and a shape inferrer has output shapes")
        return self._output_shapes

    def upload(self, array: NDArray) -> Any:
        """Copies an array to where the kernel's inputs are: on CUDA, a CuPy array on the session's GPU."""
        received: list[Any] = []
        self._call_kernel(received.append, [self.context.upload(array)])
        return read_only(received[0]) if isinstance(received[0], np.ndarray) else received[0]

    def get_config_entries(self) -> dict[str, str]:
        """Returns a copy of all the session's config entries, the providers' options among them."""
        return dict(self._config)


# A kernel takes the node's inputs, with None for an omitted one, and returns an array or a tuple of them.
KernelFactory: TypeAlias = Callable[[KernelInfo], Callable[..., Any]]


@dataclass(frozen=True, kw_only=True)
class CustomKernel:
    """A registered kernel. `CustomRegistry.register_operator_kernel` says what each field means."""

    description: KernelDescription
    factory: KernelFactory
    shape_inferrer: ShapeInferrer | None
    support_query: Callable[[NodeView], bool] | None
    can_alias_first_input: bool
    supports_graph: bool
    required_input_count_for_graph: int | None
    required_constant_cpu_inputs: frozenset[int]
    supports_64bit_directly: bool
    allows_64bit_via_strides: bool
    allows_64bit_via_strides_from_any_ep: bool
    supports_64bit_tensors_via_emulation: bool

    def takes_type(
        self, dtype: DType, device_has: Callable[[DType], bool], *, is_from_elsewhere: bool
    ) -> bool:
        """Whether the kernel accepts a tensor of `dtype` on this device, by its 64-bit flags."""
        if dtype not in NARROWED:
            return device_has(dtype)
        if self.supports_64bit_tensors_via_emulation or (self.supports_64bit_directly and device_has(dtype)):
            return True
        if self.allows_64bit_via_strides_from_any_ep:
            return device_has(NARROWED[dtype])
        if self.allows_64bit_via_strides:
            return device_has(NARROWED[dtype]) and not is_from_elsewhere
        return device_has(dtype)
