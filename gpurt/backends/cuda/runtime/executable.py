"""Replays a lowered plan: fills the parameter block, and launches one graph."""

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
from gpurt.backends.cuda.driver.memory import CUDA_ERRORS, copy_bytes, explain_error, working
from gpurt.backends.cuda.driver.staging import borrow_lane
from gpurt.backends.cuda.runtime.arguments import Arguments
from gpurt.backends.cuda.runtime.context import Context, ContextPool
from gpurt.backends.cuda.runtime.layout import Layout
from gpurt.backends.cuda.runtime.overlap import OverlapTrial
from gpurt.backends.cuda.runtime.timeline import Timeline
from gpurt.backends.cuda.runtime.weights import Weights
from gpurt.backends.cuda.steps import (
    Launch,
    LibraryCall,
    Pointer,
    flatten,
    shared_bytes_by_kernel,
    weight_buffers,
    without_overlap,
)
from gpurt.dims import Sym
from gpurt.ep import Array, Memory, Target, span_of
from gpurt.prims.blame import blame
from gpurt.prims.calls import CALL
from gpurt.runtime import PlanTooLarge
from gpurt.runtime.bound_arrays import Standing


class _Slots(NamedTuple):
    addresses: "array[int]"  # of the caller's buffers that kernels use
    inputs: list[tuple[int, int]]  # (slot, position)
    outputs: list[tuple[int, int]]


