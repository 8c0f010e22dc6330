"""Checks the plan of a binding's last run against only what can have changed since."""

from collections.abc import Sequence

from gpurt.plan.signature import Fact, Signature
from gpurt.plan.wiring import Wiring
from gpurt.runtime.bound_arrays import Standing
from gpurt.runtime.frames import value_fact


class Shortcut:
    def __init__(
        self,
        arrays: Standing,
        outline: list[object],
        wiring: Wiring,
        signature: Signature,
        facts: list[Fact],
        read: Sequence[int],
    ) -> None:
        """The plan fits `arrays` now. `facts` are all of theirs but the values of the inputs `read`."""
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
        """The values of the plan's atoms, if it still fits."""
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
