"""Runs the host tasks of operators, such as a Loop's iterations, at a graph break."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from gpurt import errors
from gpurt.dtypes import NDArray
from gpurt.ep import Array, CompiledGroup, DeviceArray, OutputTarget, PlanReport, copy, copy_to, to_host
from gpurt.ep.arrays import ANYWHERE, HOST
from gpurt.options import RunOptions
from gpurt.prims.host_tasks import GraphBody, HostTask, TaskArray
from gpurt.runtime.backend import QueueingBackend
from gpurt.runtime.context import RuntimeContext
from gpurt.runtime.rows import OutputStack, row_reader
from gpurt.trace import TraceableGraph

# The options of the run that this thread is in. Another thread may set their terminate flag.
run_options: ContextVar[RunOptions | None] = ContextVar("run_options", default=None)

# A smaller array may be a size that a plan reads, and costs next to nothing to send with each launch.
_RESIDENT_BYTES = 1024


class HostTaskRunner:
    """Implements `TaskRuntime` for one plan's task: runs subgraphs, and moves and slices arrays."""

    def __init__(self, context: RuntimeContext) -> None:
        self._context, self._memory = context, context.memory
        self._queueing = context.backend if isinstance(context.backend, QueueingBackend) else None
        self._programs: dict[GraphBody, CompiledGroup] = {}

    def reports(self) -> list[PlanReport]:
        return [report for program in list(self._programs.values()) for report in program.reports()]

    def queue(self, task: HostTask, arrays: Sequence[Array]) -> Sequence[TaskArray]:
        if self._queueing is None:
            return task(self, *arrays)
        return self._queueing.run_queued(lambda: task(self, *arrays))

    def run(self, body: GraphBody, arrays: Sequence[Array], stacks: Sequence[OutputStack] = ()) -> list[Any]:
        returned = body.output_count - len(stacks)
        results = self._run(body, arrays, [*[ANYWHERE] * returned, *stacks])
        for stack in reversed(stacks):
            stack.append(results.pop())
        return results

    def run_in_place(self, body: GraphBody, arrays: Sequence[Array], buffers: Sequence[Array]) -> list[Any]:
        return self._run(body, arrays, [*buffers, *[ANYWHERE] * (body.output_count - len(buffers))])

    def _run(self, body: GraphBody, arrays: Sequence[Array], targets: Sequence[OutputTarget]) -> list[Any]:
        """Runs a subgraph, through a plan cache that is created on first use."""
        options = run_options.get()
        if options is not None and options.terminate:
            raise errors.Fail("the run is stopped, because its terminate flag is set")
        if body not in self._programs:
            self._programs.setdefault(body, self._context.compile(TraceableGraph.of(body), self._context))
        return self._programs[body](arrays, targets)

    def copy(self, array: Array) -> Array:
        return copy_to(array, self._memory)

    def new_stack(self, capacity: int) -> OutputStack:
        return OutputStack(self._memory, self._queueing, capacity)

    def rows(self, array: Array) -> Callable[[int], Array]:
        resident = self.resident(array)
        if not isinstance(resident, DeviceArray):
            return lambda index: resident[index, ...]
        assert self._queueing is not None
        return row_reader(resident, self._queueing)

    def read(self, array: Array) -> NDArray:
        return to_host(array)

    def resident(self, array: Array) -> Array:
        """Returns the array in the backend's memory. Small arrays and strings stay on the host."""
        if self._memory is HOST:
            return to_host(array)
        if isinstance(array, DeviceArray):
            stays = array.memory.location == self._memory.location
        else:
            stays = array.dtype.hasobject or array.nbytes <= _RESIDENT_BYTES
        return array if stays else copy_to(array, self._memory)

    def part(self, array: Array, start: int, shape: Sequence[int]) -> Array:
        """Returns a contiguous view of `shape` that begins at the flat index `start`."""
        end = start + math.prod(shape)
        assert 0 <= start <= end <= math.prod(array.shape)
        if not isinstance(array, DeviceArray):
            return array.reshape(-1)[start:end].reshape(shape)
        address = array.span.address + start * array.dtype.itemsize
        return DeviceArray(array.memory, address, tuple(shape), array.dtype, owner=array)

    def join(self, arrays: Sequence[Array], shape: Sequence[int]) -> Array:
        """Concatenates the flattened arrays into one array of `shape`."""
        if len(arrays) == 1:
            return self.part(self.resident(arrays[0]), 0, shape)
        is_on_host = not any(isinstance(array, DeviceArray) for array in arrays)
        whole = (HOST if is_on_host else self._memory).allocate(tuple(shape), arrays[0].dtype)
        start = 0
        for array in arrays:
            copy(self.part(whole, start, array.shape), array)
            start += math.prod(array.shape)
        return whole
