"""Runs a lowered plan: fills the parameter block, and launches one CUDA graph."""

import functools
import itertools
import time
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import nvtx

from gpurt import dims, errors, profiling
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.driver import forks, modules
from gpurt.backends.cuda.driver.device_guard import is_current
from gpurt.backends.cuda.driver.memory import CUDA_ERRORS, copy_bytes, translate_error, using_device
from gpurt.backends.cuda.driver.staging import borrow_staging_ring
from gpurt.backends.cuda.runtime.arguments import StepLauncher
from gpurt.backends.cuda.runtime.context import ContextPool, ExecutionContext
from gpurt.backends.cuda.runtime.dependent_launch_trial import DependentLaunchTrial
from gpurt.backends.cuda.runtime.layout import BufferLayout
from gpurt.backends.cuda.runtime.report import describe_steps, plan_memory
from gpurt.backends.cuda.runtime.run_queue import BYTES_PER_KERNEL, RunQueue, current_queue
from gpurt.backends.cuda.runtime.step_timer import StepTimer
from gpurt.backends.cuda.runtime.weights import CudaWeights
from gpurt.backends.cuda.steps import (
    Launch,
    LibraryCall,
    Pointer,
    Step,
    flatten,
    pointers,
    shared_bytes_by_kernel,
    weight_buffers,
    without_overlap,
)
from gpurt.dims import Sym
from gpurt.ep import Array, MemorySpace, OutputTarget, span_of
from gpurt.prims.custom_call import CUSTOM_CALL
from gpurt.prims.node_errors import error_for_node
from gpurt.runtime import PlanTooLarge
from gpurt.runtime.bound_arrays import BoundInputs
from gpurt.runtime.host import run_options

# Each executable numbers its device checks from one of these, since queued runs share one failure record.
_first_check_ids = itertools.count(1, 1 << 32)


class _AddressSlots(NamedTuple):
    """The table of the caller's addresses, and the entries of it that a run must fill."""

    addresses: "array[int]"  # of the caller's buffers that kernels use
    inputs: list[tuple[int, int]]  # (slot, position)
    outputs: list[tuple[int, int]]


def _call_launch_hook() -> None:
    options = run_options.get()
    if options is not None and options.on_launch is not None:
        options.on_launch()


