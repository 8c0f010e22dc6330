"""Collects a plan's kernel launches and library calls, and tracks each tensor's buffer. It needs no GPU."""

from __future__ import annotations

import contextlib
import copy
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Protocol, TypeVar, cast

from gpurt import dims, dtypes, errors, prims
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.passes.memory_format import MemoryFormats
from gpurt.backends.cuda.steps import (
    Argument,
    CountersBuffer,
    DeviceCheck,
    Launch,
    LibraryCall,
    RoundableRows,
    SizesBuffer,
    Step,
    StepOrigin,
    WeightBuffer,
)
from gpurt.backends.cuda.target import CudaTarget
from gpurt.dims import Dim
from gpurt.dtypes import DType
from gpurt.plan.plan import Plan, node_cost
from gpurt.plan.views import AxisOrder, Buffer, StridedView, dense_strides
from gpurt.prims import Node, Tensor
from gpurt.prims.notes import Note
from gpurt.roofline import StepCost, StepFamily

# A kernel with a grid-stride loop gains nothing from more waves than this.
_BLOCKS_PER_MULTIPROCESSOR = 16


T = TypeVar("T")


class SelectionRecord(Protocol):
    """A kernel choice. The builder only collects these, for `select.selections_of`."""

    @property
    def key(self) -> str: ...


