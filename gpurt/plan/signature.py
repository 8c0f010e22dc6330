"""Guards: what a plan assumes of a run's shapes, dtypes and values, and the check before each replay.

An observation is a tuple: the shape of an input or a bound output, the dtypes that may change, or the
elements of an input that is read as a value. A pattern is an observation with `Sym`s in it.
"""

import bisect
import copy
import operator
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from gpurt import dims
from gpurt.dims import Sym, SymbolScope

Observation: TypeAlias = tuple[Any, ...]


class ShapeHistory:
    """Remembers which sizes and values have changed between plans. Later plans make those symbols."""

    def __init__(self) -> None:
        self._first_seen: dict[tuple[Hashable, int, int], object] = {}
        self._changing: set[tuple[Hashable, int, int]] = set()

    def expect_changes(self, name: Hashable, pattern: Observation) -> None:
        """Marks the symbolic positions of `pattern` as changing."""
        self._changing.update(
            (name, len(pattern), axis) for axis, dim in enumerate(pattern) if isinstance(dim, Sym)
        )

    def generalise(self, observed: Mapping[Hashable, Observation], scope: SymbolScope) -> list[Observation]:
        """Returns each observation with new symbols for the numbers that have ever changed.

        Numbers that are equal now share a symbol.
        """
        values: set[int] = set()
        for name, each in observed.items():
            for axis, value in enumerate(each):
                if self._first_seen.setdefault((name, len(each), axis), value) != value:
                    self._changing.add((name, len(each), axis))
                if (name, len(each), axis) in self._changing and isinstance(value, int) and value > 1:
                    values.add(value)
        ordered = sorted(values)
        symbols = {value: scope.symbol(value, _upper_bound(value, ordered)) for value in ordered}
        return [
            tuple(
                symbols.get(value, value) if (name, len(each), axis) in self._changing else value
                for axis, value in enumerate(each)
            )
            for name, each in observed.items()
        ]


def _upper_bound(value: int, ordered: Sequence[int]) -> int:
    """Returns the upper bound for a new symbol: a power of two that covers nearby sizes too."""
    # Sizes that are close, like a past and a total length, grow together. With one bound between them,
    # they outgrow their plan together.
    return dims.next_power_of_two(ordered[bisect.bisect(ordered, value + value // 8 + 1) - 1])


class PlanSignature:
    """The shapes, dtypes and values that a plan accepts."""

    def __init__(self, scope: SymbolScope, patterns: Sequence[Observation | None]) -> None:
        """A pattern of None matches anything."""
        self._scope = scope
        given = {index: pattern for index, pattern in enumerate(patterns) if pattern is not None}
        self._static = {index: pattern for index, pattern in given.items() if dims.is_static(pattern)}
        self._set_static(self._static)

        sources: dict[dims.Polynomial, tuple[int, int]] = {}
        alike: dict[str, tuple[Observation, list[int]]] = {}  # all the caches of a model have one pattern
        for index, pattern in given.items():
            if not dims.is_static(pattern):
                alike.setdefault(repr(pattern), (pattern, []))[1].append(index)
            for axis, dim in enumerate(pattern):
                if isinstance(dim, Sym):
                    sources.setdefault(dim.terms, (index, axis))
        self._changing = list(alike.values())
        self._sources = [sources[symbol.terms] for symbol in scope.symbols]

    def narrowed(self, changing: Collection[int]) -> "PlanSignature":
        """Returns a faster signature, for observations that matched and change only at `changing`."""
        narrow = copy.copy(self)
        narrow._set_static(index for index in changing if index in self._static)
        narrow._changing = []
        for pattern, indices in self._changing:
            kept = [index for index in indices if index not in changing]  # equal, so one stands for all
            narrow._changing.append(
                (pattern, [*kept[:1], *(index for index in indices if index in changing)])
            )
        return narrow

    def _set_static(self, indices: Iterable[int]) -> None:
        """Sets which static patterns `match` compares."""
        fixed = list(indices)
        self._get_fixed: Any = operator.itemgetter(*fixed) if fixed else lambda observed: None
        self._fixed = self._get_fixed(self._static)

    def match(self, observed: Sequence[Observation]) -> list[int] | None:
        """Returns the symbol values if the plan's guards hold for `observed`, and otherwise None."""
        if self._get_fixed(observed) != self._fixed:
            return None
        try:
            symbol_values = self._scope.bind([observed[index][axis] for index, axis in self._sources])
        except IndexError:  # another rank
            return None
        if symbol_values is None:
            return None
        for pattern, indices in self._changing:
            expected = dims.evaluate_shape(pattern, symbol_values)
            for index in indices:
                if observed[index] != expected:
                    return None
        return symbol_values
