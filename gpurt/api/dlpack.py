"""Zero-copy exchange of arrays through DLPack. docs/reference/api.md states the contract for streams."""

import contextlib
from typing import Any

import numpy as np

from gpurt import errors
from gpurt.api import dlpack_capsules
from gpurt.api.dlpack_capsules import SharedTensor
from gpurt.backends.cuda.driver import foreign_streams
from gpurt.ep import HOST, Array, DeviceArray, DeviceMemory, copy_to, span_of, to_host
from gpurt.providers import registry

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLPack's types of device
_UNSYNCHRONIZED = -1  # in place of a stream, when the consumer orders its own work
_REFUSALS = (BufferError, TypeError, ValueError, RuntimeError)  # libraries differ in which they raise


def as_feed(source: Any, label: str) -> Any:
    """Imports an input through DLPack, or through `__array__` if that fails."""
    try:
        return import_array(source, label, strided=True)
    except errors.InvalidArgument:
        with contextlib.suppress(*_REFUSALS):
            if hasattr(source, "__array__"):
                return np.asarray(source)
        raise


def import_array(source: Any, label: str, *, strided: bool = False, is_bool: bool = False) -> Array:
    """Wraps a DLPack producer's or capsule's memory. `strided` admits any host strides and alignment."""
    try:
        shared = dlpack_capsules.unpack(_capsule_of(source) if hasattr(source, "__dlpack__") else source)
    except _REFUSALS as error:
        raise errors.InvalidArgument(f"{label} cannot be shared through DLPack: {error}") from None
    if is_bool and shared.dtype == np.uint8:
        shared = shared._replace(dtype=np.dtype(np.bool_))
    kind, device_id = shared.device
    if kind not in (_CPU, _PINNED, _CUDA, _MANAGED):
        raise errors.InvalidArgument(f"{label} is on DLPack's device type {kind}, neither the CPU nor CUDA")
    is_on_host = kind in (_CPU, _PINNED)
    if not shared.is_contiguous and not (is_on_host and strided):
        raise errors.InvalidArgument(
            f"{label} is not contiguous; pass `x.contiguous()` or `cupy.ascontiguousarray(x)`"
        )
    if not is_on_host:
        memory = _gpu_memory(device_id)
        return DeviceArray(memory, shared.address, shared.shape, shared.dtype, None, shared.owner)
    bits = shared.as_bits()
    if not (bits.flags.aligned or strided):
        raise errors.InvalidArgument(f"{label} is not aligned to its type; pass a copy")
    return bits.view(shared.dtype)


def export_capsule(
    array: Array,
    stream: int | None,
    max_version: tuple[int, int] | None,
    device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """Returns a DLPack capsule for the array. The arguments are those of `__dlpack__`."""
    if device is not None and tuple(device) != device_of(array):
        if tuple(device) != (_CPU, 0) or copy is False:
            raise BufferError(f"the value is on DLPack's device {device_of(array)}, and not {tuple(device)}")
        array = to_host(array)
    elif copy:
        array = copy_to(array, array.memory if isinstance(array, DeviceArray) else HOST)
    is_read_only = isinstance(array, np.ndarray) and not array.flags.writeable
    address, (kind, device_id) = span_of(array).address, device_of(array)
    owner: object = array
    if kind == _CUDA and stream != _UNSYNCHRONIZED:
        owner = foreign_streams.StreamLoan(array, device_id, stream or foreign_streams.LEGACY_STREAM)
    shared = SharedTensor((kind, device_id), address, array.shape, None, array.dtype, is_read_only, owner)
    return dlpack_capsules.pack(shared, max_version)


def device_of(array: Array) -> tuple[int, int]:
    """Returns the array's DLPack device type and ordinal."""
    if not isinstance(array, DeviceArray):
        return _CPU, 0
    if array.memory.device_type != "cuda":
        raise BufferError(f"DLPack has no name for the memory {array.memory.location}")
    return _CUDA, array.memory.info.device_id


def _capsule_of(source: Any) -> Any:
    """Asks a producer for its capsule, and on a GPU waits until the data is ready."""

    def export(**arguments: Any) -> Any:
        try:
            return source.__dlpack__(max_version=dlpack_capsules.VERSION, **arguments)
        except TypeError:  # a producer from before DLPack 1.0
            return source.__dlpack__(**arguments)

    kind, device_id = source.__dlpack_device__()
    if kind not in (_CUDA, _MANAGED):
        return export()
    _gpu_memory(device_id)  # raises if that GPU is not usable
    from gpurt.backends.cuda.driver.transfers import export_when_ready

    return export_when_ready(lambda stream: export(stream=stream), device_id)


def _gpu_memory(device_id: int) -> DeviceMemory:
    memory = registry.memory_of("cuda", device_id)
    assert isinstance(memory, DeviceMemory)
    return memory
