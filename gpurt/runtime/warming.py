"""Plans ahead for ranges of sizes, with no inputs, and has the backend capture what those runs would."""

import bisect
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import onnx_ir as ir

from gpurt import errors
from gpurt.dims import Dim, Scope, Sym
from gpurt.dtypes import DType
from gpurt.plan.signature import Fact, History
from gpurt.runtime.backend import Executable

Name: TypeAlias = str | tuple[str, int]  # of a size, or else its input and axis
Sizes: TypeAlias = dict[Name, int]
Runs: TypeAlias = Mapping[Executable, Sequence[Sequence[int]]]  # the atoms of each

_MAX_COMBINATIONS = 1 << 15
_LOW_END = 8  # the lowest eighth
_DENSITIES = (32, 16, 8, 4, 2, 1)  # sizes an octave


class NotWarm(Exception):
    """Says why some of the work is left to the runs."""


@runtime_checkable
class Capturing(Protocol):
    """A backend that keeps more for a run than its plan."""

    def capture_ahead(self, runs: Runs, threads: int) -> None:
        """Runs nothing. The inputs and the outputs of these runs are on the host."""


class Blank(NamedTuple):
    """An input of which only this is known."""

    dtype: DType
    shape: Fact


class Ranges:
    """The runs to prepare for."""

    def __init__(self, inputs: Mapping[ir.Value, Blank], sizes: Mapping[Name, range]) -> None:
        """The shapes of `inputs` hold names for their open sizes."""
        self._inputs, self._sizes = inputs, sizes

    def __iter__(self) -> Iterator[Sizes]:
        """From the smallest to the largest."""
        for combination in itertools.product(*_thinned(list(self._sizes.values()))):
            yield dict(zip(self._sizes, combination, strict=True))

    def shapes(self, sizes: Mapping[Name, Dim]) -> list[Fact]:
        return [tuple([sizes.get(dim, dim) for dim in each.shape]) for each in self._inputs.values()]

    def blanks(self, sizes: Sizes) -> list[Blank]:
        pairs = zip(self._inputs.values(), self.shapes(sizes), strict=True)
        return [Blank(each.dtype, shape) for each, shape in pairs]

    def patterns(self, sizes: Sizes, scope: Scope) -> list[Fact]:
        """Each size that varies gets a symbol of its own."""
        varying = (name for name, size in sizes.items() if size > 1 and len(self._sizes[name]) > 1)
        return self.shapes(
            {**sizes, **{name: _symbol(scope, sizes[name], self._sizes[name]) for name in varying}}
        )


class Foresight(History):
    """Takes the place of a history for one plan."""

    def __init__(self, ranges: Ranges, sizes: Sizes) -> None:
        super().__init__()
        self._ranges, self._sizes = ranges, sizes

    def generalise(self, facts: Mapping[Hashable, Fact], scope: Scope) -> list[Fact]:
        return self._ranges.patterns(self._sizes, scope)


def _symbol(scope: Scope, size: int, sizes: range) -> Sym:
    """Grids are sized for a plan's bounds, so the low end of a wide range has plans of its own."""
    split = sizes[-1] // _LOW_END
    if split < 2 * max(sizes[0], 2):
        return scope.symbol(size, sizes[-1])
    symbol = scope.symbol(size, split if size <= split else sizes[-1])
    bool(symbol > split)  # the guard keeps the small runs from the large plan
    return symbol


def _thinned(ranges: Sequence[range]) -> Sequence[Sequence[int]]:
    """All the sizes or, if they combine in too many ways, geometric series that keep both ends."""
    samples = ([_series(each, density) for each in ranges] for density in _DENSITIES)
    for sample in itertools.chain([ranges], samples):
        if math.prod(map(len, sample)) <= _MAX_COMBINATIONS:
            return sample
    raise errors.InvalidArgument("these ranges combine in too many ways to warm up; fix some of the sizes")


def _series(sizes: range, density: int) -> list[int]:
    marks = (2 ** (step / density) for step in range(density * sizes[-1].bit_length()))
    found = {sizes[bisect.bisect_left(sizes, mark)] for mark in marks if mark <= sizes[-1]}
    return sorted({sizes[0], *found, sizes[-1]})
