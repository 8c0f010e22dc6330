"""Device and pinned memory, and what a launch may touch of it.

Device addresses are not host addresses, so the host cannot use one by mistake. They are never reused, so
whatever touches freed memory is caught. All devices share one address space, as they do under CUDA.
"""

import bisect
import ctypes
import functools
import mmap
import os
from dataclasses import dataclass
from typing import NamedTuple

from .errors import DriverError, Status, Violation

POISON = 0xFF  # NaN in every floating-point type
_FIRST_ADDRESS, _LAST_ADDRESS = 0x2000_0000_0000, 0x4000_0000_0000
_ALIGNMENT, _GAP = 512, 1 << 20
_LAZY_BYTES = 4 << 20
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


@dataclass(eq=False)
class Allocation:
    begin: int
    end: int
    host: int
    device: int | None  # None for pinned memory, which every device can reach

    @property
    def on_device(self) -> bool:
        return self.device is not None


class Window(NamedTuple):
    """A range of one allocation, and its host address."""

    begin: int
    end: int
    host: int
    writable: bool
    on_device: bool

    def host_address(self, address: int) -> int:
        return self.host + address - self.begin


class Confinement(NamedTuple):
    """A region, such as an arena, of which a launch may touch only `ranges`."""

    begin: int
    end: int
    ranges: tuple[tuple[int, int, bool], ...]  # begin, end, writable


class Permissions(NamedTuple):
    """The memory that a launch may touch, as of when it was issued."""

    device: int
    confinements: tuple[Confinement, ...] = ()
    pool_serial: int = 0


class _PoolBlock(NamedTuple):
    begin: int
    requested_end: int
    end: int
    serial: int


def is_device_address(address: int) -> bool:
    return _FIRST_ADDRESS <= address < _LAST_ADDRESS


def fill(host: int, nbytes: int, byte: int) -> None:
    """Like memset, except that long runs of zeros or poison take no memory until they are written."""
    if nbytes < 2 * _LAZY_BYTES or byte not in (0, POISON):
        ctypes.memset(host, byte, nbytes)
        return
    begin = host + -host % mmap.PAGESIZE
    end = begin + (host + nbytes - begin) // _LAZY_BYTES * _LAZY_BYTES
    ctypes.memset(host, byte, begin - host)
    ctypes.memset(end, byte, host + nbytes - end)
    if byte == 0:
        _map(begin, end - begin, _ANONYMOUS | _MAP_FIXED)
    else:
        for chunk in range(begin, end, _LAZY_BYTES):
            _map(chunk, _LAZY_BYTES, mmap.MAP_PRIVATE | _MAP_NORESERVE | _MAP_FIXED, _poison_file())


def _map(address: int, nbytes: int, flags: int, file: int = -1) -> int:
    mapped = _libc.mmap(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, file, 0)
    if mapped == -1:
        raise DriverError(Status.OUT_OF_MEMORY, f"the host cannot map it: {os.strerror(ctypes.get_errno())}")
    return mapped


@functools.cache
def _poison_file() -> int:
    file = os.memfd_create("poison")
    os.write(file, bytes([POISON]) * _LAZY_BYTES)
    return file


def _last_starting_by(address: int, items: list) -> int:
    """The index of the last item that begins at or before `address`, or -1."""
    return bisect.bisect_right(items, address, key=lambda item: item.begin) - 1


