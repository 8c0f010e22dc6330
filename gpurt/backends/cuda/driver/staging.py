"""Copies between the host's ordinary memory and a device, through a ring of pinned chunks.

Only pinned memory moves while the host goes on, so the host fills or empties one chunk while others travel.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import runtime

from gpurt.backends.cuda.driver.device_guard import Event, Stream
from gpurt.backends.cuda.driver.memory import Pinned, copy_bytes
from gpurt.dtypes import NDArray
from gpurt.plan.wiring import Span

CHUNK_BYTES = 1 << 20
CHUNKS = 4
_STRIP = 64  # columns that a transposing copy takes at a time


class _Chunk(NamedTuple):
    address: int
    bytes: memoryview
    moved: Any  # the event of its last journey


class Lane:
    """For one thread at a time, on the device that was current when it was made."""

    def __init__(self) -> None:
        # It follows the legacy default stream. Using that stream itself would hold up every run in flight.
        self.stream = Stream(non_blocking=False)

    @functools.cached_property
    def _ring(self) -> Iterator[_Chunk]:
        pinned = Pinned(CHUNKS * CHUNK_BYTES)
        chunks = [
            _Chunk(pinned.address + start, pinned.bytes[start:], Event(disable_timing=True))
            for start in range(0, CHUNKS * CHUNK_BYTES, CHUNK_BYTES)
        ]
        return itertools.cycle(chunks)

    def upload(self, address: int, source: Span, stream: Any) -> None:
        """The data may still be on its way when this returns."""
        if _is_reachable(source):
            return copy_bytes(address, source.address, source.nbytes, stream.ptr)
        for start in range(0, source.nbytes, CHUNK_BYTES):
            chunk, nbytes = self._free_chunk(), min(CHUNK_BYTES, source.nbytes - start)
            ctypes.memmove(chunk.address, source.address + start, nbytes)
            copy_bytes(address + start, chunk.address, nbytes, stream.ptr)
            chunk.moved.record(stream)

    def upload_in_c_order(self, address: int, array: NDArray) -> None:
        """For an array of any strides, on the lane's own stream."""
        if array.nbytes > CHUNK_BYTES:
            row_bytes = array.nbytes // len(array)
            rows = CHUNK_BYTES // row_bytes
            for start in range(0, len(array), max(rows, 1)):
                part = array[start : start + rows] if rows else array[start]
                self.upload_in_c_order(address + start * row_bytes, part)
            return
        chunk = self._free_chunk()
        _copy(np.ndarray(array.shape, array.dtype, chunk.bytes), array)
        copy_bytes(address, chunk.address, array.nbytes, self.stream.ptr)
        chunk.moved.record(self.stream)

    def download(self, copies: Iterable[tuple[Span, int]], stream: Any) -> None:
        """Fills each span from an address. One that the device reaches is full when the stream ends."""
        travelling: collections.deque[tuple[_Chunk, int, int]] = collections.deque()

        def receive() -> None:
            chunk, address, nbytes = travelling.popleft()
            chunk.moved.synchronize()
            ctypes.memmove(address, chunk.address, nbytes)

        for target, address in copies:
            if _is_reachable(target):
                copy_bytes(target.address, address, target.nbytes, stream.ptr)
                continue
            for start in range(0, target.nbytes, CHUNK_BYTES):
                if len(travelling) == CHUNKS:
                    receive()
                chunk, nbytes = self._free_chunk(), min(CHUNK_BYTES, target.nbytes - start)
                copy_bytes(chunk.address, address + start, nbytes, stream.ptr)
                chunk.moved.record(stream)
                travelling.append((chunk, target.address + start, nbytes))
        while travelling:
            receive()

    def _free_chunk(self) -> _Chunk:
        chunk = next(self._ring)
        chunk.moved.synchronize()
        return chunk


# By device. Lanes are kept for good, since freeing pinned memory waits for the whole device.
_idle: collections.defaultdict[int, list[Lane]] = collections.defaultdict(list)


@contextlib.contextmanager
def borrow_lane(device_id: int) -> Iterator[Lane]:
    """That device is current. After an error the lane is dropped: a copy may still be using its chunks."""
    idle = _idle[device_id]
    try:
        lane = idle.pop()
    except IndexError:
        lane = Lane()
    yield lane
    idle.append(lane)


def _is_reachable(span: Span) -> bool:
    """Whether it is device memory, or memory that the caller has pinned."""
    return span.place != "cpu" or (
        span.nbytes > 0 and runtime.pointerGetAttributes(span.address).type == runtime.memoryTypeHost
    )


def _copy(target: NDArray, source: NDArray) -> None:
    if source.ndim < 2 or abs(source.strides[-1]) <= _STRIP:
        return np.copyto(target, source)
    # numpy transposes with a cache miss for each element. In strips, the misses are shared.
    for start in range(0, source.shape[-1], _STRIP):
        np.copyto(target[..., start : start + _STRIP], source[..., start : start + _STRIP])
