"""What a plan is lowered to: launches and library calls, with arguments that are resolved later.

`kernels/common.cuh` has the device's side of each kind of argument.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from gpurt.backends.cuda.kernel import Kernel
from gpurt.dims import Dim, Sym
from gpurt.plan.plan import KernelChoice, StepLine
from gpurt.plan.views import Buffer, View
from gpurt.prims import Recipe


@dataclass(frozen=True, eq=False)
class WeightBuffer(Buffer):
    recipe: Recipe
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class SizesBuffer(Buffer):
    """A host value, as int64 slots of the parameter block."""

    values: tuple[Dim, ...]


@dataclass(frozen=True, eq=False)
class CountersBuffer(Buffer):
    """Zeros at the start of the parameter block's counters, which every kernel leaves zero again."""


@dataclass(frozen=True, eq=False)
class Pointer:
    buffer: Buffer
    offset: Dim  # in bytes
    writes: bool
    is_read_early: bool = False  # before the kernel waits for the previous one


class WindowRange(NamedTuple):
    """Where the windows of a convolution start along one axis."""

    first: int
    last: int  # counted from the input's last element
    stride: int


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorMap(Pointer):
    """An array that the copy engine reads a box at a time. Outside it are zeros.

    A graph freezes the map. So the array is never in a caller's memory, and where its first size changes,
    the map spans that size's bound.
    """

    itemsize: int
    shape: tuple[Dim, ...]
    row_strides: tuple[int, ...]  # in bytes, of all axes but the last
    box: tuple[int, ...]  # with `windows`, the pixels and the channels
    windows: tuple[WindowRange, ...] = ()  # for an im2col map of [images, ..., channels]
    rounds_to_tf32: bool = False
    is_swizzled: bool = True  # for rows of 128 bytes


@dataclass(frozen=True)
class Check:
    """A way for a kernel to fail the run."""

    index: int  # of its message


# A `Dim` is a `Size`, a pointer or None is a `Ptr`, and a tuple is a struct of its members. A numpy scalar
# is the plain C type, or a `Value` inside a struct. There is no Python float, whose width would be a guess.
Argument: TypeAlias = "Pointer | Check | Dim | np.generic | tuple[Argument, ...] | None"


def reads(view: View | None) -> Pointer | None:
    return None if view is None else Pointer(view.buffer, view.offset * view.dtype.itemsize, writes=False)


def writes(view: View | None) -> Pointer | None:
    """Also for memory that is both read and written."""
    return None if view is None else Pointer(view.buffer, view.offset * view.dtype.itemsize, writes=True)


def early(pointer: Pointer | None) -> Pointer | None:
    return pointer and replace(pointer, is_read_early=True)


def flatten(argument: Argument) -> Iterator[Argument]:
    if isinstance(argument, tuple):
        for member in argument:
            yield from flatten(member)
    else:
        yield argument


@dataclass
class Source:
    """What the steps of one node stand for."""

    origins: tuple[str, ...]  # ONNX nodes, the chief one first
    choice: KernelChoice | None = None

    def line(self, text: str, source: str = "") -> StepLine:
        line = StepLine.of(text, self.origins, source)
        line.choice = self.choice
        return line


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]  # sized for the bounds of the plan's symbols; spare blocks exit
    block: tuple[int, ...]
    shared_bytes: int
    arguments: tuple[Argument, ...]
    source: Source
    # For a grid of one block to a multiprocessor: so much shared memory keeps two of them apart.
    exclusive_shared_bytes: int = 0
    is_dependent: bool = False  # it may start before the kernel before it has ended
    in_place: tuple[Buffer, Buffer] | None = None  # a result that may overwrite that operand

    @property
    def name(self) -> str:
        return self.kernel.name

    def describe(self) -> StepLine:
        text = f"{self.name}<<<{list(self.grid)}, {list(self.block)}>>>"
        return self.source.line(text, self.kernel.whole_source)


@dataclass(frozen=True, eq=False)
class Rows:
    """An argument that a call may be given more of. Each row that it writes depends on that row alone."""

    count: Sym
    buffers: Collection[Buffer]  # those that hold exactly so many rows


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """`function(stream, *arguments)`, with each size and pointer as an int. A graph freezes those."""

    name: str
    function: Callable[..., None]
    arguments: tuple[Argument, ...]
    source: Source
    rows: Rows | None = None

    def describe(self) -> StepLine:
        sizes = [argument for argument in self.arguments if isinstance(argument, int | Sym)]
        return self.source.line(f"{self.name}{sizes}")


Step: TypeAlias = Launch | LibraryCall


def without_overlap(step: Step) -> Step:
    """The step as it runs after something other than a kernel."""
    return replace(step, is_dependent=False) if isinstance(step, Launch) else step


def pointers(step: Step) -> list[Pointer]:
    return [argument for argument in flatten(step.arguments) if isinstance(argument, Pointer)]


def weight_buffers(steps: Iterable[Step]) -> list[WeightBuffer]:
    buffers = (pointer.buffer for step in steps for pointer in pointers(step))
    return [buffer for buffer in buffers if isinstance(buffer, WeightBuffer)]


def shared_bytes_by_kernel(steps: Iterable[Step]) -> dict[Kernel, int]:
    """The most dynamic shared memory that each kernel may be launched with."""
    most: dict[Kernel, int] = {}
    for step in steps:
        if isinstance(step, Launch):
            most[step.kernel] = max(step.shared_bytes, step.exclusive_shared_bytes, most.get(step.kernel, 0))
    return most
