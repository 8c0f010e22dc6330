"""The state that all the plans of one group share, those of its stages and subgraphs included."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gpurt.ep import Compute, Memory
from gpurt.runtime.backend import Backend
from gpurt.trace import Routine


@dataclass(frozen=True)
class Shared:
    backend: Backend
    memory: Memory
    compile: Callable[[Routine, "Shared"], Compute]  # for the body that a task runs
    run_numbers: Iterator[int] = field(default_factory=itertools.count)
