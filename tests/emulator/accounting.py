"""Counts of what the device did."""

import mmap
import os
import tempfile
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .faults import REPORT_VARIABLE

TOTALS = (
    *("kernel_launches", "graph_launches", "graph_captures", "module_loads", "allocations"),
    *("bytes_read", "bytes_written", "bytes_loaded", "mma_instructions", "bank_conflicts"),
    *("wgmma_instructions", "dependent_launches", "synchronizations", "copies"),
)
_INDEX = {name: index for index, name in enumerate(TOTALS)}


class Conflict(NamedTuple):
    """The bank conflicts of one instruction."""

    passes: int
    locate: Callable[[], str]  # its source line, which is slow to find

    def __repr__(self) -> str:
        return f"{self.passes} at {self.locate()}"


class LaunchRecord(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    bytes_read: int
    bytes_loaded: int
    bytes_written: int
    mma_instructions: int
    bank_conflicts: int = 0
    wgmma_instructions: int = 0
    dependent_launches: int = 0  # 1 if it was allowed to start before the kernel ahead of it ended
    conflicts: tuple[Conflict, ...] = ()


@dataclass(eq=False)
class Measurement:
    """What happened inside `measure()`. Each total is an attribute too: `measured.graph_launches`."""

    totals: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TOTALS, 0))
    launches: list[LaunchRecord] = field(default_factory=list)
    seconds: float = 0.0  # spent inside the emulator

    def __getattr__(self, name: str) -> int:
        if name not in TOTALS:
            raise AttributeError(name)
        return self.totals[name]


class Counters:
    """The process's running totals, which also go to every open `Measurement`."""

    def __init__(self):
        self.measurements: list[Measurement] = []
        self._totals = memoryview(_storage(8 * len(TOTALS))).cast("q")

    def totals(self) -> dict[str, int]:
        return dict(zip(TOTALS, self._totals, strict=True))

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._totals[_INDEX[name]] += amount
            for measurement in self.measurements:
                measurement.totals[name] += amount

    def count_launch(self, launch: LaunchRecord) -> None:
        self.count(kernel_launches=1, **{name: getattr(launch, name) for name in launch._fields[4:-1]})
        for measurement in self.measurements:
            measurement.launches.append(launch)


def sum_reports(folder: Path) -> dict[str, int]:
    """Adds up the totals that the processes have left in `folder`."""
    processes = [array("q", path.read_bytes()) for path in folder.glob("*.totals")]
    return {name: sum(totals[index] for totals in processes if totals) for name, index in _INDEX.items()}


def _storage(nbytes: int) -> bytearray | mmap.mmap:
    """Returns memory for the totals: under `python -m tests.emulator` a file, which survives a crash."""
    if not os.path.isdir(folder := os.environ.get(REPORT_VARIABLE, "")):
        return bytearray(nbytes)
    with tempfile.NamedTemporaryFile(suffix=".totals", dir=folder, delete=False) as file:
        file.truncate(nbytes)
        return mmap.mmap(file.fileno(), nbytes)
