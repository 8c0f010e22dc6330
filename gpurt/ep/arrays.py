"""Arrays on the host or on a device, and copies between them."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gpurt.dtypes import DType, NDArray
from gpurt.ep.devices import HOST_INFO, OrtMemoryInfo
from gpurt.plan.bindings import MemorySpan


class MemorySpace(abc.ABC):
    """The host's memory or one device's, in which arrays can be allocated."""

    def __init__(self, info: OrtMemoryInfo) -> None:
        self.info = info
        self.device_type = info.name.lower()
        self.location = "cpu" if info is HOST_INFO else f"{self.device_type}:{info.device_id}"

    @abc.abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Returns an uninitialised array."""


class HostMemory(MemorySpace):
    def allocate(self, shape: tuple[int, ...], dtype: DType) -> NDArray:
        return np.empty(shape, dtype)


class DeviceMemory(MemorySpace):
    @abc.abstractmethod
    def can_copy(self, source: OrtMemoryInfo, target: OrtMemoryInfo) -> bool:
        """Whether it can copy between two device memories, one of which is its own."""

    @abc.abstractmethod
    def copy(self, targets: Sequence[Array], sources: Sequence[Array], stream: Any = None) -> None:
        """Copies each source to its target. With no stream, it waits until the data has arrived."""


class _Anywhere(HostMemory):
    def __init__(self) -> None:
        super().__init__(HOST_INFO)
        self.device_type = self.location = "anywhere"


HOST = HostMemory(HOST_INFO)
# The target of a value that only the runtime will read. It may be left in any memory, and may alias an input.
ANYWHERE = _Anywhere()


class DeviceArray:
    """A contiguous array in a provider's memory. `buffer` is what its allocator returned, if one did."""

    __slots__ = ("__weakref__", "_owner", "buffer", "dtype", "memory", "shape", "span")

    def __init__(
        self,
        memory: DeviceMemory,
        address: int,
        shape: tuple[int, ...],
        dtype: DType,
        buffer: Any = None,
        owner: object = None,
    ) -> None:
        self.memory = memory
        self.shape = shape
        self.dtype = dtype
        self.buffer = buffer
        self.span = MemorySpan(memory.location, address, math.prod(shape) * dtype.itemsize)
        self._owner = owner


# Host arrays that cross a provider's boundary are C-contiguous.
Array: TypeAlias = NDArray | DeviceArray
# Where an output goes: into the caller's array, into a new one in some memory, or nowhere.
OutputTarget: TypeAlias = Array | MemorySpace | None


def span_of(array: Array) -> MemorySpan:
    return (
        array.span if isinstance(array, DeviceArray) else MemorySpan("cpu", array.ctypes.data, array.nbytes)
    )


def copy(target: Array, source: Array) -> None:
    """Copies between any two arrays, through the host if their devices cannot copy directly."""
    if isinstance(target, DeviceArray) and isinstance(source, DeviceArray):
        for memory in (target.memory, source.memory):
            if memory.can_copy(source.memory.info, target.memory.info):
                return memory.copy([target], [source])
        source = to_host(source)
    if isinstance(target, DeviceArray):
        return target.memory.copy([target], [np.asarray(source, order="C")])
    if isinstance(source, DeviceArray):
        return source.memory.copy([target], [source])
    return np.copyto(target, source)


def copy_to(source: Array, target: Array | MemorySpace) -> Array:
    """Copies `source` into an array, or into a new one in a memory space, and returns that."""
    result = target.allocate(source.shape, source.dtype) if isinstance(target, MemorySpace) else target
    copy(result, source)
    return result


def to_host(array: Array) -> NDArray:
    """Returns the array itself, or a host copy if it is on a device."""
    if not isinstance(array, DeviceArray):
        return array
    result = HOST.allocate(array.shape, array.dtype)
    copy(result, array)
    return result


def read_only(array: NDArray) -> NDArray:
    view = array.view()
    view.flags.writeable = False
    return view
