"""Copies between pageable host memory and a device, through a ring of pinned staging buffers.

Only pinned memory moves while the host goes on, so the host fills or empties one chunk while others copy.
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

from gpurt.backends.cuda.driver.device_guard import Event, GuardedStream
from gpurt.backends.cuda.driver.memory import PinnedBuffer, copy_bytes
from gpurt.dtypes import NDArray
from gpurt.plan.bindings import MemorySpan

CHUNK_BYTES = 1 << 20
CHUNKS = 4
_STRIP = 64  # columns that a transposing copy takes at a time


class _PinnedChunk(NamedTuple):
    address: int
    bytes: memoryview
    copied: Any  # the event of its last copy


class StagingRing:
    """A stream and a ring of pinned chunks, for one thread at a time on the device that created it."""

    def __init__(self) -> None:
        # It follows the legacy default stream. Using that stream itself would hold up every run in flight.
        self.stream = GuardedStream(non_blocking=False)

    @functools.cached_property
    def _chunks(self) -> Iterator[_PinnedChunk]:
        pinned = PinnedBuffer(CHUNKS * CHUNK_BYTES)
        chunks = [
            _PinnedChunk(pinned.address + start, pinned.bytes[start:], Event(disable_timing=True))
            for start in range(0, CHUNKS * CHUNK_BYTES, CHUNK_BYTES)
        ]
        return itertools.cycle(chunks)

    def upload(self, address: int, source: MemorySpan, stream: Any) -> None:
        """Enqueues a copy to a device address, staging pageable memory. It may return before the end."""
        if _is_device_accessible(source):
            return copy_bytes(address, source.address, source.nbytes, stream.ptr)
        for start in range(0, source.nbytes, CHUNK_BYTES):
            chunk, nbytes = self._free_chunk(), min(CHUNK_BYTES, source.nbytes - start)
            ctypes.memmove(chunk.address, source.address + start, nbytes)
            copy_bytes(address + start, chunk.address, nbytes, stream.ptr)
            chunk.copied.record(stream)

    def upload_in_c_order(self, address: int, array: NDArray) -> None:
        """Uploads an array of any strides as contiguous memory, on the ring's own stream."""
        if array.nbytes > CHUNK_BYTES:
            row_bytes = array.nbytes // len(array)
            rows = CHUNK_BYTES // row_bytes
            for start in range(0, len(array), max(rows, 1)):
                part = array[start : start + rows] if rows else array[start]
                self.upload_in_c_order(address + start * row_bytes, part)
            return
        chunk = self._free_chunk()
        _copy_in_strips(np.ndarray(array.shape, array.dtype, chunk.bytes), array)
        copy_bytes(address, chunk.address, array.nbytes, self.stream.ptr)
        chunk.copied.record(self.stream)

    def download(self, copies: Iterable[tuple[MemorySpan, int]], stream: Any) -> None:
        """Copies from each device address to its span. Pinned spans are complete when the stream is."""
        in_flight: collections.deque[tuple[_PinnedChunk, int, int]] = collections.deque()

        def receive() -> None:
            chunk, address, nbytes = in_flight.popleft()
            chunk.copied.synchronize()
            ctypes.memmove(address, chunk.address, nbytes)

        for target, address in copies:
            if _is_device_accessible(target):
                copy_bytes(target.address, address, target.nbytes, stream.ptr)
                continue
            for start in range(0, target.nbytes, CHUNK_BYTES):
                if len(in_flight) == CHUNKS:
                    receive()
                chunk, nbytes = self._free_chunk(), min(CHUNK_BYTES, target.nbytes - start)
                copy_bytes(chunk.address, address + start, nbytes, stream.ptr)
                chunk.copied.record(stream)
                in_flight.append((chunk, target.address + start, nbytes))
        while in_flight:
            receive()

    def _free_chunk(self) -> _PinnedChunk:
        """Returns the next chunk, once its last copy has finished."""
        chunk = next(self._chunks)
        chunk.copied.synchronize()
        return chunk


# By device. Rings are kept for good, since freeing pinned memory waits for the whole device.
_idle: collections.defaultdict[int, list[StagingRing]] = collections.defaultdict(list)


@contextlib.contextmanager
def borrow_staging_ring(device_id: int) -> Iterator[StagingRing]:
    """Lends a staging ring for the current device. After an error it is dropped, as it may be in use."""
    idle = _idle[device_id]
    try:
        ring = idle.pop()
    except IndexError:
        ring = StagingRing()
    yield ring
    idle.append(ring)


def _is_device_accessible(span: MemorySpan) -> bool:
    """Whether it is device memory, or memory that the caller has pinned."""
    return span.location != "cpu" or (
        span.nbytes > 0 and runtime.pointerGetAttributes(span.address).type == runtime.memoryTypeHost
    )


def _copy_in_strips(target: NDArray, source: NDArray) -> None:
    """Copies a numpy array, in cache-friendly strips if it is transposed."""
    if source.ndim < 2 or abs(source.strides[-1]) <= _STRIP:
        return np.copyto(target, source)
    # numpy transposes with a cache miss for each element. In strips, the misses are shared.
    for start in range(0, source.shape[-1], _STRIP):
        np.copyto(target[..., start : start + _STRIP], source[..., start : start + _STRIP])