class Memory:
    def __init__(self, devices: int, capacity: int):
        self.capacity, self.used = [capacity] * devices, [0] * devices
        self.pool_serial = 0
        self._next_address = _FIRST_ADDRESS + _GAP
        self._allocations: list[Allocation] = []
        self._pool_blocks: list[_PoolBlock] = []

    def free_bytes(self, device: int) -> int:
        return max(self.capacity[device] - self.used[device], 0)

    def allocate(self, nbytes: int, device: int | None) -> Allocation:
        if nbytes < 0:
            raise DriverError(Status.OUT_OF_MEMORY, f"{nbytes} bytes")
        if device is not None and nbytes > self.free_bytes(device):
            raise DriverError(Status.OUT_OF_MEMORY, f"{nbytes} bytes, with {self.free_bytes(device)} free")
        begin = host = _map(0, nbytes, _ANONYMOUS)
        fill(host, nbytes, POISON)
        if device is not None:
            begin = self._next_address
            self._next_address += nbytes + -nbytes % _ALIGNMENT + _GAP
            self.used[device] += nbytes
        allocation = Allocation(begin, begin + nbytes, host, device)
        self._allocations.insert(_last_starting_by(begin, self._allocations) + 1, allocation)
        return allocation

    def free(self, allocation: Allocation) -> None:
        del self._allocations[_last_starting_by(allocation.begin, self._allocations)]
        _libc.munmap(allocation.host, allocation.end - allocation.begin)
        if allocation.on_device:
            self.used[allocation.device] -= allocation.end - allocation.begin
        self._forget_pool_blocks(allocation.begin, allocation.end)

    def find(self, address: int) -> Allocation | None:
        index = _last_starting_by(address, self._allocations)
        return self._allocations[index] if index >= 0 and address < self._allocations[index].end else None

    def note_pool_block(self, address: int, requested_bytes: int, rounded_bytes: int) -> None:
        """Records an array's exact bounds in a pool, whose packing would otherwise hide overruns."""
        self.pool_serial += 1
        block = _PoolBlock(address, address + requested_bytes, address + rounded_bytes, self.pool_serial)
        self._pool_blocks.insert(self._forget_pool_blocks(block.begin, block.end), block)

    def window(self, address: int, nbytes: int, write: bool, permissions: Permissions) -> Window:
        """Checks an access, and returns the widest range around it that has the same permissions."""
        access = f"{'write' if write else 'read'} of {nbytes} bytes at {address:#x}"
        allocation = self.find(address)
        if not allocation or address + nbytes > allocation.end:
            raise Violation(f"out-of-bounds {access}, {self._describe_address(address)}")
        if allocation.device not in (permissions.device, None):
            raise Violation(f"{access}, on device {allocation.device}, from device {permissions.device}")
        begin, end, writable = allocation.begin, allocation.end, True
        for limit in (
            *permissions.confinements,
            *self._pool_limits(address, nbytes, permissions.pool_serial),
        ):
            if address >= limit.end:
                begin = max(begin, limit.end)
            elif address + nbytes <= limit.begin:
                end = min(end, limit.begin)
            else:
                low, high, may_write = _permitted_range(limit, address, nbytes, write, access)
                begin, end, writable = max(begin, low), min(end, high), writable and may_write
        return Window(begin, end, allocation.host + begin - allocation.begin, writable, allocation.on_device)

    def _pool_limits(self, address: int, nbytes: int, serial: int) -> list[Confinement]:
        """The pool blocks on either side of an address, as limits."""
        index, limits = _last_starting_by(address, self._pool_blocks), []
        for begin, requested_end, end, made in self._pool_blocks[max(index, 0) : index + 2]:
            # A block handed out after the launch was issued says nothing of what the launch was given.
            anywhere = (min(begin, address), max(end, address + nbytes))
            permitted = (begin, requested_end) if made <= serial else anywhere
            limits.append(Confinement(begin, end, ((*permitted, True),)))
        return limits

    def _forget_pool_blocks(self, begin: int, end: int) -> int:
        first = bisect.bisect_right(self._pool_blocks, begin, key=lambda block: block.end)
        del self._pool_blocks[first : _last_starting_by(end - 1, self._pool_blocks) + 1]
        return first

    def _describe_address(self, address: int) -> str:
        """Describes an address for a fault's message."""
        index = _last_starting_by(address, self._allocations)
        for near in self._allocations[max(index, 0) : index + 2]:
            if near.begin - _GAP // 2 < address < near.end + _GAP // 2:
                return f"byte {address - near.begin} of an allocation of {near.end - near.begin}"
        return "in freed or unallocated memory" if is_device_address(address) else "not a device address"


def _permitted_range(limit: Confinement, address: int, nbytes: int, write: bool, access: str):
    holding = [each for each in limit.ranges if each[0] <= address and address + nbytes <= each[1]]
    if not holding:
        begin, end, _ = min(
            limit.ranges or [(limit.begin, limit.begin, False)],
            key=lambda each: max(each[0] - address, address - each[1]),
        )
        raise Violation(f"out-of-bounds {access}, byte {address - begin} of a tensor of {end - begin}")
    best = max(holding, key=lambda each: each[2])
    if write and not best[2]:
        raise Violation(f"{access}, byte {address - best[0]} of a tensor that the launch may only read")
    return best
