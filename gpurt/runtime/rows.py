"""The rows that a loop reads and writes, one in each iteration.

Kernels use a row where it lies only if it is aligned, so on a device odd-sized rows are padded apart.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpurt import dims
from gpurt.dtypes import DType, NDArray
from gpurt.ep import HOST, Array, DeviceArray, MemorySpace, copy
from gpurt.ep.arrays import ANYWHERE
from gpurt.plan.bindings import ALIGNMENT
from gpurt.prims.host_tasks import expect_stackable
from gpurt.runtime.backend import PitchedAddress, QueueingBackend

# A loop may end long before its trip count. So its rows start with this much room, which then doubles.
_FIRST_CHUNK_BYTES = 16 << 20


class _DeviceRows(NamedTuple):
    """Rows of one shape that lie `pitch` bytes apart in `buffer`."""

    buffer: DeviceArray
    length: int
    shape: tuple[int, ...]
    dtype: DType
    pitch: int

    @classmethod
    def of(cls, array: DeviceArray) -> "_DeviceRows":
        length, shape = array.shape[0], array.shape[1:]
        return cls(array, length, shape, array.dtype, math.prod(shape) * array.dtype.itemsize)

    @classmethod
    def allocate(
        cls, memory: MemorySpace, length: int, shape: tuple[int, ...], dtype: DType
    ) -> "_DeviceRows":
        """Returns uninitialised rows, each of which is aligned."""
        pitch = dims.round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)
        buffer = memory.allocate((length * pitch,), np.dtype(np.uint8))
        assert isinstance(buffer, DeviceArray)
        return cls(buffer, length, shape, dtype, pitch)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def start(self, index: int = 0) -> PitchedAddress:
        return PitchedAddress(self.buffer.span.address + index * self.pitch, self.pitch)

    def row(self, index: int) -> DeviceArray:
        address = self.buffer.span.address + index * self.pitch
        return DeviceArray(self.buffer.memory, address, self.shape, self.dtype, owner=self.buffer)


def row_reader(array: DeviceArray, backend: QueueingBackend) -> Callable[[int], Array]:
    """Returns a function that gives an aligned view of each of the array's rows."""
    rows = _DeviceRows.of(array)
    if rows.pitch % ALIGNMENT == 0 == array.span.address % ALIGNMENT:
        return rows.row
    aligned = _DeviceRows.allocate(array.memory, rows.length, rows.shape, rows.dtype)
    backend.copy_rows(aligned.start(), rows.start(), rows.length, rows.row_bytes)
    return aligned.row


class OutputStack(MemorySpace):
    """Stacks one output of each of at most `capacity` iterations.

    As a run's target it is like `ANYWHERE`, but what the device computes goes straight to its place.
    """

    def __init__(self, memory: MemorySpace, backend: QueueingBackend | None, capacity: int) -> None:
        super().__init__(memory.info)
        self.device_type = self.location = ANYWHERE.location
        self._memory, self._backend, self._capacity = memory, backend, capacity
        self.length = 0
        self._first: tuple[DType, tuple[int, ...]] | None = None
        self._host_rows: dict[int, NDArray] = {}
        self._chunks: list[tuple[int, _DeviceRows]] = []  # each with the index of its first row
        self._allocated = 0  # rows
        self._offered: Array | None = None  # the last that `allocate` returned

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Returns the place of the next row, on the device."""
        self._check_row(dtype, shape)
        if self.length >= self._allocated:
            row_bytes = max(math.prod(shape) * dtype.itemsize, ALIGNMENT)
            end = min(max(_FIRST_CHUNK_BYTES // row_bytes, 2 * self.length, 1), self._capacity)
            chunk = _DeviceRows.allocate(self._memory, end - self._allocated, shape, dtype)
            self._chunks.append((self._allocated, chunk))
            self._allocated = end
        start, chunk = self._chunks[-1]
        self._offered = chunk.row(self.length - start)
        return self._offered

    def append(self, row: Array) -> None:
        if row is self._offered:
            self._offered = None
        elif isinstance(row, DeviceArray):
            copy(self.allocate(row.shape, row.dtype), row)
        else:
            self._check_row(row.dtype, row.shape)
            self._host_rows[self.length] = row
        self.length += 1

    def stacked(self) -> Array:
        """Returns all the rows, of which there must be some, as one array."""
        assert self._first is not None
        dtype, shape = self._first[0], (self.length, *self._first[1])
        whole = self._join_chunks(shape, dtype) if self._chunks else HOST.allocate(shape, dtype)
        for index, row in self._host_rows.items():
            copy(
                _DeviceRows.of(whole).row(index) if isinstance(whole, DeviceArray) else whole[index, ...], row
            )
        return whole

    def _join_chunks(self, shape: tuple[int, ...], dtype: DType) -> Array:
        _, first = self._chunks[0]
        if self.length <= first.length and first.pitch == first.row_bytes:
            return DeviceArray(first.buffer.memory, first.start().address, shape, dtype, owner=first.buffer)
        whole = self._memory.allocate(shape, dtype)
        assert isinstance(whole, DeviceArray) and self._backend is not None
        for start, chunk in self._chunks:
            count = min(chunk.length, self.length - start)
            self._backend.copy_rows(_DeviceRows.of(whole).start(start), chunk.start(), count, chunk.row_bytes)
        return whole

    def _check_row(self, dtype: DType, shape: tuple[int, ...]) -> None:
        if (dtype, shape) != self._first:
            self._first = self._first or (dtype, shape)
            expect_stackable(self._first, (dtype, shape))
