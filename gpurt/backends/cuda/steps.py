"""The steps that a plan is lowered to: kernel launches and library calls, with symbolic arguments.

`kernels/common.cuh` has the device's side of each kind of argument.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.dims import Dim, Sym, same
from gpurt.plan.plan import KernelChoice, StepLine
from gpurt.plan.views import Buffer, StridedView
from gpurt.prims import LazyConstant
from gpurt.roofline import StepCost


@dataclass(frozen=True, eq=False)
class WeightBuffer(Buffer):
    """The device buffer of a constant, which a session uploads once."""

    constant: LazyConstant
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class SizesBuffer(Buffer):
    """A host value, such as a shape, stored as int64 slots of the parameter block."""

    values: tuple[Dim, ...]


@dataclass(frozen=True, eq=False)
class CountersBuffer(Buffer):
    """Atomic counters in the parameter block, which start as zeros and which every kernel resets."""


@dataclass(frozen=True, eq=False)
class Pointer:
    """A kernel argument that points into a buffer."""

    buffer: Buffer
    offset: Dim  # in bytes
    writes: bool
    is_read_early: bool = False  # before the kernel waits for the previous one


class WindowRange(NamedTuple):
    """Where a convolution's windows start along one axis, for an im2col tensor map."""

    first: int
    last: int  # counted from the input's last element
    stride: int


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorMap(Pointer):
    """A kernel argument for TMA: an array that is read a box at a time, with zeros outside it.

    A CUDA graph freezes the map. So the array is never in a caller's memory, and where its first size
    changes, the map spans that size's upper bound.
    """

    itemsize: int
    shape: tuple[Dim, ...]
    row_strides: tuple[int, ...]  # in bytes, of all axes but the last
    box: tuple[int, ...]  # with `windows`, the pixels and the channels
    windows: tuple[WindowRange, ...] = ()  # for an im2col map of [images, ..., channels]
    rounds_to_tf32: bool = False
    is_swizzled: bool = True  # for rows of 128 bytes


@dataclass(frozen=True)
class DeviceCheck:
    """A kernel argument through which the kernel fails the run with an error message."""

    index: int  # in the builder's `failures`


# A `Dim` is a `Size`, a pointer or None is a `Ptr`, and a tuple is a struct of its members. A numpy scalar
# is the plain C type, or a `Value` inside a struct. There is no Python float, whose width would be a guess.
Argument: TypeAlias = "Pointer | DeviceCheck | Dim | np.generic | tuple[Argument, ...] | None"


def reads(view: StridedView | None) -> Pointer | None:
    """Returns a read-only pointer argument to the view."""
    return None if view is None else Pointer(view.buffer, view.offset * view.dtype.itemsize, writes=False)


def writes(view: StridedView | None) -> Pointer | None:
    """Returns a pointer argument to a view that the kernel writes, and may read too."""
    return None if view is None else Pointer(view.buffer, view.offset * view.dtype.itemsize, writes=True)


def read_early(pointer: Pointer | None) -> Pointer | None:
    """Marks a pointer as read before the kernel waits for the previous one (dependent launch)."""
    return pointer and replace(pointer, is_read_early=True)


def flatten(argument: Argument) -> Iterator[Argument]:
    """Yields the leaves of a nested argument."""
    if isinstance(argument, tuple):
        for member in argument:
            yield from flatten(member)
    else:
        yield argument


@dataclass
class StepOrigin:
    """The ONNX nodes, cost and kernel choice behind one node's steps, for `explain()` and profiles."""

    origins: tuple[str, ...]  # ONNX nodes, the main one first
    cost: StepCost = StepCost()  # noqa: RUF009 (it is a tuple)
    choice: KernelChoice | None = None

    def line(self, text: str, source: str = "") -> StepLine:
        """Returns one step's line of `explain()`."""
        line = StepLine.of(text, self.origins, source)
        line.choice, line.cost = self.choice, self.cost
        return line


@dataclass(frozen=True, eq=False)
class Launch:
    """A step that launches one of gpurt's kernels."""

    kernel: CudaKernel
    grid: tuple[int, ...]  # sized for the bounds of the plan's symbols; spare blocks exit
    block: tuple[int, ...]
    shared_bytes: int
    arguments: tuple[Argument, ...]
    source: StepOrigin
    # For a grid of one block to a multiprocessor: so much shared memory keeps two of them apart.
    exclusive_shared_bytes: int = 0
    is_dependent: bool = False  # it may start before the kernel before it has ended
    in_place: tuple[Buffer, Buffer] | None = None  # an output, and the input that it may overwrite
    # Launches it so many times, each with its index as a last `int` argument. A CUDA graph freezes this.
    repeats: Dim | None = None

    @property
    def name(self) -> str:
        return self.kernel.name

    def describe(self) -> StepLine:
        text = f"{self.name}<<<{list(self.grid)}, {list(self.block)}>>>"
        text += "" if self.repeats is None or same(self.repeats, 1) else f", {self.repeats} times"
        return self.source.line(text, self.kernel.whole_source)


@dataclass(frozen=True, eq=False)
class RoundableRows:
    """A library call's row count, which may be rounded up because its output rows are independent."""

    count: Sym
    buffers: Collection[Buffer]  # those that hold exactly so many rows


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """A step that calls `function(stream, *arguments)`. A CUDA graph freezes its sizes and pointers."""

    name: str
    function: Callable[..., None]
    arguments: tuple[Argument, ...]
    source: StepOrigin
    rows: RoundableRows | None = None

    def describe(self) -> StepLine:
        sizes = [argument for argument in self.arguments if isinstance(argument, int | Sym)]
        return self.source.line(f"{self.name}{sizes}")


Step: TypeAlias = Launch | LibraryCall


def without_overlap(step: Step) -> Step:
    """Returns the step with dependent launch switched off."""
    return replace(step, is_dependent=False) if isinstance(step, Launch) else step


def with_costs_counted_once(steps: Iterable[Step]) -> list[Step]:
    """Returns the steps with each node's bytes and FLOPs left on its first step alone."""
    counted, result = set[int](), []
    for step in steps:
        is_counted, source = id(step.source) in counted, step.source
        counted.add(id(source))
        rest = StepOrigin(source.origins, StepCost(source.cost.family), source.choice)
        result.append(replace(step, source=rest) if is_counted else step)
    return result


def pointers(step: Step) -> list[Pointer]:
    """Returns all of the step's pointer arguments."""
    return [argument for argument in flatten(step.arguments) if isinstance(argument, Pointer)]


def weight_buffers(steps: Iterable[Step]) -> list[WeightBuffer]:
    buffers = (pointer.buffer for step in steps for pointer in pointers(step))
    return [buffer for buffer in buffers if isinstance(buffer, WeightBuffer)]


def shared_bytes_by_kernel(steps: Iterable[Step]) -> dict[CudaKernel, int]:
    """Returns the most dynamic shared memory that each kernel may be launched with."""
    most: dict[CudaKernel, int] = {}
    for step in steps:
        if isinstance(step, Launch):
            most[step.kernel] = max(step.shared_bytes, step.exclusive_shared_bytes, most.get(step.kernel, 0))
    return most
