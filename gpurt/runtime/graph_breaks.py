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

from gpurt.ep import Array, PlanReport, Target
from gpurt.ep.arrays import ANYWHERE
from gpurt.plan.signature import History
from gpurt.prims import Tensor
from gpurt.runtime.cache import PlanCache
from gpurt.runtime.shared import Shared
from gpurt.runtime.stages import Stage, StagedRun
from gpurt.trace import Call, HostWanted, Routine, trace
from gpurt.trace.calls import needed_calls

_FIRST_LOOK = 8  # the calls in the first trace that looks for a graph break


class _Segment(NamedTuple):
    end: int  # the position after its last call
    plans: PlanCache
    stage: Stage


class Stages:
    """Runs a graph that has graph breaks, with a plan cache for each segment between them."""
    def __init__(self, routine: Routine, wanted: Sequence[bool], shared: Shared, history: History) -> None:
        """It serves only runs that request exactly the `wanted` outputs."""
        self._outputs = dict.fromkeys(itertools.compress(routine.outputs, wanted))
        routine = replace(routine, calls=tuple(needed_calls(routine.calls, self._outputs)))
        self._routine = routine = _fold_constants(routine, shared)
        self._shared, self._history = shared, history
        self._position = {call: index for index, call in enumerate(routine.calls)}
        self._last_reader = {
            value: index for index, call in enumerate(routine.calls) for value in call.inputs
        }
        made = {value for call in routine.calls for value in call.outputs}
        self._passed_through = [value for value in self._outputs if value not in made]
        self._last_reader |= dict.fromkeys(self._passed_through, len(routine.calls) - 1)
        self._segments: dict[int, _Segment] = {}  # by the position of their first call

    def __call__(self, inputs: Sequence[Array], targets: Sequence[Target]) -> list[Array | None]:
        routine, segments, start = self._routine, self._segments, 0
        run = StagedRun(
            zip(routine.inputs, inputs, strict=True),
            zip(routine.outputs, targets, strict=True),
            self._last_reader,
        )
        while True:
            segment = segments.get(start) or segments.setdefault(start, self._discover(start, run.arrays))
            try:
                run.execute(segment.stage)
            except HostWanted as error:
                segments[start] = self._segment_up_to(start, error.call)
                continue
            if (start := segment.end) == len(routine.calls):
                return run.finish(routine.outputs)

    def reports(self) -> list[PlanReport]:
        return [report for _, each in sorted(self._segments.items()) for report in each.plans.reports()]

    def _discover(self, start: int, arrays: dict[ir.Value, Array]) -> _Segment:
        """Returns the longest segment from `start` with no graph break, by tracing ever longer ones."""
        count, length = len(self._routine.calls), _FIRST_LOOK
        while True:
            segment = self._segment(start, min(start + length, count))
            if segment.end == count:
                return segment
            try:
                segment.plans.check_traceable([arrays[value] for value in segment.stage.inputs])
            except HostWanted as error:
                return self._segment_up_to(start, error.call)
            length *= 4

    def _segment_up_to(self, start: int, call: Call) -> _Segment:
        """Returns the segment that ends before `call`, or `call` alone if that is the first."""
        return self._segment(start, max(self._position[call], start + 1))

    def _segment(self, start: int, end: int) -> _Segment:
        """Returns the calls from `start` to `end` as a stage with an empty plan cache."""
        whole = self._routine
        calls = whole.calls[start:end]
        made = dict.fromkeys(value for call in calls for value in call.outputs if value is not None)
        passed = self._passed_through if end == len(whole.calls) else []
        reads = dict.fromkeys(
            [*(value for call in calls for value in call.inputs if value is not None), *passed]
        )
        inputs = tuple(value for value in reads if value not in made and value not in whole.constants)
        live = {value: ANYWHERE for value in made if self._last_reader.get(value, -1) >= end}
        dead = {value for value in inputs if self._last_reader[value] < end}
        outputs = (*(value for value in made if value in self._outputs or value in live), *passed)
        routine = Routine(calls, inputs, outputs, whole.constants)
        plans = PlanCache(routine, self._shared, self._history, range(len(inputs)))
        return _Segment(end, plans, Stage(plans, self._shared.memory, inputs, outputs, live, dead))


def _fold_constants(routine: Routine, shared: Shared) -> Routine:
    """Folds the calls that depend only on weights, so that their results do not pass between stages."""
    folded: dict[ir.Value, Tensor] = {}
    constants: Any = ChainMap(folded, routine.constants)  # type: ignore[arg-type]
    calls = []
    for call in routine.calls:
        outputs = [value for value in call.outputs if value is not None]
        results: Sequence[Any] = ()
        if all(value is None or value in constants for value in call.inputs):
            with contextlib.suppress(HostWanted):
                results = trace([call], {}, constants, outputs, shared.backend.declines_fused).outputs
        if results and all(tensor.constant is not None for tensor in results):
            folded.update(zip(outputs, results, strict=True))
        else:
            calls.append(call)
    return Routine(tuple(calls), routine.inputs, routine.outputs, constants)
