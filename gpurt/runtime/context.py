"""The state that all the plans of one group share, those of its stages and subgraphs included."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gpurt.ep import CompiledGroup, MemorySpace
from gpurt.runtime.backend import Backend
from gpurt.trace import TraceableGraph


@dataclass(frozen=True)
class RuntimeContext:
    backend: Backend
    memory: MemorySpace
    compile: Callable[[TraceableGraph, "RuntimeContext"], CompiledGroup]  # for the subgraphs of host tasks
    run_numbers: Iterator[int] = field(default_factory=itertools.count)