class CudaExecutable:
    """A lowered plan with its kernels loaded, weights uploaded and buffers laid out, ready to run."""

    def __init__(
        self,
        builder: StepBuilder,
        device_id: int,
        weights: CudaWeights,
        contexts: ContextPool,
        *,
        times_overlap: bool = False,
    ) -> None:
        self._steps = builder.steps
        first_check_id = next(_first_check_ids)
        self._checks = dict(enumerate(builder.failures, first_check_id))
        self._contexts = contexts
        self._device_id = device_id
        location, is_in_loop = f"cuda:{device_id}", current_queue.get() is not None
        self._layout = layout = BufferLayout(builder, location, addresses_vary=is_in_loop)
        self._direct = (
            list(enumerate(layout.direct_inputs)),
            list(enumerate(layout.direct_outputs, len(layout.direct_inputs))),
        )
        bindings = builder.plan.bindings
        self._overwrites_inputs = any(index in bindings.overlapping for index, _ in layout.copied_outputs)
        self._can_queue = set(bindings.outputs) <= {location, None} and not self._overwrites_inputs
        self._allocated = [
            (index, tensor.shape, tensor.dtype, tensor.origin)
            for index, tensor in enumerate(builder.plan.outputs)
            if tensor is not None and index not in bindings.bound
        ]

        def load_kernels() -> None:
            self._functions = modules.load(shared_bytes_by_kernel(self._steps), device_id, builder.target)

        with using_device(device_id, "loading kernels"):
            stored = weights.upload(weight_buffers(self._steps), meanwhile=load_kernels)
        self._memory = plan_memory(builder, layout, stored)
        self._launcher = StepLauncher(layout, stored, first_check_id)

        # A library call's sizes and addresses are frozen into a graph, so they are part of the graph's key.
        frozen = [
            each for step in self._steps if isinstance(step, LibraryCall) for each in flatten(step.arguments)
        ]
        frozen_pointers = [each for each in frozen if isinstance(each, Pointer)]
        repeats = (step.repeats for step in self._steps if isinstance(step, Launch))
        frozen_dims = [*frozen, *(pointer.offset for pointer in frozen_pointers), *repeats]
        self._frozen_sizes = list({dim.terms: dim for dim in frozen_dims if isinstance(dim, Sym)}.values())
        self._frozen_slots = list(
            {layout.address_slots[p.buffer] for p in frozen_pointers if p.buffer in layout.address_slots}
        )
        self.calls_library = bool(frozen)
        self.has_custom_kernels = any(node.primitive is CUSTOM_CALL for node in builder.plan.nodes)
        self._identity = object()  # not `self`, which a context's graphs must not keep alive
        has_overlap = any(isinstance(step, Launch) and step.is_dependent for step in self._steps)
        self._overlap = DependentLaunchTrial()
        if not (times_overlap and has_overlap):
            self._overlap.end()
        self._timers: dict[ExecutionContext, StepTimer] = {}

    def describe(self) -> Iterable[str]:
        return describe_steps(self._steps, self._memory)

    def run(
        self, inputs: Sequence[Any], targets: Sequence[OutputTarget], symbol_values: Sequence[int]
    ) -> list[Array | None]:
        """Allocates the outputs, runs the plan on a borrowed context, and waits for it.

        While this thread has a `RunQueue` open, the run joins that instead.
        """
        forks.check()
        results: list[Any] = list(targets)
        for index, shape, dtype, origin in self._allocated:
            memory: MemorySpace = results[index]
            try:
                results[index] = memory.allocate(dims.evaluate_shape(shape, symbol_values), dtype)
            except MemoryError as fault:
                raise error_for_node(origin, fault) from None
        addresses, direct_inputs, direct_outputs = self._address_slots(inputs, targets)
        for slot, index in direct_inputs:
            addresses[slot] = inputs[index].span.address
        for slot, index in direct_outputs:
            addresses[slot] = results[index].span.address
        try:
            if (queue := current_queue.get()) is not None and queue.pool is self._contexts:
                self._run_in_queue(queue, inputs, results, addresses, symbol_values)
            elif is_current(self._device_id):
                self._contexts.lend(self._run, inputs, results, addresses, symbol_values)
            else:
                with using_device(self._device_id, "running the model"):
                    self._contexts.lend(self._run, inputs, results, addresses, symbol_values)
        except CUDA_ERRORS as error:
            raise translate_error(error, "running the model") from None
        return results

    def make_room(self, context: ExecutionContext) -> None:
        """Grows a context's memory to fit this plan, or raises `PlanTooLarge`."""
        try:
            context.make_room(self._layout.arena_bytes, self._layout.pinned_bytes)
        except errors.Fail as error:
            raise PlanTooLarge(str(error)) from None

    def graph_key(self, addresses: Sequence[int], symbol_values: Sequence[int]) -> Hashable:
        """Returns the key of a run's CUDA graph: the plan, and the sizes and addresses that it freezes."""
        if not (self._frozen_sizes or self._frozen_slots):
            return self._identity
        sizes = dims.evaluate_shape(self._frozen_sizes, symbol_values)
        return self._identity, sizes, *[addresses[slot] for slot in self._frozen_slots]

    def capture(self, context: ExecutionContext, symbol_values: Sequence[int]) -> None:
        """Captures the graph for a later run at these sizes, whose inputs and outputs are on the host."""
        self._overlap.end()  # it would capture a second graph
        overlaps = self._overlap.overlaps
        key = self.graph_key((), symbol_values), overlaps
        context.capture(key, lambda stream: self._enqueue(context, stream, (), symbol_values, overlaps))

    def _address_slots(self, inputs: Sequence[Array], targets: Sequence[OutputTarget]) -> _AddressSlots:
        """Returns the address table, reusing what an IO binding has kept from its last run."""
        bound = inputs if isinstance(inputs, BoundInputs) and inputs.targets is targets else None
        slots: _AddressSlots | None = None if bound is None else bound.memos.get(self)
        if slots is None:
            direct_inputs, direct_outputs = self._direct
            slots = _AddressSlots(array("q", [0] * (len(direct_inputs) + len(direct_outputs))), *self._direct)
            if bound is not None:
                new = {*bound.rebound_targets, *(index for index, *_ in self._allocated)}
                bound.memos[self] = slots._replace(
                    inputs=[(slot, index) for slot, index in direct_inputs if index in bound.rebound_inputs],
                    outputs=[(slot, index) for slot, index in direct_outputs if index in new],
                )
        return slots

    def _run(
        self,
        context: ExecutionContext,
        inputs: Sequence[Any],
        results: Sequence[Any],
        addresses: "array[int]",
        symbol_values: Sequence[int],
    ) -> None:
        """Fills the parameter block, launches, waits, and raises the error of any failed device check."""
        layout = self._layout
        if not self._fits(context):
            self.make_room(context)
        block = context.block.bytes
        self._fill_block(block, inputs, addresses, symbol_values)
        profile, timer = profiling.current.get(), None
        overlaps = self._overlap.overlaps and profile is None  # a profile has an event between kernels
        key: Hashable = self.graph_key(addresses, symbol_values), overlaps
        if profile is not None:
            timer = self._timers[context] = self._timers.get(context) or StepTimer(self._steps)
            key = (key, timer)

        def enqueue(stream: Any) -> None:
            self._enqueue(context, stream, addresses, symbol_values, overlaps, timer)

        is_timed = not self._overlap.is_over and profile is None and context.has_graph(key)
        start = time.perf_counter() if is_timed else 0
        context.failure[0] = 0
        try:
            if layout.copied_inputs or layout.copied_outputs:
                self._launch_between_copies(context, key, enqueue, inputs, results)
            else:
                context.launch(key, enqueue)
                _call_launch_hook()
        finally:
            context.stream.synchronize()
        if is_timed and not self._overlap.is_over:
            self._overlap.record(overlaps, time.perf_counter() - start, symbol_values)
        if profile is not None and timer is not None:
            timer.report(profile, context.stream.ptr)
        context.raise_any_failure(self._checks)
        for index, _, pinned_offset, _ in layout.inline_outputs:
            result = results[index]
            result[...] = np.ndarray(result.shape, result.dtype, block, pinned_offset)

    def _run_in_queue(
        self,
        queue: RunQueue,
        inputs: Sequence[Any],
        results: Sequence[Any],
        addresses: "array[int]",
        symbol_values: Sequence[int],
    ) -> None:
        """Enqueues the run behind the queue's others, and waits only if the host must handle its results."""
        layout, context = self._layout, queue.context
        is_awaited = not self._can_queue or profiling.current.get() is not None
        if is_awaited or not self._fits(context):
            queue.wait()
            self.make_room(context)
        queue.admit(self, self._checks, self._cost)
        if is_awaited:
            return self._run(context, inputs, results, addresses, symbol_values)
        # The graph of a lone run uploads the context's pinned block, which only one run at a time can use.
        block, block_address = queue.parameter_block(layout.block_bytes)
        self._fill_block(block, inputs, addresses, symbol_values)
        copy_bytes(context.arena, block_address, layout.block_bytes, context.stream.ptr)
        if layout.copied_inputs:
            with borrow_staging_ring(self._device_id) as ring:
                for index, offset in layout.copied_inputs:
                    ring.upload(context.arena + offset, span_of(inputs[index]), context.stream)
        overlaps = self._overlap.overlaps
        context.launch(
            (self.graph_key(addresses, symbol_values), overlaps, "queued"),
            lambda stream: self._enqueue_steps(context, stream, addresses, symbol_values, overlaps),
        )
        for index, offset in layout.copied_outputs:
            _, address, nbytes = results[index].span
            copy_bytes(address, context.arena + offset, nbytes, context.stream.ptr)
        queue.outside.run(_call_launch_hook)

    @functools.cached_property
    def _cost(self) -> int:
        """A rough measure of a run's time: its kernels, and as many again as its buffers' sizes are worth."""
        nbytes = sum(dims.upper_bound(each.buffer.nbytes) for step in self._steps for each in pointers(step))
        return max(len(self._steps), 1) + nbytes // BYTES_PER_KERNEL

    def _fits(self, context: ExecutionContext) -> bool:
        layout = self._layout
        return layout.arena_bytes <= context.arena_bytes and layout.pinned_bytes <= len(context.block.bytes)

    def _fill_block(
        self, block: memoryview, inputs: Sequence[Any], addresses: "array[int]", symbol_values: Sequence[int]
    ) -> None:
        self._layout.fill_header(block, addresses, symbol_values)
        for index, offset in self._layout.inline_inputs:
            data = inputs[index].tobytes()
            block[offset : offset + len(data)] = data

    def _launch_between_copies(
        self,
        context: ExecutionContext,
        key: Hashable,
        enqueue: Callable[[Any], None],
        inputs: Sequence[Array],
        results: Sequence[Array],
    ) -> None:
        """Uploads the inputs that need a copy, launches, and downloads the outputs that need one."""
        layout, stream = self._layout, context.stream
        with borrow_staging_ring(self._device_id) as ring:
            for index, offset in layout.copied_inputs:
                ring.upload(context.arena + offset, span_of(inputs[index]), stream)
            context.launch(key, enqueue)
            _call_launch_hook()
            if self._overwrites_inputs:
                stream.synchronize()  # to learn of a failure before it replaces the caller's data
            if not context.failure[0]:
                outputs = layout.copied_outputs
                ring.download([(span_of(results[i]), context.arena + at) for i, at in outputs], stream)
            stream.synchronize()  # or the ring's next borrower would wait for this run

    def _enqueue(
        self,
        context: ExecutionContext,
        stream: Any,
        addresses: Sequence[int],
        symbol_values: Sequence[int],
        overlaps: bool,
        timer: StepTimer | None = None,
    ) -> None:
        """Enqueues all that a lone run's graph holds: the parameter upload, the steps and small downloads."""
        copy_bytes(context.arena, context.block.address, self._layout.block_bytes, stream.ptr)
        self._enqueue_steps(context, stream, addresses, symbol_values, overlaps, timer)
        for _, offset, pinned_offset, nbytes in self._layout.inline_outputs:
            copy_bytes(context.block.address + pinned_offset, context.arena + offset, nbytes, stream.ptr)

    def _enqueue_steps(
        self,
        context: ExecutionContext,
        stream: Any,
        addresses: Sequence[int],
        symbol_values: Sequence[int],
        overlaps: bool,
        timer: StepTimer | None = None,
    ) -> None:
        for index, step in enumerate(self._steps):
            if timer is not None:
                timer.mark(index, stream)
            nvtx.RangePush(f"{step.name}: {step.source.origins[0]}")
            try:
                step = step if overlaps else without_overlap(step)
                self._enqueue_step(step, context, stream, addresses, symbol_values)
            finally:
                nvtx.RangePop()
        if timer is not None:
            timer.mark(len(self._steps), stream)

    def _enqueue_step(
        self,
        step: Step,
        context: ExecutionContext,
        stream: Any,
        addresses: Sequence[int],
        symbol_values: Sequence[int],
    ) -> None:
        self._launcher.enqueue(step, self._functions, context, stream.ptr, addresses, symbol_values)
