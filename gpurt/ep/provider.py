"""The interfaces that an execution provider implements: its factory, itself, and a compiled group.

A member's body is its default, and one that only raises is required.
A plugin may inherit from these or only match them. `docs/reference/plugins.md` gives the order of calls.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from gpurt.ep.arrays import Array
from gpurt.ep.callbacks import EpContextConfig
from gpurt.ep.compiled import (
    CallbackSupport,
    EpContext,
    OrtCompiledModelCompatibility,
    Restored,
    StoredContext,
    Verdict,
)
from gpurt.ep.custom_registry import CustomRegistry
from gpurt.ep.devices import (
    Incompatibility,
    OrtEpDevice,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    OrtMemoryInfo,
)
from gpurt.ep.resources import Allocator, ComputeContext, DataTransfer, SyncStream
from gpurt.ep.versioning import Versioned, since
from gpurt.ep.views import GraphSupportInfo, GraphView
from gpurt.options import RunOptions


@dataclass(frozen=True)
class EpInfo:
    """What a session tells a provider that it creates."""

    options: Mapping[str, str]  # the device's `ep_options`, with the caller's on top
    config: Mapping[str, str]  # a copy of all the session's config entries
    logger: logging.Logger
    ep_context_config: EpContextConfig = field(default_factory=EpContextConfig)
    restored: Sequence[Any] = ()  # the `cache` of each subgraph that its factory has restored
    intra_op_num_threads: int = 0  # the most host threads for a run, or 0 for no limit
    use_deterministic_compute: bool = False  # results may not depend on anything that was timed


class NodeComputeInfo(Versioned, Protocol):
    """A compiled group. `compile` may return a plain function of the inputs instead."""

    def create_state(self, context: ComputeContext) -> Any:
        return None

    def compute(self, state: Any, inputs: Sequence[Array], context: ComputeContext) -> Sequence[Array]:
        """Returns the group's outputs. The inputs are in the provider's memory, and are read-only."""
        raise NotImplementedError

    def release_state(self, state: Any) -> None:
        return None


class Ep(Versioned, Protocol):
    """An execution provider in one session."""

    # The element types that the device has, or None for all. For 64-bit ones, see
    # docs/reference/custom-operators.md.
    element_types: Collection[Any] | None = None

    def get_capability(self, graph: GraphView, support: GraphSupportInfo) -> None:
        """Claims nodes. By default, each one for which there is a kernel."""
        for node in graph.nodes:
            support.add_single_node(node)

    def compile(self, graphs: Sequence[GraphView]) -> Sequence[NodeComputeInfo | Callable[..., Any]]:
        """Compiles the groups that were claimed for fusing, and returns one result for each."""
        raise NotImplementedError

    def release_node_compute_infos(self, infos: Sequence[Any]) -> None:
        return None

    def create_allocator(self, info: OrtMemoryInfo) -> Allocator | None:
        """Returns an allocator for this session, to replace the factory's. The factory releases it."""
        return None

    def create_sync_stream_for_device(self, info: OrtMemoryInfo) -> SyncStream | None:
        """Returns a stream for this session, to replace the factory's."""
        return None

    @since(23)
    def on_run_start(self, options: RunOptions) -> None:
        return None

    @since(23)
    def on_run_end(self, options: RunOptions) -> None:
        return None

    @since(23)
    def set_dynamic_options(self, options: Mapping[str, str]) -> None:
        return None

    @since(23)
    def get_compiled_model_compatibility_info(self) -> str:
        """Returns what its payloads need of a device. Only its own factory interprets the text."""
        return ""

    @since(24)
    def get_kernel_registry(self) -> CustomRegistry | None:
        return None

    @since(24)
    def is_concurrent_run_supported(self) -> bool:
        """Whether threads may run it at once. If not, the session takes one run at a time."""
        return True

    @since(25)
    def sync(self) -> None:
        """Waits for all work on the device, for `IOBinding.synchronize_inputs`."""
        return None

    @since(27)
    def on_session_initialization_end(self) -> None:
        return None

    @since(27)
    def get_default_memory_device(self) -> OrtMemoryInfo | None:
        """Returns the memory for its tensors, or None for that of its first device."""
        return None

    @since(29)
    def get_weightless_support(self) -> str:
        """Returns `none`, `external_only`, `all` or `all_or_external_only`, if a mode is requested."""
        return "none"

    @since(31)
    def get_ep_context_data_callback_support(self) -> int:
        """Returns the payload callbacks that it supports. Clear a bit if it has files of its own."""
        return CallbackSupport.READ | CallbackSupport.WRITE

    @since(32)
    def get_ep_context(self, graph: GraphView, compiled: Any) -> EpContext | None:
        """Serializes what `compile` returned for `graph`. With None, its nodes stay in the model."""
        return None

    @since(32)
    def making_kernels(self) -> AbstractContextManager[Any]:
        """Returns a context manager to run kernel factories in, such as one that sets the device."""
        return nullcontext()

    @since(32)
    def call_kernel(
        self, kernel: Callable[..., Any], inputs: Sequence[Array | None], context: ComputeContext
    ) -> Any:
        """Calls a custom kernel. A provider may override it to convert the arrays in both directions."""
        return kernel(*inputs)

    @since(32)
    def compiles_kernels(self) -> bool:
        """Whether nodes whose kernels support graphs go to `compile`, with those of `add_nodes`."""
        return False


class EpFactory(Versioned, Protocol):
    """Creates one provider for sessions. A library's `create_ep_factories()` returns up to four."""

    name: str
    vendor: str = ""
    vendor_id: int = 0
    version: str = "0.0.0"

    def get_supported_devices(self, hardware: Sequence[OrtHardwareDevice]) -> Sequence[OrtEpDevice]:
        """Returns up to eight devices, on this hardware or on its own. By default, the CPU."""
        return [OrtEpDevice(device) for device in hardware if device.type == OrtHardwareDeviceType.CPU]

    def create_ep(self, devices: Sequence[OrtEpDevice], info: EpInfo) -> Ep:
        raise NotImplementedError

    def release_ep(self, ep: Any) -> None:
        return None

    def create_allocator(self, info: OrtMemoryInfo) -> Allocator | None:
        return None

    def release_allocator(self, allocator: Any) -> None:
        return None

    def create_data_transfer(self) -> DataTransfer | None:
        return None

    def is_stream_aware(self) -> bool:
        return False

    def create_sync_stream_for_device(self, info: OrtMemoryInfo) -> SyncStream | None:
        return None

    def release(self) -> None:
        """Frees the factory. It is the last call, and no provider device refers to its hardware by then."""
        return None

    @since(23)
    def validate_compiled_model_compatibility_info(
        self, devices: Sequence[OrtEpDevice], info: str
    ) -> Verdict | OrtCompiledModelCompatibility:
        return OrtCompiledModelCompatibility.EP_NOT_APPLICABLE

    @since(24)
    def get_hardware_device_incompatibility_details(
        self, device: OrtHardwareDevice
    ) -> Incompatibility | None:
        return None

    @since(24)
    def get_custom_op_domains(self) -> Sequence[CustomRegistry]:
        """Returns custom operators for every session that uses this provider."""
        return ()

    @since(32)
    def restore_subgraph(self, devices: Sequence[OrtEpDevice], stored: StoredContext) -> Restored | None:
        """Returns the ONNX nodes that a payload holds. With None, the EPContext node is claimed as usual.

        There are no devices when the model is only to be compiled again.
        """
        return None

    @since(32)
    def verify_payload(self, stored: StoredContext) -> None:
        """Raises if the payload is damaged. There may be no device."""
        return None
