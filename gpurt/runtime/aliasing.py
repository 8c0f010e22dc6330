"""Finds the buffer bindings of a run from its arrays. Most runs pass through here, so it is tuned."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from gpurt.ep import Array, DeviceArray, OutputTarget, span_of
from gpurt.plan.bindings import ALIGNMENT, BufferBindings, BufferRef, MemorySpan, analyse_buffers


class SpanIndex:
    """A sorted set of memory spans, which answers overlap queries by bisection."""

    def __init__(self, spans: Iterable[MemorySpan]) -> None:
        self._spans = sorted(span for span in spans if span.nbytes)
        self._ends = list(
            itertools.accumulate(((s.location, s.address + s.nbytes) for s in self._spans), max)
        )

    def overlaps(self, span: MemorySpan) -> bool:
        place, address, nbytes = span
        before = bisect.bisect_left(self._spans, (place, address + nbytes))
        return before > 0 and self._ends[before - 1] > (place, address)


def _unaligned_span(array: DeviceArray) -> MemorySpan | str:
    """Returns an unaligned array's span, and only the location of any other."""
    return array.span if array.span.address % ALIGNMENT else array.span.location


def find_bindings(inputs: Sequence[Array], targets: Sequence[OutputTarget]) -> BufferBindings:
    """Returns where a run's inputs and outputs are, and which of them alias."""
    written: list[MemorySpan] = []  # the caller's host memory that the run writes

    def locate_target(target: OutputTarget) -> BufferRef:
        if isinstance(target, np.ndarray):
            written.append(span_of(target))
            return written[-1]
        return None if target is None else target.location  # type: ignore[union-attr]

    outputs = tuple([each.span if type(each) is DeviceArray else locate_target(each) for each in targets])
    if MemorySpan not in map(type, outputs):  # nothing can alias, so new addresses find cached bindings
        return analyse_buffers(
            tuple([_unaligned_span(each) if type(each) is DeviceArray else "cpu" for each in inputs]), outputs
        )
    if not written:
        return analyse_buffers(
            tuple([each.span if type(each) is DeviceArray else "cpu" for each in inputs]), outputs
        )

    index = SpanIndex(written)

    def locate_input(array: Array) -> MemorySpan | str:
        """An address that overlaps nothing is left out, so that a new feed finds the cached bindings."""
        span = span_of(array)
        return span if index.overlaps(span) else "cpu"

    return analyse_buffers(
        tuple([each.span if type(each) is DeviceArray else locate_input(each) for each in inputs]), outputs
    )
