"""Finds out whether a plan is faster with dependent launches or without, by timing its first replays.

Starting kernels early can cost time on large grids. Both ways give the same bits, so real runs take turns.
"""

import statistics
from collections.abc import Sequence

_PAIRS = 8
_MOST_REPLAYS = 64  # for a plan whose sizes change too much to compare
_LEAST_GAIN = 0.02


class DependentLaunchTrial:
    """Alternates a plan's first replays with and without dependent launch, and keeps the faster."""

    def __init__(self) -> None:
        self.overlaps = True  # in the next run
        self.is_over = False
        self._replays = 0
        self._with_overlap: tuple[float, Sequence[int]] | None = None
        self._ratios: list[float] = []  # of the time without to the time with

    def record(self, overlapped: bool, seconds: float, symbol_values: Sequence[int]) -> None:
        """Records the time of one graph replay, and decides how the next one launches."""
        if overlapped:
            self._with_overlap = seconds, symbol_values
        elif (before := self._with_overlap) is not None:
            if all(abs(a - b) <= max(abs(a), 8) / 8 for a, b in zip(symbol_values, before[1], strict=True)):
                self._ratios.append(seconds / before[0])
            self._with_overlap = None
        self._replays += 1
        self.overlaps = not overlapped
        if len(self._ratios) >= _PAIRS or self._replays >= _MOST_REPLAYS:
            self.end()

    def end(self) -> None:
        """Ends the trial. Dependent launch stays on unless it lost three pairs in four."""
        ratios = self._ratios
        self.overlaps = len(ratios) < _PAIRS or statistics.quantiles(ratios)[-1] > 1 - _LEAST_GAIN
        self.is_over = True
