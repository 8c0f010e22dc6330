"""The fast path for IOBinding, whose arrays mostly stay the same from one run to the next."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from gpurt.ep.arrays import Array, Memory, Target, span_of
from gpurt.plan.signature import Fact, Signature
from gpurt.plan.wiring import ALIGNMENT, Span, Wiring
from gpurt.runtime.frames import value_fact
from gpurt.runtime.locations import Reach


class Standing(list[Array]):
    """The inputs of an IOBinding, with its output `targets`, so that each layer examines them only once.

    The binding may replace the arrays at the rebound positions. The rest keep their address, dtype and shape
    for as long as this object is used. In `memos`, each plan cache or executable keeps what it knows of
    those.
    """

    def __init__(
        self,
        inputs: Iterable[Array],
        targets: Sequence[Target],
        loose_inputs: tuple[int, ...] = (),
        loose_targets: tuple[int, ...] = (),
    ) -> None:
        super().__init__(inputs)
        self.targets: Sequence[Any] = targets
        self.loose_inputs, self.loose_targets = loose_inputs, loose_targets
        self.memos: dict[object, Any] = {}

    def outline(self) -> list[object] | None:
        """Returns the rebound arrays' locations, alignments and dtypes, or None if one aliases a buffer."""
        read, written = self._settled
        outline: list[object] = []
        loose_written: list[Span] = []
        for index in self.loose_targets:
            span = span_of(self.targets[index])
            if read.overlaps(span) or written.overlaps(span) or any(map(span.overlaps, loose_written)):
                return None
            loose_written.append(span)
            outline += span.place, span.place == "cpu" or not span.address % ALIGNMENT
            outline.append(self.targets[index].dtype)
        for index in self.loose_inputs:
            span = span_of(self[index])
            if written.overlaps(span) or (loose_written and any(map(span.overlaps, loose_written))):
                return None
            outline += span.place, span.place == "cpu" or not span.address % ALIGNMENT, self[index].dtype
        return outline

    @functools.cached_property
    def _settled(self) -> tuple[Reach, Reach]:
        """The memory of the inputs, and of the outputs, that are never rebound."""
        def reach(items: Sequence[Target], loose: tuple[int, ...]) -> Reach:
            kept = (each for index, each in enumerate(items) if index not in loose)
            return Reach(span_of(each) for each in kept if not (each is None or isinstance(each, Memory)))

        return reach(self, self.loose_inputs), reach(self.targets, self.loose_targets)


class Shortcut:
    """Rechecks the guards of a binding's last plan, for only the arrays that may have changed since."""
    def __init__(
        self,
        arrays: Standing,
        outline: list[object],
        wiring: Wiring,
        signature: Signature,
        facts: list[Fact],
        read: Sequence[int],
    ) -> None:
        """The plan fits `arrays` now. `observed` holds their shapes and dtypes, but no values."""
        self._outline = outline
        self._facts, self._read, self._first_value = facts, read, len(facts)
        self._target_facts = [
            (len(arrays) + wiring.bound.index(index), index) for index in arrays.loose_targets
        ]
        values = range(len(facts), len(facts) + len(read))
        self._signature = signature.narrowed(
            {*arrays.loose_inputs, *(position for position, _ in self._target_facts), *values}
        )

    def match(self, arrays: Standing) -> list[int] | None:
        """Returns the plan's symbol values if its guards still hold, and otherwise None."""
        if arrays.outline() != self._outline:
            return None
        facts = self._facts
        for index in arrays.loose_inputs:
            facts[index] = arrays[index].shape
        for position, index in self._target_facts:
            facts[position] = arrays.targets[index].shape
        if self._read:
            facts[self._first_value :] = [value_fact(arrays[index]) for index in self._read]
        return self._signature.match(facts)
