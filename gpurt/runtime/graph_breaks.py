"""Splits a graph into stages at its graph breaks, where the host reads data or runs a task.

Stages are found as a run reaches them, since a trace needs the values that came before. Finding one takes
time in proportion to its own length, and any stage may be split again later.
"""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir

from gpurt.ep import Array, OutputTarget, PlanReport
from gpurt.ep.arrays import ANYWHERE
from gpurt.plan.signature import ShapeHistory
from gpurt.prims import Tensor
from gpurt.runtime.cache import PlanCache
from gpurt.runtime.context import RuntimeContext
from gpurt.runtime.stages import CompiledStage, StagedRun
from gpurt.trace import HostSyncRequired, OperatorCall, TraceableGraph, trace
from gpurt.trace.calls import needed_calls

_FIRST_SEGMENT_LENGTH = 8  # the calls in the first trace that looks for a graph break


class _Segment(NamedTuple):
    end: int  # the position after its last call
    plans: PlanCache
    stage: CompiledStage


class SegmentedGraph:
    """Runs a graph that has graph breaks, with a plan cache for each segment between them."""

    def __init__(
        self, graph: TraceableGraph, wanted: Sequence[bool], context: RuntimeContext, history: ShapeHistory
    ) -> None:
        """It serves only runs that request exactly the `wanted` outputs."""
        self._outputs = dict.fromkeys(itertools.compress(graph.outputs, wanted))
        graph = replace(graph, calls=tuple(needed_calls(graph.calls, self._outputs)))
        self._graph = graph = _fold_constants(graph, context)
        self._context, self._history = context, history
        self._position = {call: index for index, call in enumerate(graph.calls)}
        self._last_reader = {value: index for index, call in enumerate(graph.calls) for value in call.inputs}
        made = {value for call in graph.calls for value in call.outputs}
        self._passed_through = [value for value in self._outputs if value not in made]
        self._last_reader |= dict.fromkeys(self._passed_through, len(graph.calls) - 1)
        self._segments: dict[int, _Segment] = {}  # by the position of their first call
        self._breaks: dict[int, str] = {}  # the labels of the calls that need the host, by position

    def __call__(self, inputs: Sequence[Array], targets: Sequence[OutputTarget]) -> list[Array | None]:
        graph, segments, start = self._graph, self._segments, 0
        run = StagedRun(graph, inputs, targets, self._last_reader)
        while True:
            segment = segments.get(start) or segments.setdefault(start, self._find_segment(start, run.arrays))
            try:
                run.execute(segment.stage)
            except HostSyncRequired as error:
                segments[start] = self._segment_up_to(start, error.call)
                continue
            if (start := segment.end) == len(graph.calls):
                return run.finish()

    def reports(self) -> list[PlanReport]:
        reports: list[PlanReport] = []
        for start, segment in sorted(self._segments.items()):
            own = segment.plans.reports()
            reports += [replace(first, graph_break=self._breaks.get(start, "")) for first in own[:1]] + own[
                1:
            ]
        return reports

    def _find_segment(self, start: int, arrays: dict[ir.Value, Array]) -> _Segment:
        """Returns the longest segment from `start` with no graph break, by tracing ever longer ones."""
        count, length = len(self._graph.calls), _FIRST_SEGMENT_LENGTH
        while True:
            segment = self._segment(start, min(start + length, count))
            if segment.end == count:
                return segment
            try:
                segment.plans.check_traceable([arrays[value] for value in segment.stage.inputs])
            except HostSyncRequired as error:
                return self._segment_up_to(start, error.call)
            length *= 4

    def _segment_up_to(self, start: int, call: OperatorCall) -> _Segment:
        """Returns the segment that ends before `call`, or `call` alone if that is the first."""
        self._breaks[self._position[call]] = call.label
        return self._segment(start, max(self._position[call], start + 1))

    def _segment(self, start: int, end: int) -> _Segment:
        """Returns the calls from `start` to `end` as a stage with an empty plan cache."""
        whole = self._graph
        calls = whole.calls[start:end]
        made = dict.fromkeys(value for call in calls for value in call.outputs if value is not None)
        passed = self._passed_through if end == len(whole.calls) else []
        operands = (value for call in calls for value in call.inputs if value is not None)
        reads = dict.fromkeys([*operands, *passed])
        inputs = tuple(value for value in reads if value not in made and value not in whole.constants)
        live = {value: ANYWHERE for value in made if self._last_reader.get(value, -1) >= end}
        dead = {value for value in inputs if self._last_reader[value] < end}
        outputs = (*(value for value in made if value in self._outputs or value in live), *passed)
        graph = TraceableGraph(calls, inputs, outputs, whole.constants)
        plans = PlanCache(graph, self._context, self._history, range(len(inputs)))
        return _Segment(end, plans, CompiledStage(plans, self._context.memory, inputs, outputs, live, dead))


def _fold_constants(graph: TraceableGraph, context: RuntimeContext) -> TraceableGraph:
    """Folds the calls that depend only on weights, so that their results do not pass between stages."""
    folded: dict[ir.Value, Tensor] = {}
    constants: Any = ChainMap(folded, graph.constants)  # type: ignore[arg-type]
    calls = []
    for call in graph.calls:
        outputs = [value for value in call.outputs if value is not None]
        results: Sequence[Any] = ()
        if all(value is None or value in constants for value in call.inputs):
            with contextlib.suppress(HostSyncRequired):
                results = trace([call], {}, constants, outputs, context.backend.declines_fused).outputs
        if results and all(tensor.constant is not None for tensor in results):
            folded.update(zip(outputs, results, strict=True))
        else:
            calls.append(call)
    return TraceableGraph(tuple(calls), graph.inputs, graph.outputs, constants)
