"""Runs compiled stages one after another, passing each one's outputs to those that read them.

A stage is one provider's group of nodes, or the part of a group between two graph breaks.
"""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from gpurt import errors
from gpurt.dtypes import DType, type_name
from gpurt.ep.arrays import HOST, Array, MemorySpace, OutputTarget, copy_to, span_of
from gpurt.ep.group import CompiledGroup, NodeGroup, PlanReport
from gpurt.prims.containers import SEQUENCE, unbox
from gpurt.trace import TraceableGraph


class CompiledStage(NamedTuple):
    compute: CompiledGroup
    memory: MemorySpace  # of its provider
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    live_outputs: Mapping[ir.Value, MemorySpace]  # those that later stages read, and where to allocate each
    dead_inputs: Collection[ir.Value]  # those that no later stage reads


class StagedRun:
    """The live arrays of one run, between its stages. `inputs` that no stage reads are dropped."""

    def __init__(
        self,
        graph: NodeGroup | TraceableGraph,
        inputs: Sequence[Array],
        targets: Sequence[OutputTarget],
        read: Container[ir.Value | None],
    ) -> None:
        self._outputs = graph.outputs
        self.arrays = {value: x for value, x in zip(graph.inputs, inputs, strict=True) if value in read}
        self._targets = {value: x for value, x in zip(graph.outputs, targets, strict=True) if x is not None}
        self._results: dict[ir.Value, Array] = {}
        self._deferred: dict[ir.Value, Array] = {}  # the caller's buffers that are written last

    def execute(self, stage: CompiledStage) -> None:
        """Runs the next stage. If it raises, this object is unchanged."""
        arrays, deferred = self.arrays, {}
        targets: list[OutputTarget] = []
        for value in stage.outputs:
            target = self._targets.get(value)
            if not (target is None or isinstance(target, MemorySpace)) and self._is_read_after(stage, target):
                deferred[value], target = target, stage.memory
            targets.append(stage.live_outputs.get(value) if target is None else target)
        outputs = stage.compute([arrays[value] for value in stage.inputs], targets)
        self._deferred |= deferred
        for value in stage.dead_inputs:
            del arrays[value]
        for value, array in zip(stage.outputs, outputs, strict=True):
            if array is not None and value in stage.live_outputs:
                arrays[value] = array
            if array is not None and value in self._targets:
                self._results[value] = array

    def finish(self) -> list[Array | None]:
        """Copies the deferred outputs to the caller's buffers, and returns all outputs."""
        results = self._results
        for value, target in self._deferred.items():
            check_bound_output(value, target, results[value].shape, results[value].dtype)
            results[value] = copy_to(results[value], target)
        return [results.get(value) for value in self._outputs]

    def _is_read_after(self, stage: CompiledStage, buffer: Array) -> bool:
        """Whether a later stage may read the buffer, if only in a sequence that this stage passes on."""
        live = (x for v, x in self.arrays.items() if v not in stage.dead_inputs or x.dtype == SEQUENCE)
        return _overlaps_any(buffer, live)


class GroupSequence:
    """Runs a model that is partitioned into several groups, each with its provider's memory."""

    def __init__(
        self, whole: NodeGroup, groups: Sequence[tuple[NodeGroup, CompiledGroup, MemorySpace]]
    ) -> None:
        self._whole = whole
        self._last_reader = last_reader = {value: group for group, _, _ in groups for value in group.inputs}
        # A value stays on its device if anything else there reads it. Otherwise it goes straight to the host.
        readers = {(value, memory) for group, _, memory in groups for value in group.inputs}
        self._stages = []
        for group, compute, memory in groups:
            dead = {value for value in group.inputs if last_reader[value] is group}
            live = {
                value: memory if (value, memory) in readers else HOST
                for value in group.outputs
                if value in last_reader and value not in dead
            }
            self._stages.append(CompiledStage(compute, memory, group.inputs, group.outputs, live, dead))

    def __call__(self, inputs: Sequence[Array], targets: Sequence[OutputTarget]) -> list[Array | None]:
        run = StagedRun(self._whole, inputs, targets, self._last_reader)
        for stage in self._stages:
            run.execute(stage)
        return run.finish()

    def reports(self) -> list[PlanReport]:
        return [report for stage in self._stages for report in stage.compute.reports()]


def check_bound_output(output: ir.Value, target: Array, shape: tuple[int, ...], dtype: DType) -> None:
    """Raises unless the caller's buffer has the output's shape and dtype."""
    buffer = f"the buffer bound to output {output.name!r}"
    if target.shape != shape:
        raise errors.InvalidArgument(
            f"{buffer} has shape {list(target.shape)}, not {list(shape)}. Bind one of that shape, or call "
            "`bind_output` with no buffer, so that each run allocates it"
        )
    if target.dtype != dtype:
        raise errors.InvalidArgument(f"{buffer} is {type_name(target.dtype)}, not {type_name(dtype)}")


def _overlaps_any(target: Array, arrays: Iterable[Array]) -> bool:
    span = span_of(target)
    return any(
        _overlaps_any(target, unbox(array)) if array.dtype == SEQUENCE else span.overlaps(span_of(array))
        for array in arrays
    )
