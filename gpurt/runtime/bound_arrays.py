"""The fast path for IOBinding, whose arrays mostly stay the same from one run to the next."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from gpurt.ep.arrays import Array, MemorySpace, OutputTarget, span_of
from gpurt.plan.bindings import ALIGNMENT, BufferBindings, MemorySpan
from gpurt.plan.signature import Observation, PlanSignature
from gpurt.runtime.aliasing import SpanIndex
from gpurt.runtime.symbolic_inputs import observe_value


class BoundInputs(list[Array]):
    """The inputs of an IOBinding, with its output `targets`, so that each layer examines them only once.

    The binding may replace the arrays at the rebound positions. The rest keep their address, dtype and shape
    for as long as this object is used, and each plan cache or executable may cache that in `memos`.
    """

    def __init__(
        self,
        inputs: Iterable[Array],
        targets: Sequence[OutputTarget],
        rebound_inputs: tuple[int, ...] = (),
        rebound_targets: tuple[int, ...] = (),
    ) -> None:
        super().__init__(inputs)
        self.targets: Sequence[Any] = targets
        self.rebound_inputs, self.rebound_targets = rebound_inputs, rebound_targets
        self.memos: dict[object, Any] = {}

    def rebound_layout(self) -> list[object] | None:
        """Returns the rebound arrays' locations, alignments and dtypes, or None if one aliases a buffer."""
        read, written = self._fixed_spans
        layout: list[object] = []
        rebound_outputs: list[MemorySpan] = []
        for index in self.rebound_targets:
            span = span_of(self.targets[index])
            if read.overlaps(span) or written.overlaps(span) or any(map(span.overlaps, rebound_outputs)):
                return None
            rebound_outputs.append(span)
            layout += span.location, span.location == "cpu" or not span.address % ALIGNMENT
            layout.append(self.targets[index].dtype)
        for index in self.rebound_inputs:
            span = span_of(self[index])
            if written.overlaps(span) or (rebound_outputs and any(map(span.overlaps, rebound_outputs))):
                return None
            layout += span.location, span.location == "cpu" or not span.address % ALIGNMENT, self[index].dtype
        return layout

    @functools.cached_property
    def _fixed_spans(self) -> tuple[SpanIndex, SpanIndex]:
        """The memory of the inputs, and of the outputs, that are never rebound."""

        def span_index(items: Sequence[OutputTarget], rebound: tuple[int, ...]) -> SpanIndex:
            kept = (each for index, each in enumerate(items) if index not in rebound)
            return SpanIndex(
                span_of(each) for each in kept if not (each is None or isinstance(each, MemorySpace))
            )

        return span_index(self, self.rebound_inputs), span_index(self.targets, self.rebound_targets)


class IncrementalGuard:
    """Rechecks the guards of a binding's last plan, for only the arrays that may have changed since."""

    def __init__(
        self,
        arrays: BoundInputs,
        layout: list[object],
        bindings: BufferBindings,
        signature: PlanSignature,
        observed: list[Observation],
        read: Sequence[int],
    ) -> None:
        """The plan fits `arrays` now. `observed` holds their shapes and dtypes, but no values."""
        self._layout = layout
        self._observed, self._read, self._first_value = observed, read, len(observed)
        self._target_positions = [
            (len(arrays) + bindings.bound.index(index), index) for index in arrays.rebound_targets
        ]
        values = range(len(observed), len(observed) + len(read))
        self._signature = signature.narrowed(
            {*arrays.rebound_inputs, *(position for position, _ in self._target_positions), *values}
        )

    def match(self, arrays: BoundInputs) -> list[int] | None:
        """Returns the plan's symbol values if its guards still hold, and otherwise None."""
        if arrays.rebound_layout() != self._layout:
            return None
        observed = self._observed
        for index in arrays.rebound_inputs:
            observed[index] = arrays[index].shape
        for position, index in self._target_positions:
            observed[position] = arrays.targets[index].shape
        if self._read:
            observed[self._first_value :] = [observe_value(arrays[index]) for index in self._read]
        return self._signature.match(observed)
