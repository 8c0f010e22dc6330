"""Host tasks: work that no plan can hold, because data decides its amount, such as loops and sequences.

An operator passes a task to `run_on_host`. The plan stops there (a graph break), the task runs on real
arrays, which stay on their device, and another plan continues from its results.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from gpurt.dtypes import DType, NDArray
from gpurt.errors import InvalidArgument
from gpurt.prims.containers import CONTAINERS
from gpurt.prims.tape import graph_break
from gpurt.prims.tensor import Tensor

# A dtype and a shape, as far as they are known without running.
DeclaredType: TypeAlias = tuple[DType | None, tuple[int | None, ...] | None]


class TaskArray(Protocol):
    """A read-only array that a host task works on, in host or device memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...


class GraphBody(abc.ABC):
    """A subgraph, such as a loop body, that is traced inline or planned once and run by `TaskRuntime.run`."""

    input_count: int
    output_count: int
    input_names: Sequence[str] = ()  # as the model has them
    output_names: Sequence[str] = ()

    @abc.abstractmethod
    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...]: ...

    @property
    def captures(self) -> tuple[Tensor, ...]:
        """The outer tensors that the body reads besides its arguments and constants."""
        return ()

    def with_captures(self, captures: Sequence[Tensor]) -> GraphBody:
        """Returns the body with other tensors as its captures, so that another trace can inline it."""
        return self

    def declared_input(self, index: int) -> DeclaredType:
        return None, None

    def declared_output(self, index: int) -> DeclaredType:
        return None, None


class RowStack(Protocol):
    """One output of a loop's iterations so far, to which `TaskRuntime.run` adds a row."""

    length: int

    def stacked(self) -> TaskArray:
        """Returns the rows, of which there must be some, along a new first axis."""


class TaskRuntime(Protocol):
    """The runtime's services to a host task: running subgraphs, and reading, slicing and joining arrays."""

    def queue(self, task: HostTask, arrays: Sequence[TaskArray]) -> Sequence[TaskArray]:
        """Calls a task as `run_queued` describes."""

    def run(
        self, body: GraphBody, arrays: Sequence[TaskArray], stacks: Sequence[RowStack] = ()
    ) -> list[TaskArray]:
        """Runs `body` on its arguments followed by its captures. Fails once the run is terminated.

        Its last outputs go to `stacks`, and the others are returned.
        """

    def run_in_place(
        self, body: GraphBody, arrays: Sequence[TaskArray], buffers: Sequence[TaskArray]
    ) -> list[TaskArray]:
        """Like `run`, but the first outputs overwrite `buffers`, which come from `copy` and may be inputs."""

    def copy(self, array: TaskArray) -> TaskArray:
        """Returns a resident copy, which shares its memory with nothing."""

    def new_stack(self, capacity: int) -> RowStack:
        """Returns an empty stack for at most `capacity` rows. The task must be queued."""

    def rows(self, array: TaskArray) -> Callable[[int], TaskArray]:
        """Returns a function from an index to a resident view of that row. The task must be queued."""

    def read(self, array: TaskArray) -> NDArray:
        """Returns the array's value in host memory."""

    def resident(self, array: TaskArray) -> TaskArray:
        """Moves the array to where plans can read it many times without a transfer each time."""

    def part(self, array: TaskArray, start: int, shape: Sequence[int]) -> TaskArray:
        """Returns a view, of this shape, of a resident array's flat elements from `start` on."""

    def join(self, arrays: Sequence[TaskArray], shape: Sequence[int]) -> TaskArray:
        """Concatenates the flat elements of arrays of one dtype into an array of this shape."""


# It takes a `TaskRuntime` and an array for each operand, and must always return the same number of arrays.
HostTask: TypeAlias = Callable[..., Sequence[TaskArray]]


def run_on_host(task: HostTask, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Runs `task` between two plans. The task outlives this trace, so it may close over constants only."""
    return graph_break(task, operands)


def run_queued(task: HostTask, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Like `run_on_host`, for a task that runs many plans: on a GPU they are queued with no wait for each.

    The host waits when it reads a result, and at the task's end. So a plan's error may surface late.
    """
    return run_on_host(lambda host, *arrays: host.queue(task, arrays), operands)


def read_scalar(host: TaskRuntime, array: TaskArray, name: str) -> Any:
    value = host.read(array)
    if value.size != 1:
        raise InvalidArgument(f"{name} has shape {list(value.shape)}, but must have one element")
    return value.item()


def slice_rows(host: TaskRuntime, array: TaskArray, start: int, count: int) -> TaskArray:
    return host.part(array, start * math.prod(array.shape[1:]), (count, *array.shape[1:]))


def select_row(host: TaskRuntime, array: TaskArray, index: int) -> TaskArray:
    return host.part(array, index * math.prod(array.shape[1:]), array.shape[1:])


def stack(host: TaskRuntime, arrays: Sequence[TaskArray]) -> TaskArray:
    """Stacks arrays of one dtype and shape along a new first axis."""
    first = arrays[0]
    for other in arrays:
        expect_stackable((first.dtype, first.shape), (other.dtype, other.shape))
    return host.join(arrays, (len(arrays), *first.shape))


def expect_stackable(first: tuple[DType, tuple[int, ...]], other: tuple[DType, tuple[int, ...]]) -> None:
    """Raises unless two iterations' outputs, given as dtypes and shapes, are tensors of one type."""
    if first[0] in CONTAINERS:
        raise InvalidArgument("an output that is gathered from every iteration must be a tensor")
    if other != first:
        raise InvalidArgument(
            f"an output changes from {first[0]}{list(first[1])} "
            f"to {other[0]}{list(other[1])} between iterations"
        )
