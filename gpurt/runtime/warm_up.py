"""Warm-up: the ranges of input sizes for which plans and CUDA graphs are made before any run."""

import bisect
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import onnx_ir as ir

from gpurt import errors
from gpurt.dims import Dim, Sym, SymbolScope
from gpurt.dtypes import DType
from gpurt.plan.signature import Observation, ShapeHistory
from gpurt.runtime.backend import Executable

DimName: TypeAlias = str | tuple[str, int]  # of a size, or else its input and axis
DimSizes: TypeAlias = dict[DimName, int]
PlannedRuns: TypeAlias = Mapping[Executable, Sequence[Sequence[int]]]  # the symbol values of each run

_MAX_COMBINATIONS = 1 << 15
_LOW_END = 8  # the lowest eighth of a range has its own plans
_DENSITIES = (32, 16, 8, 4, 2, 1)  # sizes an octave


class WarmUpIncomplete(Exception):
    """Warm-up could not prepare everything, so the first runs will. The message says why."""


@runtime_checkable
class CapturingBackend(Protocol):
    """A backend that captures graphs, such as CUDA graphs, for its runs."""

    def capture_ahead(self, runs: PlannedRuns, threads: int) -> None:
        """Captures the graphs of these runs without running them. Inputs and outputs are on the host."""


class InputSpec(NamedTuple):
    """An input's dtype and shape, with no data."""

    dtype: DType
    shape: Observation


class ShapeRanges:
    """The input shapes to warm up: a range of values for each dynamic size."""

    def __init__(self, inputs: Mapping[ir.Value, InputSpec], sizes: Mapping[DimName, range]) -> None:
        """The shapes of `inputs` hold the names of their dynamic sizes."""
        self._inputs, self._sizes = inputs, sizes

    def __iter__(self) -> Iterator[DimSizes]:
        """Yields the combinations of sizes, from the smallest to the largest."""
        for combination in itertools.product(*_sample_ranges(list(self._sizes.values()))):
            yield dict(zip(self._sizes, combination, strict=True))

    def shapes(self, sizes: Mapping[DimName, Dim]) -> list[Observation]:
        """Returns the input shapes, with these values for the named sizes."""
        return [tuple([sizes.get(dim, dim) for dim in each.shape]) for each in self._inputs.values()]

    def specs(self, sizes: DimSizes) -> list[InputSpec]:
        pairs = zip(self._inputs.values(), self.shapes(sizes), strict=True)
        return [InputSpec(each.dtype, shape) for each, shape in pairs]

    def patterns(self, sizes: DimSizes, scope: SymbolScope) -> list[Observation]:
        """Returns the input shapes at `sizes`, with a new symbol for each size that varies."""
        varying = (name for name, size in sizes.items() if size > 1 and len(self._sizes[name]) > 1)
        return self.shapes(
            {**sizes, **{name: _bounded_symbol(scope, sizes[name], self._sizes[name]) for name in varying}}
        )


class WarmUpHistory(ShapeHistory):
    """A shape history for one warm-up plan, whose symbols come from the ranges and not from past runs."""

    def __init__(self, ranges: ShapeRanges, sizes: DimSizes) -> None:
        super().__init__()
        self._ranges, self._sizes = ranges, sizes

    def generalise(self, observed: Mapping[Hashable, Observation], scope: SymbolScope) -> list[Observation]:
        return self._ranges.patterns(self._sizes, scope)


def _bounded_symbol(scope: SymbolScope, size: int, sizes: range) -> Sym:
    """Returns a symbol for `size`, with an upper bound from its range.

    Grids are sized for a plan's bounds, so the low end of a wide range has plans of its own.
    """
    split = sizes[-1] // _LOW_END
    if split < 2 * max(sizes[0], 2):
        return scope.symbol(size, sizes[-1])
    symbol = scope.symbol(size, split if size <= split else sizes[-1])
    bool(symbol > split)  # the guard keeps the small runs from the large plan
    return symbol


def _sample_ranges(ranges: Sequence[range]) -> Sequence[Sequence[int]]:
    """Returns all of each range or, if there are too many combinations, a geometric sample of it."""
    samples = ([_geometric_sample(each, density) for each in ranges] for density in _DENSITIES)
    for sample in itertools.chain([ranges], samples):
        if math.prod(map(len, sample)) <= _MAX_COMBINATIONS:
            return sample
    raise errors.InvalidArgument("these ranges combine in too many ways to warm up; fix some of the sizes")


def _geometric_sample(sizes: range, density: int) -> list[int]:
    """Returns `density` sizes from each octave of the range, and both its ends."""
    marks = (2 ** (step / density) for step in range(density * sizes[-1].bit_length()))
    found = {sizes[bisect.bisect_left(sizes, mark)] for mark in marks if mark <= sizes[-1]}
    return sorted({sizes[0], *found, sizes[-1]})
