"""Allocates and copies device memory through CuPy, and translates CUDA's errors."""

import math
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import cupy
from cupy.cuda import driver, runtime

from gpurt import dims, errors
from gpurt.backends.cuda.driver import foreign_streams, forks
from gpurt.backends.cuda.driver.device_guard import GuardedMemory, PinnedMemory, device_guard, release_on
from gpurt.dtypes import DType
from gpurt.ep.resources import Allocator

_OUT_OF_MEMORY = 2  # in the runtime's and the driver's numbering

# Waiting for a whole device is an error while any stream is capturing, and spoils that capture.
capture_lock = threading.RLock()

# By device, the stream on which this thread has queued runs that it has not waited for. Its allocations and
# copies must be ordered on that stream too.
queued_streams: ContextVar[Mapping[int, Any]] = ContextVar("queued_streams", default=MappingProxyType({}))

CUDA_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError, cupy.cuda.memory.OutOfMemoryError)


def translate_error(error: Exception, doing: str) -> Exception:
    """Converts a CUDA error into gpurt's, with a message that says what it was `doing`."""
    if isinstance(error, MemoryError) or getattr(error, "status", None) == _OUT_OF_MEMORY:
        return errors.Fail(f"out of GPU memory while {doing}")
    return errors.EPFail(f"CUDA failed while {doing}: {error}")


@contextmanager
def using_device(device_id: int, doing: str) -> Iterator[None]:
    """Makes the device current, and turns CUDA's errors into gpurt's."""
    forks.check()
    try:
        with device_guard(device_id):
            yield
    except CUDA_ERRORS as error:
        raise translate_error(error, doing) from None


def copy_bytes(target: int, source: int, nbytes: int, stream: int) -> None:
    """Enqueues an asynchronous memcpy between two addresses."""
    if nbytes:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream)


def copy_rows(target: tuple[int, int], source: tuple[int, int], count: int, nbytes: int, stream: int) -> None:
    """Enqueues a 2D memcpy of `count` rows of `nbytes`. Each side is an address and a pitch in bytes."""
    if count == 1 or target[1] == source[1] == nbytes:
        copy_bytes(target[0], source[0], count * nbytes, stream)
    elif count and nbytes:
        runtime.memcpy2DAsync(*target, *source, nbytes, count, runtime.memcpyDefault, stream)


def array_at(address: int, shape: tuple[int, ...], dtype: DType, owner: object = None) -> Any:
    """Wraps an address on the current device as a CuPy array, which keeps `owner` alive."""
    memory = cupy.cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, owner, runtime.getDevice())
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


class PinnedBuffer:
    """A buffer of page-locked host memory, which the device can read and write."""

    def __init__(self, nbytes: int) -> None:
        pointer = cupy.cuda.PinnedMemoryPointer(PinnedMemory(nbytes), 0)
        self.address: int = pointer.ptr
        self.bytes = memoryview(pointer).cast("B")


def free_bytes(device_id: int) -> int:
    with using_device(device_id, "reading the free memory"):
        return int(runtime.memGetInfo()[0])


class _LimitedAllocator:
    """Allocates from the driver up to a limit in bytes. Memory is freed when its pointer is dropped."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        # No running total, which an interrupt between an allocation and its count would leave wrong for good.
        self._sizes: weakref.WeakKeyDictionary[GuardedMemory, int] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()

    def allocate(self, nbytes: int) -> Any:
        with self._lock:
            if self.limit < math.inf and sum(self._sizes.values()) + nbytes > self.limit:
                raise runtime.CUDARuntimeError(_OUT_OF_MEMORY)
            memory = GuardedMemory(nbytes)
            self._sizes[memory] = nbytes
        return cupy.cuda.MemoryPointer(memory, 0)


class CudaAllocator(Allocator):
    """Allocates device memory, and recycles tensors up to `pooled_bytes` through a pool of its own.

    Whatever writes them runs after the work on the stream `follows`.
    """

    def __init__(
        self,
        device_id: int,
        *,
        limit: float = math.inf,
        pooled_bytes: float = math.inf,
        follows: int = foreign_streams.LEGACY_STREAM,
    ) -> None:
        self.device_id, self._follows = device_id, follows
        self._limited = _LimitedAllocator(limit)
        with using_device(device_id, "starting the GPU"):
            self._pool = cupy.cuda.MemoryPool(self._limited.allocate)
            self._pool.set_limit(size=0)  # CUPY_GPU_MEMORY_LIMIT is for the application's own pool
        # A CuPy pool that is dropped never gives its free blocks back.
        weakref.finalize(self, release_on, device_id, self._pool.free_all_blocks).atexit = False
        self._pooled_bytes = pooled_bytes

    def alloc(self, nbytes: int) -> Any:
        """Allocates a tensor, once no other library still reads from it.

        All streams share one pool, but a stream with queued runs has its own.
        """
        forks.check()
        with device_guard(self.device_id), queued_streams.get().get(self.device_id, cupy.cuda.Stream.null):
            memory = self.scratch(nbytes)
        foreign_streams.await_readers(self.device_id, self._follows, self.synchronize)
        return memory

    def synchronize(self) -> None:
        with using_device(self.device_id, "waiting for the device"), capture_lock:
            runtime.deviceSynchronize()

    def scratch(self, nbytes: int) -> Any:
        """Allocates from the current stream's pool, so it may be dropped with work still queued."""
        if nbytes > self._pooled_bytes:
            return self.reserve(nbytes, "a tensor")
        # Eight sizes to each doubling, so that a cache that grows with every token reuses its blocks.
        rounded = dims.round_up(nbytes, max(dims.next_power_of_two(nbytes) // 16, 1))
        try:
            return self._pool.malloc(rounded)
        except CUDA_ERRORS as error:
            raise translate_error(error, self._describe_allocation(nbytes, "a tensor")) from None

    def reserve(self, nbytes: int, purpose: str) -> Any:
        """Allocates straight from the driver, bypassing the pool. `purpose` is for the error message."""
        with using_device(self.device_id, self._describe_allocation(nbytes, purpose)):
            try:
                return self._limited.allocate(nbytes)
            except runtime.CUDARuntimeError:
                self._pool.free_all_blocks()
                return self._limited.allocate(nbytes)

    def _describe_allocation(self, nbytes: int, purpose: str) -> str:
        limit = self._limited.limit
        with_limit = "" if limit == math.inf else f", with a gpu_mem_limit of {limit:,}"
        return f"allocating {nbytes:,} bytes for {purpose}{with_limit}"