class StepBuilder:
    """What every lowering writes to: it allocates buffers, looks up tensors' views, and appends steps."""

    def __init__(
        self, plan: Plan, target: CudaTarget, copier: Callable[[StepBuilder, StridedView, StridedView], None]
    ) -> None:
        self.plan = plan
        self.target = target
        self.formats = MemoryFormats((), ())
        self.destinations: dict[Tensor, StridedView] = {}  # slices of concats, for the kernels of their parts
        self.node: Node | None = None  # the one being lowered
        self.source = StepOrigin(("",))
        self.inputs = [self.scratch(tensor.dtype, tensor.shape) for tensor in plan.inputs]
        self.outputs: list[StridedView | None] = []  # each one the whole of its buffer
        self.failures: list[tuple[type[Exception], str]] = []  # what each device check raises
        self.steps: list[Step] = []
        self.selections: list[SelectionRecord] = []
        self.notes: list[Note] = []  # the reasons for decisions that cost speed
        self._copier = copier
        self._memo: dict[Hashable, object] = {}
        fed = (pair for pair in zip(plan.inputs, self.inputs, strict=True) if pair[0].constant is None)
        self._views = ChainMap({tensor: view for tensor, view in fed if tensor.host is None})
        self._dense: ChainMap[Tensor, StridedView] = ChainMap()

    def begin(self, node: Node | None, origins: tuple[str, ...]) -> None:
        """Attributes the steps that follow to this node and its ONNX origins."""
        cost = StepCost() if node is None else node_cost(node, self.plan)
        if self.target.use_tf32 and cost.arithmetic == "float32":
            cost = cost._replace(arithmetic="tf32")
        self.node, self.source = node, StepOrigin(origins, cost)

    def memoized(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Returns `compute()`, which runs once for each key in this builder and its forks."""
        if key not in self._memo:
            self._memo[key] = compute()
        return cast(T, self._memo[key])

    def emit_if_precompiled(self, emit: Callable[[StepBuilder], None]) -> bool:
        """Calls `emit`, but drops its steps and returns False if a compiled model lacks their kernels."""
        if self.target.precompiled is None:
            emit(self)
            return True
        fork = self._fork()
        emit(fork)
        if not all(map(self.target.can_launch, fork.kernels)):
            return False
        self.steps += fork.steps
        self.selections += fork.selections
        self.notes += fork.notes
        self._views.update(fork._views.maps[0])
        self._dense.update(fork._dense.maps[0])
        return True

    @contextlib.contextmanager
    def isolated(self) -> Iterator[StepBuilder]:
        """Yields a fork in which to try out a candidate. It shares no copies, and records no guard."""
        fork, guards = self._fork(), self.plan.scope.guards
        fork._dense, fork.source = ChainMap(), StepOrigin(self.source.origins)
        self.plan.scope.guards = {}
        try:
            yield fork
        finally:
            self.plan.scope.guards = guards

    @property
    def kernels(self) -> list[CudaKernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    def view(self, tensor: Tensor) -> StridedView:
        """Returns the tensor's buffer, offset and strides, without copying.

        A constant is uploaded in C order. For another layout, ask for a permutation of it: `prims` folds that
        into a lazy constant, and equal ones share one copy.
        """
        if tensor not in self._views:
            self._views[tensor] = (
                self._host_view(tensor) if tensor.constant is None else self._weight_view(tensor)
            )
        return self._views[tensor]

    def dense(self, tensor: Tensor) -> StridedView:
        """Returns the tensor contiguous and 16-byte aligned, emitting a copy if necessary."""
        view = self.view(tensor)
        if view.is_dense_and_aligned:
            return StridedView(view.buffer, view.dtype, view.shape, dense_strides(view.shape), view.offset)
        if tensor not in self._dense:
            self._dense[tensor] = (
                self.copied(view) if tensor.constant is None else _weight_view_in_c_order(tensor)
            )
        return self._dense[tensor]

    def reshaped(self, view: StridedView, shape: Sequence[Dim]) -> StridedView:
        """Returns the view in a new shape, emitting a copy only if no strides can express it."""
        return view.reshape(shape) or StridedView.whole(self.copied(view).buffer, view.dtype, shape)

    def copied(self, view: StridedView) -> StridedView:
        """Emits a copy of the view into contiguous scratch memory, and returns that."""
        target = self.scratch(view.dtype, view.shape)
        with self.costed_as_copies(StepFamily.COPY, [view]):
            self._copier(self, target, view)
        return target

    def copy(self, target: StridedView, source: StridedView) -> None:
        """Emits a strided copy, which also converts between dtypes."""
        family = self.source.cost.family
        if family in (StepFamily.VIEW, StepFamily.CONCAT):  # they cost only what has to be copied
            with self.costed_as_copies(StepFamily.COPY if family == StepFamily.VIEW else family, [source]):
                self._copier(self, target, source)
        else:
            self._copier(self, target, source)

    @contextlib.contextmanager
    def costed_as_copies(self, family: str, sources: Sequence[StridedView]) -> Iterator[None]:
        """Gives the steps in the block the cost of copying these views, instead of their node's."""
        nbytes: Dim = 0
        for view in sources:
            stored = (
                n for n, stride in zip(view.shape, view.strides, strict=True) if not dims.same(stride, 0)
            )
            nbytes += (dims.product(stored) + view.size) * view.dtype.itemsize
        of_node = self.source
        self.source = StepOrigin(of_node.origins, StepCost(family, dims.traced_value(nbytes)))
        try:
            yield
        finally:
            self.source = of_node

    def result(self, tensor: Tensor, order: AxisOrder | None = None) -> StridedView:
        """Allocates a node's dense output, or returns the input buffer that the plan updates in place."""
        updated = self.plan.in_place.get(tensor)
        self._views[tensor] = (
            self.scratch(tensor.dtype, tensor.shape, order) if updated is None else self.inputs[updated]
        )
        return self._views[tensor]

    def strided_result(self, tensor: Tensor, order: AxisOrder) -> StridedView:
        """Like `result`, but returns the tensor's slice of a concat if it has one."""
        if tensor not in self.destinations:
            return self.result(tensor, order)
        self._views[tensor] = self.destinations[tensor]
        return self._views[tensor]

    def alias(self, tensor: Tensor, view: StridedView) -> None:
        """Makes an existing view the tensor's storage."""
        self._views[tensor] = view

    def scratch(self, dtype: DType, shape: Sequence[Dim], order: AxisOrder | None = None) -> StridedView:
        """Allocates uninitialised memory, live from the first step that uses it to the last."""
        return StridedView.whole(Buffer(dims.product(shape) * dtype.itemsize), dtype, shape, order)

    def counters(self, count: int) -> StridedView:
        """Allocates int32 zeros for detecting the last thread block to finish. The kernel resets them."""
        return StridedView.whole(CountersBuffer(4 * count), dtypes.INT32, (count,))

    def check(
        self, message: str, origin: str = "", error: type[Exception] = errors.InvalidArgument
    ) -> DeviceCheck:
        """Registers an error message, and returns the argument with which a kernel raises it."""
        self.failures.append((error, f"{origin or self.source.origins[0]}: {message}"))
        return DeviceCheck(len(self.failures) - 1)

    def grid_for(self, items: Dim, per_block: int) -> int:
        """Returns the number of thread blocks for a kernel with a grid-stride loop."""
        most = self.target.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        return max(min(dims.ceil_div(dims.upper_bound(items), per_block), most), 1)

    def launch(
        self,
        kernel: CudaKernel,
        grid: int | tuple[int, ...],
        block: int | tuple[int, ...],
        *arguments: Argument,
        shared_bytes: int = 0,
        may_spread: bool = False,
        in_place: tuple[Buffer, Buffer] | None = None,
        repeats: Dim | None = None,
    ) -> None:
        """Appends a kernel launch. `may_spread` says that it is faster with one block per SM."""
        grid, block = (each if isinstance(each, tuple) else (each,) for each in (grid, block))
        is_spread = may_spread and math.prod(grid) <= self.target.multiprocessors
        exclusive = max(self.target.exclusive_shared_bytes, shared_bytes) if is_spread else 0
        fields = kernel, grid, block, shared_bytes, arguments, self.source, exclusive
        self.steps.append(Launch(*fields, in_place=in_place, repeats=repeats))

    def launch_grid_stride(self, kernel: CudaKernel, items: Dim, threads: int, *arguments: Argument) -> None:
        """Launches a kernel whose grid-stride loop gives one of `items` to each of a block's `threads`."""
        self.launch(kernel, self.grid_for(items, threads), threads, *arguments)

    def call(
        self,
        name: str,
        function: Callable[..., None],
        *arguments: Argument,
        rows: RoundableRows | None = None,
    ) -> None:
        """Appends a library call, which runs as `function(stream, *arguments)`."""
        self.steps.append(LibraryCall(name, function, arguments, self.source, rows))

    def _fork(self) -> StepBuilder:
        """Returns a child builder that sees this one's tensors, and keeps its own steps."""
        fork = copy.copy(self)
        fork.steps, fork.selections, fork.notes = [], [], []
        fork._views, fork._dense = self._views.new_child(), self._dense.new_child()
        return fork

    def _host_view(self, tensor: Tensor) -> StridedView:
        """Returns a view of a host value, such as a shape, stored in the parameter block."""
        values = tuple(prims.known_value(tensor).ravel().tolist())
        # A narrower type reads the low bytes of each slot.
        strides = tuple(stride * (8 // tensor.dtype.itemsize) for stride in dense_strides(tensor.shape))
        return StridedView(SizesBuffer(8 * len(values), values), tensor.dtype, tensor.shape, strides)

    def _weight_view(self, tensor: Tensor) -> StridedView:
        if broadcasting := tensor.made_by(prims.BROADCAST):
            return self.view(broadcasting[0]).broadcast(tensor.shape)
        reshaping = tensor.made_by(prims.RESHAPE)
        reshaped = reshaping and self.view(reshaping[0]).reshape(tensor.shape)
        return reshaped or _weight_view_in_c_order(tensor)


def _weight_view_in_c_order(tensor: Tensor) -> StridedView:
    """Returns a contiguous view of a constant, which the executable will upload."""
    assert tensor.constant is not None
    buffer = WeightBuffer(tensor.size * tensor.dtype.itemsize, tensor.constant, tuple(map(int, tensor.shape)))
    return StridedView.whole(buffer, tensor.dtype, tensor.shape)
