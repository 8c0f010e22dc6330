"""Device memory, through CuPy."""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
from cupy.cuda import driver, runtime

from gpurt import dims, errors
from gpurt.backends.cuda.driver import forks, readers
from gpurt.backends.cuda.driver.device_guard import Memory, PinnedMemory, device_guard, release_on
from gpurt.dtypes import DType
from gpurt.ep.resources import Allocator

_OUT_OF_MEMORY = 2  # in the runtime's and the driver's numbering

# Waiting for a whole device is an error while any stream is capturing, and spoils that capture.
capture_lock = threading.RLock()

CUDA_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError, cupy.cuda.memory.OutOfMemoryError)


def explain_error(error: Exception, doing: str) -> Exception:
    if isinstance(error, MemoryError) or getattr(error, "status", None) == _OUT_OF_MEMORY:
        return errors.Fail(f"out of GPU memory while {doing}")
    return errors.EPFail(f"CUDA failed while {doing}: {error}")


@contextmanager
def working(device_id: int, doing: str) -> Iterator[None]:
    """Makes the device current, and turns CUDA's errors into gpurt's."""
    forks.check()
    try:
        with device_guard(device_id):
            yield
    except CUDA_ERRORS as error:
        raise explain_error(error, doing) from None


def copy_bytes(target: int, source: int, nbytes: int, stream: int) -> None:
    if nbytes:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream)


def array_at(address: int, shape: tuple[int, ...], dtype: DType, owner: object = None) -> Any:
    """A CuPy array over memory of the current device."""
    memory = cupy.cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, owner, runtime.getDevice())
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


class Pinned:
    """Host memory that the device reads and writes by itself."""

    def __init__(self, nbytes: int) -> None:
        pointer = cupy.cuda.PinnedMemoryPointer(PinnedMemory(nbytes), 0)
        self.address: int = pointer.ptr
        self.bytes = memoryview(pointer).cast("B")


class _Budget:
    """Takes memory from the driver, up to a limit. The driver gets it back when the pointer is dropped."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        # No running total, which an interrupt between an allocation and its count would put out for good.
        self._sizes: weakref.WeakKeyDictionary[Memory, int] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()

    def take(self, nbytes: int) -> Any:
        with self._lock:
            if self.limit < math.inf and sum(self._sizes.values()) + nbytes > self.limit:
                raise runtime.CUDARuntimeError(_OUT_OF_MEMORY)
            memory = Memory(nbytes)
            self._sizes[memory] = nbytes
        return cupy.cuda.MemoryPointer(memory, 0)


class CudaAllocator(Allocator):
    """Tensors up to `pooled_bytes` are recycled through a pool, which is freed with this object.

    Whatever writes them follows the work on the stream `follows`.
    """

    def __init__(
        self,
        device_id: int,
        *,
        limit: float = math.inf,
        pooled_bytes: float = math.inf,
        follows: int = readers.LEGACY_STREAM,
    ) -> None:
        self.device_id, self._follows = device_id, follows
        self._budget = _Budget(limit)
        with working(device_id, "starting the GPU"):
            self._pool = cupy.cuda.MemoryPool(self._budget.take)
            self._pool.set_limit(size=0)  # CUPY_GPU_MEMORY_LIMIT is for the application's own pool
        # A CuPy pool that is dropped never gives its free blocks back.
        weakref.finalize(self, release_on, device_id, self._pool.free_all_blocks).atexit = False
        self._pooled_bytes = pooled_bytes

    def alloc(self, nbytes: int) -> Any:
        """CuPy pools by stream. gpurt has finished with a tensor that is dropped, so one pool serves all."""
        forks.check()
        with device_guard(self.device_id), cupy.cuda.Stream.null:
            memory = self.scratch(nbytes)
        readers.await_readers(self.device_id, self._follows, self.synchronize)
        return memory

    def synchronize(self) -> None:
        with working(self.device_id, "waiting for the device"), capture_lock:
            runtime.deviceSynchronize()

    def scratch(self, nbytes: int) -> Any:
        """For a custom kernel, which may drop it with work still queued. Only that stream reuses it.

        The device is current.
        """
        if nbytes > self._pooled_bytes:
            return self.reserve(nbytes, "a tensor")
        # Eight sizes to each doubling, so that a cache that grows with every token reuses its blocks.
        rounded = dims.round_up(nbytes, max(dims.next_power_of_two(nbytes) // 16, 1))
        try:
            return self._pool.malloc(rounded)
        except CUDA_ERRORS as error:
            raise explain_error(error, self._allocating(nbytes, "a tensor")) from None

    def reserve(self, nbytes: int, purpose: str) -> Any:
        """Memory that goes back to the driver, and not to the pool."""
        with working(self.device_id, self._allocating(nbytes, purpose)):
            try:
                return self._budget.take(nbytes)
            except runtime.CUDARuntimeError:
                self._pool.free_all_blocks()
                return self._budget.take(nbytes)

    def _allocating(self, nbytes: int, purpose: str) -> str:
        limit = "" if self._budget.limit == math.inf else f", with a gpu_mem_limit of {self._budget.limit:,}"
        return f"allocating {nbytes:,} bytes for {purpose}{limit}"
