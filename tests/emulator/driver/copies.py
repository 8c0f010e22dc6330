"""Copies and fills, with CUDA's rules for when each happens."""

import ctypes
from typing import NamedTuple

from .device import gpu
from .errors import DriverError, Status, Violation
from .memory import Allocation, fill, is_device_address
from .streams import Stream

# Whether the destination and the source are on the device, for each cudaMemcpyKind but the inferred one.
_DIRECTIONS = {0: (False, False), 1: (True, False), 2: (False, True), 3: (True, True)}
_STAGING_BYTES = 16 << 20


class PitchedPointer(NamedTuple):
    """The source or the destination of a 2D copy."""

    address: int
    pitch: int = 0


def copy(
    to: PitchedPointer,
    source: PitchedPointer,
    width: int,
    height: int,
    kind: int,
    stream: Stream,
    waits: bool,
) -> None:
    """Issues a 2D memcpy. `waits` is true for the synchronous calls."""
    nbytes = width * height
    if not nbytes:
        return
    to_device, from_device = is_device_address(to.address), is_device_address(source.address)
    written, read = (_allocation(side.address, side.pitch * (height - 1) + width) for side in (to, source))
    for claimed, actual, allocation in zip(
        _DIRECTIONS.get(kind, ()), (to_device, from_device), (written, read), strict=False
    ):
        if claimed != actual and not (claimed and allocation):  # the device can address pinned memory
            raise DriverError(Status.INVALID_VALUE, "the kind of copy does not match its pointers")
    staged = None

    def work():
        destination = _host_address(to.address, written)
        origin = ctypes.addressof(staged) if staged else _host_address(source.address, read)
        _move(
            PitchedPointer(destination, to.pitch),
            PitchedPointer(origin, width if staged else source.pitch),
            width,
            height,
        )
        loaded = nbytes * from_device
        gpu.counters.count(copies=1, bytes_read=loaded, bytes_loaded=loaded, bytes_written=nbytes * to_device)

    if stream.capture or (to_device and from_device):
        waits = False
    elif not to_device:
        waits = waits or not (written and from_device)
    elif not read:
        # Pageable memory is staged before the call returns. It reaches the device later, even for cudaMemcpy.
        if waits:
            gpu.streams.synchronize(stream)
        if not (waits := nbytes > _STAGING_BYTES):
            staged = ctypes.create_string_buffer(nbytes)
            _move(PitchedPointer(ctypes.addressof(staged), width), source, width, height)
    gpu.streams.issue_alone(stream, work)
    if waits:
        gpu.counters.count(synchronizations=1)
        gpu.streams.synchronize(stream)


def set_bytes(address: int, value: int, nbytes: int, stream: Stream) -> None:
    """Issues a memset."""
    if not nbytes:
        return
    if not (allocation := _allocation(address, nbytes)):
        raise DriverError(Status.INVALID_VALUE, f"{address:#x} is not device memory")
    if allocation.device not in (stream.device, None):
        raise Violation(f"a fill at {address:#x}, on device {allocation.device}, from device {stream.device}")

    def work():
        fill(_host_address(address, allocation), nbytes, value & 0xFF)
        gpu.counters.count(bytes_written=nbytes * allocation.on_device)

    gpu.streams.issue_alone(stream, work)


def _allocation(address: int, nbytes: int) -> Allocation | None:
    """The allocation that holds a range, or None for pageable memory."""
    allocation = gpu.memory.find(address)
    if (address + nbytes > allocation.end) if allocation else (is_device_address(address) or not address):
        raise DriverError(
            Status.INVALID_VALUE, f"{nbytes} bytes at {address:#x} are not within an allocation"
        )
    return allocation


def _host_address(address: int, allocation: Allocation | None) -> int:
    if not allocation:
        return address
    if gpu.memory.find(address) is not allocation:
        raise Violation(f"a graph copies or fills freed memory at {address:#x}")
    return allocation.host + address - allocation.begin


def _move(to: PitchedPointer, source: PitchedPointer, width: int, height: int) -> None:
    for row in range(height):
        ctypes.memmove(to.address + row * to.pitch, source.address + row * source.pitch, width)