class CudaExecutable:
    def __init__(
        self,
        builder: StepBuilder,
        device_id: int,
        weights: Weights,
        contexts: ContextPool,
        *,
        times_overlap: bool = False,
    ) -> None:
        self._steps = builder.steps
        self._messages = builder.messages
        self._contexts = contexts
        self._device_id = device_id
        self._layout = layout = Layout(builder, f"cuda:{device_id}")
        self._direct = (
            list(enumerate(layout.direct_inputs)),
            list(enumerate(layout.direct_outputs, len(layout.direct_inputs))),
        )
        wiring = builder.plan.wiring
        self._overwrites_inputs = any(index in wiring.overlapping for index, _ in layout.copied_outputs)
        self._allocated = [
            (index, tensor.shape, tensor.dtype, tensor.origin)
            for index, tensor in enumerate(builder.plan.outputs)
            if tensor is not None and index not in wiring.bound
        ]

        def load_kernels() -> None:
            self._functions = modules.load(shared_bytes_by_kernel(self._steps), device_id, builder.target)

        with working(device_id, "loading kernels"):
            stored = weights.upload(weight_buffers(self._steps), meanwhile=load_kernels)
        self._arguments = Arguments(layout, stored)

        # A library call's sizes and addresses are frozen into a graph, so they are part of the graph's key.
        frozen = [
            each for step in self._steps if isinstance(step, LibraryCall) for each in flatten(step.arguments)
        ]
        frozen_pointers = [each for each in frozen if isinstance(each, Pointer)]
        frozen_dims = [*frozen, *(pointer.offset for pointer in frozen_pointers)]
        self._frozen_sizes = list({dim.terms: dim for dim in frozen_dims if isinstance(dim, Sym)}.values())
        self._frozen_slots = list(
            {layout.address_slots[p.buffer] for p in frozen_pointers if p.buffer in layout.address_slots}
        )
        self.calls_library = bool(frozen)
        self.has_custom_kernels = any(node.primitive is CALL for node in builder.plan.nodes)
        self._identity = object()  # not `self`, which a context's graphs must not keep alive
        has_overlap = any(isinstance(step, Launch) and step.is_dependent for step in self._steps)
        self._overlap = OverlapTrial()
        if not (times_overlap and has_overlap):
            self._overlap.end()
        self._timelines: dict[Context, Timeline] = {}

    def describe(self) -> Iterable[str]:
        return [step.describe() for step in self._steps]

    def run(
        self, inputs: Sequence[Any], targets: Sequence[Target], atoms: Sequence[int]
    ) -> list[Array | None]:
        forks.check()
        results: list[Any] = list(targets)
        for index, shape, dtype, origin in self._allocated:
            memory: Memory = results[index]
            try:
                results[index] = memory.allocate(dims.evaluate_shape(shape, atoms), dtype)
            except MemoryError as fault:
                raise blame(origin, fault) from None
        addresses, direct_inputs, direct_outputs = self._slots(inputs, targets)
        for slot, index in direct_inputs:
            addresses[slot] = inputs[index].span.address
        for slot, index in direct_outputs:
            addresses[slot] = results[index].span.address
        try:
            if is_current(self._device_id):
                self._contexts.lend(self._run, inputs, results, addresses, atoms)
            else:
                with working(self._device_id, "running the model"):
                    self._contexts.lend(self._run, inputs, results, addresses, atoms)
        except CUDA_ERRORS as error:
            raise explain_error(error, "running the model") from None
        return results

    def make_room(self, context: Context) -> None:
        try:
            context.make_room(self._layout.arena_bytes, self._layout.pinned_bytes)
        except errors.Fail as error:
            raise PlanTooLarge(str(error)) from None

    def graph_key(self, addresses: Sequence[int], atoms: Sequence[int]) -> Hashable:
        if not self.calls_library:
            return self._identity
        sizes = dims.evaluate_shape(self._frozen_sizes, atoms)
        return self._identity, sizes, *[addresses[slot] for slot in self._frozen_slots]

    def capture(self, context: Context, atoms: Sequence[int]) -> None:
        """For a later run with none of the caller's buffers on the device."""
        self._overlap.end()  # it would capture a second graph
        overlaps = self._overlap.overlaps
        key = self.graph_key((), atoms), overlaps
        context.capture(key, lambda stream: self._enqueue(context, stream, (), atoms, overlaps))

    def _slots(self, inputs: Sequence[Array], targets: Sequence[Target]) -> _Slots:
        """The addresses that a binding has kept from its last run, and the slots that are left to fill."""
        standing = inputs if isinstance(inputs, Standing) and inputs.targets is targets else None
        slots: _Slots | None = None if standing is None else standing.memos.get(self)
        if slots is None:
            direct_inputs, direct_outputs = self._direct
            slots = _Slots(array("q", [0] * (len(direct_inputs) + len(direct_outputs))), *self._direct)
            if standing is not None:
                new = {*standing.loose_targets, *(index for index, *_ in self._allocated)}
                standing.memos[self] = slots._replace(
                    inputs=[(slot, index) for slot, index in direct_inputs if index in standing.loose_inputs],
                    outputs=[(slot, index) for slot, index in direct_outputs if index in new],
                )
        return slots

    def _run(
        self,
        context: Context,
        inputs: Sequence[Any],
        results: Sequence[Any],
        addresses: "array[int]",
        atoms: Sequence[int],
    ) -> None:
        layout = self._layout
        if layout.arena_bytes > context.arena_bytes or layout.pinned_bytes > len(context.block.bytes):
            self.make_room(context)
        block = context.block.bytes
        layout.fill_header(block, addresses, atoms)
        for index, offset in layout.inline_inputs:
            data = inputs[index].tobytes()
            block[offset : offset + len(data)] = data
        profile, timeline = profiling.current.get(), None
        overlaps = self._overlap.overlaps and profile is None  # a profile has an event between kernels
        key: Hashable = self.graph_key(addresses, atoms), overlaps
        if profile is not None:
            timeline = self._timelines[context] = self._timelines.get(context) or Timeline(self._steps)
            key = (key, timeline)

        def enqueue(stream: Any) -> None:
            self._enqueue(context, stream, addresses, atoms, overlaps, timeline)

        is_timed = not self._overlap.is_over and profile is None and context.has_graph(key)
        start = time.perf_counter() if is_timed else 0
        context.failure[0] = 0
        try:
            if layout.copied_inputs or layout.copied_outputs:
                self._launch_between_copies(context, key, enqueue, inputs, results)
            else:
                context.launch(key, enqueue)
        finally:
            context.stream.synchronize()
        if is_timed and not self._overlap.is_over:
            self._overlap.record(overlaps, time.perf_counter() - start, atoms)
        if profile is not None and timeline is not None:
            timeline.report(profile, context.stream.ptr)
        if context.failure[0]:
            raise errors.InvalidArgument(
                f"{self._messages[context.failure[0] - 1]} (found {context.failure[1]})"
            )
        for index, _, home, _ in layout.inline_outputs:
            result = results[index]
            result[...] = np.ndarray(result.shape, result.dtype, block, home)

    def _launch_between_copies(
        self,
        context: Context,
        key: Hashable,
        enqueue: Callable[[Any], None],
        inputs: Sequence[Array],
        results: Sequence[Array],
    ) -> None:
        layout, stream = self._layout, context.stream
        with borrow_lane(self._device_id) as lane:
            for index, offset in layout.copied_inputs:
                lane.upload(context.arena + offset, span_of(inputs[index]), stream)
            context.launch(key, enqueue)
            if self._overwrites_inputs:
                stream.synchronize()  # to learn of a failure before it replaces the caller's data
            if not context.failure[0]:
                outputs = layout.copied_outputs
                lane.download([(span_of(results[i]), context.arena + at) for i, at in outputs], stream)
            stream.synchronize()  # or the lane's next borrower would wait for this run

    def _enqueue(
        self,
        context: Context,
        stream: Any,
        addresses: Sequence[int],
        atoms: Sequence[int],
        overlaps: bool,
        timeline: Timeline | None = None,
    ) -> None:
        copy_bytes(context.arena, context.block.address, self._layout.block_bytes, stream.ptr)
        for index, step in enumerate(self._steps):
            if timeline is not None:
                timeline.mark(index, stream)
            nvtx.RangePush(f"{step.name}: {step.source.origins[0]}")
            try:
                step = step if overlaps else without_overlap(step)
                self._arguments.enqueue(step, self._functions, context, stream.ptr, addresses, atoms)
            finally:
                nvtx.RangePop()
        if timeline is not None:
            timeline.mark(len(self._steps), stream)
        for _, offset, home, nbytes in self._layout.inline_outputs:
            copy_bytes(context.block.address + home, context.arena + offset, nbytes, stream.ptr)
