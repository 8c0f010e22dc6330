"""Runs a routine as consecutive stages, between which the host reads data or runs a task.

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

from gpurt.ep import Array, Memory, PlanReport, Target, deliver
from gpurt.ep.arrays import ANYWHERE
from gpurt.plan.signature import History
from gpurt.prims import Tensor
from gpurt.prims.containers import SEQUENCE
from gpurt.runtime.cache import PlanCache
from gpurt.runtime.chain import check_bound_output, overlaps
from gpurt.runtime.shared import Shared
from gpurt.trace import Call, HostWanted, Routine, trace
from gpurt.trace.calls import needed_calls

_FIRST_LOOK = 8  # calls


class _Stage(NamedTuple):
    end: int
    routine: Routine
    plans: PlanCache
    dead: tuple[ir.Value, ...]  # the inputs that nothing reads afterwards


class Stages:
    def __init__(self, routine: Routine, wanted: Sequence[bool], shared: Shared, history: History) -> None:
        """It serves only runs that give a target for just the `wanted` outputs."""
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
        self._stages: dict[int, _Stage] = {}  # by the position of their first call

    def __call__(self, inputs: Sequence[Array], targets: Sequence[Target]) -> list[Array | None]:
        routine = self._routine
        arrays = dict(zip(routine.inputs, inputs, strict=True))
        arrays = {value: array for value, array in arrays.items() if value in self._last_reader}
        wanted = {v: target for v, target in zip(routine.outputs, targets, strict=True) if target is not None}
        results: dict[ir.Value, Array] = {}
        postponed: dict[ir.Value, Array] = {}
        start = 0
        while True:
            stage = self._stages.get(start) or self._stages.setdefault(start, self._discover(start, arrays))
            homes: list[Target] = []
            for value in stage.routine.outputs:
                target = wanted.get(value)
                if not (target is None or isinstance(target, Memory)) and self._is_in_use(
                    target, stage, arrays
                ):
                    postponed[value], target = target, self._shared.memory
                is_read_later = self._last_reader.get(value, -1) >= stage.end
                homes.append(ANYWHERE if target is None and is_read_later else target)
            try:
                made: list[Any] = stage.plans([arrays[value] for value in stage.routine.inputs], homes)
            except HostWanted as error:
                self._stages[start] = self._cut(start, error.call)
                for value in stage.routine.outputs:
                    postponed.pop(value, None)
                continue
            for value, array in zip(stage.routine.outputs, made, strict=True):
                if value in wanted:
                    results[value] = array
                if self._last_reader.get(value, -1) >= stage.end:
                    arrays[value] = array
            for value in stage.dead:
                del arrays[value]
            if (start := stage.end) == len(routine.calls):
                break
        for value, target in postponed.items():
            check_bound_output(value, target, results[value].shape, results[value].dtype)
            results[value] = deliver(results[value], target)
        return [results.get(value) for value in routine.outputs]

    def reports(self) -> list[PlanReport]:
        return [report for _, stage in sorted(self._stages.items()) for report in stage.plans.reports()]

    def _is_in_use(self, buffer: Array, stage: _Stage, arrays: dict[ir.Value, Array]) -> bool:
        """Whether a later stage may read the buffer, if only in a sequence that this one passes on."""
        later = (
            array
            for value, array in arrays.items()
            if self._last_reader[value] >= stage.end or array.dtype == SEQUENCE
        )
        return overlaps(buffer, later)

    def _discover(self, start: int, arrays: dict[ir.Value, Array]) -> _Stage:
        """The longest stage from `start` on, found by tracing ever longer ones."""
        count, length = len(self._routine.calls), _FIRST_LOOK
        while True:
            stage = self._stage(start, min(start + length, count))
            if stage.end == count:
                return stage
            try:
                stage.plans.rehearse([arrays[value] for value in stage.routine.inputs])
            except HostWanted as error:
                return self._cut(start, error.call)
            length *= 4

    def _cut(self, start: int, call: Call) -> _Stage:
        """Up to a call that needs the host. If it still does as the first call, it is a stage by itself."""
        return self._stage(start, max(self._position[call], start + 1))

    def _stage(self, start: int, end: int) -> _Stage:
        whole = self._routine
        calls = whole.calls[start:end]
        made = dict.fromkeys(value for call in calls for value in call.outputs if value is not None)
        passed = self._passed_through if end == len(whole.calls) else []
        reads = dict.fromkeys(
            [*(value for call in calls for value in call.inputs if value is not None), *passed]
        )
        inputs = tuple(value for value in reads if value not in made and value not in whole.constants)
        outputs = [v for v in made if v in self._outputs or self._last_reader.get(v, -1) >= end]
        routine = Routine(calls, inputs, (*outputs, *passed), whole.constants)
        plans = PlanCache(routine, self._shared, self._history, range(len(inputs)))
        return _Stage(end, routine, plans, tuple(value for value in inputs if self._last_reader[value] < end))


def _fold_constants(routine: Routine, shared: Shared) -> Routine:
    """What depends only on weights stays a constant for every stage, instead of passing between them."""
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
