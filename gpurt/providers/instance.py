"""A provider in one session, with its memories and its stream."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from gpurt import errors
from gpurt.dtypes import DType, NDArray
from gpurt.ep import HOST, Array, MemorySpace, copy_to, to_host
from gpurt.ep.compiled import CallbackSupport
from gpurt.ep.custom_kernels import NARROWED
from gpurt.ep.custom_registry import CustomRegistry
from gpurt.ep.custom_schemas import tensor_types
from gpurt.ep.devices import OrtMemoryInfo
from gpurt.ep.provider import Ep, EpInfo
from gpurt.ep.versioning import OLDEST_EP_VERSION
from gpurt.providers import registry
from gpurt.providers.hooks import PluginHooks
from gpurt.providers.memory import Lease, OrtSyncStream, PluginMemory
from gpurt.providers.selection import ProviderChoice
from gpurt.runtime.plugin_errors import blaming


class ProviderResources:
    """The `ComputeContext` of a provider's hooks and kernels."""

    def __init__(self, name: str, element_types: frozenset[DType] | None) -> None:
        self.memory: MemorySpace = HOST
        self.weights_memory: MemorySpace = HOST
        self.sync_stream: OrtSyncStream | None = None
        self.stream: Any = None
        self._call = threading.local()
        self._name = name
        self._element_types = element_types

    def allocate(self, shape: Sequence[int], dtype: DType) -> Array:
        array = _allocate_scoped(self.memory, tuple(map(int, shape)), np.dtype(dtype))
        if (in_flight := getattr(self._call, "in_flight", None)) is not None:
            in_flight.append(array)
        return array

    def upload(self, weight: NDArray) -> Array:
        weight = to_host(self.narrowed(np.asarray(weight), "a weight"))
        return copy_to(weight, _allocate_scoped(self.weights_memory, weight.shape, weight.dtype))

    @contextmanager
    def working(self) -> Iterator[list[Array]]:
        """Yields a list that keeps arrays alive, new allocations too, and waits for the stream at exit."""
        outer = getattr(self._call, "in_flight", None)
        in_flight: list[Array] = []
        self._call.in_flight = in_flight
        try:
            yield in_flight
        finally:
            self._call.in_flight = outer
            self.synchronize()

    def synchronize(self) -> None:
        if self.sync_stream is not None:
            self.sync_stream.synchronize()

    def has_type(self, dtype: DType) -> bool:
        return self._element_types is None or dtype in self._element_types

    def stored_type(self, dtype: DType) -> DType:
        """Returns the dtype on the device, where 64-bit integers may have to be 32-bit."""
        return dtype if self.has_type(dtype) else NARROWED.get(dtype, dtype)

    def narrowed(self, array: Array, what: str) -> Array:
        """Casts an array to its dtype on the device, and raises if a value does not fit."""
        stored = self.stored_type(array.dtype)
        if stored == array.dtype:
            return array
        wide = to_host(array)
        narrow = wide.astype(stored)
        if (lost := wide[narrow != wide]).size:
            raise errors.InvalidArgument(
                f"{what} holds {lost[0]}, which does not fit in the {stored} of {self._name}"
            )
        return narrow


def _allocate_scoped(memory: MemorySpace, shape: tuple[int, ...], dtype: DType) -> Array:
    """Allocates an array that is freed, at the latest, when the session ends."""
    allocate = memory.allocate_scoped if isinstance(memory, PluginMemory) else memory.allocate
    return allocate(shape, dtype)


def _call_kernel(
    call: Callable[..., Any],
    resources: ProviderResources,
    kernel: Callable[..., Any],
    inputs: Sequence[Array | None],
) -> Any:
    """Calls a custom kernel through the provider, and waits for its results."""
    with resources.working():
        return call(kernel, inputs, resources)


class SessionProvider:
    """An execution provider in one session. Its cleanup goes on `releases`, which the session closes."""

    def __init__(self, choice: ProviderChoice, info: EpInfo, releases: ExitStack) -> None:
        factory = registry.factory_of(choice.devices[0])
        self.name = factory.name
        self.options, self.config, self.logger = dict(info.options), dict(info.config), info.logger
        self.device = choice.devices[0]
        self.is_virtual = self.device.device.is_virtual
        self.releases, self._callbacks = releases, info.ep_context_config

        factory.hold("sessions", releases)
        ep = factory.hooks.call("create_ep", list(choice.devices), info)
        factory.hooks.expect("create_ep", ep is not None, "returned None")
        self.ep: PluginHooks = factory.hooks.child(ep, Ep)
        lease = Lease()
        factory.hold("values", lease.releases)
        if factory.hooks.offers("release_ep"):
            # An allocator of the provider's own may need it for as long as any value lives.
            owner = lease.releases if self.ep.offers("create_allocator") else releases
            owner.callback(factory.hooks.release, "release_ep", ep)
        releases.callback(lease.let_go)
        problem = f"is {self.ep.version}, below {OLDEST_EP_VERSION}"
        self.ep.expect("ort_version_supported", self.ep.version >= OLDEST_EP_VERSION, problem)
        declared = self.ep.attribute("element_types", object)
        with blaming(self.ep.culprit("element_types")):
            element_types = None if declared is None else tensor_types(declared)

        self.resources = resources = ProviderResources(self.name, element_types)
        transfer = factory.create_transfer(lease.releases)
        own_memory = self.ep.call_for("get_default_memory_device", OrtMemoryInfo | None)
        memory_info = own_memory or self.device.memory_info()
        if memory_info is not None:
            kinds = dict.fromkeys([memory_info, choice.devices[0].read_only_memory_info or memory_info])
            memories = [factory.create_memory(kind, transfer, lease, self.ep) for kind in kinds]
            resources.memory, resources.weights_memory = memories[0], memories[-1]
            for memory in memories:
                releases.callback(memory.free_scoped)
            resources.sync_stream = factory.create_stream(memory_info, releases, self.ep)
            resources.stream = resources.sync_stream and resources.sync_stream.hooks.target

        self.call_kernel = functools.partial(_call_kernel, self.ep.bound("call_kernel"), resources)
        self.operator_registries = factory.hooks.call_for_list("get_custom_op_domains", CustomRegistry)
        self.kernel_registry: CustomRegistry | None = self.ep.call_for(
            "get_kernel_registry", CustomRegistry | None
        )
        if (own := self.kernel_registry) is not None:  # its kernels are for this provider alone
            shared = (each for each in self.operator_registries if each is not own)
            self.operator_registries = [*shared, own.schemas()]

    def require_callback_support(self, kind: CallbackSupport) -> None:
        """Raises if the application has set that payload callback, and the provider cannot use it."""
        if (self._callbacks.read if kind == CallbackSupport.READ else self._callbacks.write) is None:
            return
        hook = "get_ep_context_data_callback_support"
        support = self.ep.call(hook) if self.ep.version >= 31 else 0
        self.ep.expect(hook, support in range(4), f"returned {support!r}, which has unknown bits")
        if not support & kind:
            raise errors.Fail(
                f"{self.name} does not support the {str(kind.name).lower()} callback for payloads"
            )
