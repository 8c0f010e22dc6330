"""A pool of host memory for the large arrays of the reference implementations.

The C library gives large freed blocks back to the system, so every run would fault their pages in again.
A pool keeps them. A block returns to it only when the last view of its array is gone, so whoever holds an
array owns it, as with `np.empty`.
"""

import math
import weakref
from contextvars import ContextVar

import numpy as np

from gpurt.dims import round_up
from gpurt.dtypes import DType, NDArray

SMALLEST_POOLED = 256 << 10  # bytes
_LARGEST_POOLED = 64 << 20
_MOST_IDLE = 128 << 20

# glibc holds on to twice the largest block that it has seen freed. A pool hides the large ones from it, so
# without this one, which is never touched, the small arrays would fault instead.
np.empty(16 << 20, np.uint8)


class BufferPool:
    """Recycles large host buffers by size class. It has no lock, as a finalizer may run at any point."""

    def __init__(self) -> None:
        # By size, most recently used last. Each change to it is one atomic call.
        self._idle: dict[int, list[NDArray]] = {}

    def lend(self, count: int, dtype: DType) -> NDArray:
        """Returns an uninitialised vector, whose memory returns to the pool when its last view is gone."""
        size = _size_class(count * dtype.itemsize)
        try:
            block = self._idle[size].pop()
        except LookupError:
            block = np.empty(size, np.uint8)
        # Through a memoryview, so that views keep this array alive and not just the block.
        array = np.frombuffer(block.data, dtype, count)
        weakref.finalize(array, self._return_to_pool, weakref.ref(self), block).atexit = False
        return array

    @staticmethod
    def _return_to_pool(lender: "weakref.ref[BufferPool]", block: NDArray) -> None:
        if (pool := lender()) is None:
            return
        if sum(size * len(blocks) for size, blocks in pool._idle.copy().items()) + block.size > _MOST_IDLE:
            pool._idle = {}  # which also drops the sizes that runs no longer ask for
        pool._idle.setdefault(block.size, []).append(block)


def _size_class(nbytes: int) -> int:
    """Rounds a byte count up to its size class. There are four classes per power of two."""
    step = 1 << (nbytes.bit_length() - 3)
    return round_up(nbytes, step)


current_pool: ContextVar[BufferPool | None] = ContextVar("current_pool", default=None)


def empty(shape: tuple[int, ...], dtype: DType) -> NDArray:
    """Like `np.empty`, but takes large arrays from the current run's pool."""
    count = math.prod(shape)
    is_pooled = SMALLEST_POOLED <= count * dtype.itemsize <= _LARGEST_POOLED and not dtype.hasobject
    if is_pooled and (pool := current_pool.get()) is not None:
        return pool.lend(count, dtype).reshape(shape)
    return np.empty(shape, dtype)
