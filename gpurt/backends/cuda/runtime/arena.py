"""Memory planning: places a plan's temporaries in one allocation, overlapping those never live together."""

import bisect
from collections.abc import Iterable, Mapping, Sequence

from gpurt import dims
from gpurt.plan.views import Buffer

GRANULE = 256  # cuBLASLt's fastest kernels want this alignment


def assign_offsets(
    steps: Sequence[Iterable[Buffer]], start: int, in_place: Mapping[Buffer, Buffer] | None = None
) -> tuple[dict[Buffer, int], int]:
    """Returns an offset from `start` on for each buffer that a step uses, and the end of the arena.

    An output in `in_place` takes over its input's memory, if no later step uses that.
    """
    last_use = {buffer: index for index, step in enumerate(steps) for buffer in step}
    offsets: dict[Buffer, int] = {}
    space = _BestFitAllocator(dims.round_up(start, GRANULE))
    for index, step in enumerate(steps):
        sizes = {buffer: dims.round_up(max(dims.upper_bound(buffer.nbytes), 1), GRANULE) for buffer in step}
        for buffer, size in list(sizes.items()):
            if buffer in offsets:
                continue
            operand = in_place and in_place.get(buffer)
            if operand and operand in offsets and last_use[operand] == index and sizes.get(operand) == size:
                offsets[buffer] = offsets[operand]
                del sizes[operand]
            else:
                offsets[buffer] = space.allocate(size)
        for buffer, size in sizes.items():
            if last_use[buffer] == index:
                space.free(offsets[buffer], offsets[buffer] + size)
    return offsets, space.peak


class _BestFitAllocator:
    """A best-fit allocator of offsets, which grows at the top if no gap fits."""

    def __init__(self, start: int) -> None:
        self._top = self.peak = start
        self._gaps: list[tuple[int, int]] = []  # (size, start), sorted
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        index = bisect.bisect_left(self._gaps, (size, 0))
        if index == len(self._gaps):
            self._top += size
            self.peak = max(self.peak, self._top)
            return self._top - size
        start, end = self._remove_gap(self._gaps[index][1])
        if start + size < end:
            self.free(start + size, end)
        return start

    def free(self, start: int, end: int) -> None:
        if start in self._start_of:
            start, _ = self._remove_gap(self._start_of[start])
        if end in self._end_of:
            _, end = self._remove_gap(end)
        if end == self._top:
            self._top = start
        else:
            self._end_of[start], self._start_of[end] = end, start
            bisect.insort(self._gaps, (end - start, start))

    def _remove_gap(self, start: int) -> tuple[int, int]:
        """Removes the gap at `start` from the free list, and returns its bounds."""
        end = self._end_of.pop(start)
        del self._start_of[end], self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        return start, end
