"""The plan cache of one graph. A run replays the first plan whose guards hold, or makes a new one."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from gpurt import dims, errors, profiling
from gpurt.dtypes import NDArray
from gpurt.ep import HOST, Array, DeviceArray, Memory, PlanReport, Target, deliver, to_host
from gpurt.ep.arrays import ANYWHERE
from gpurt.forking import fork_safe_lock
from gpurt.plan.plan import distinct_choices
from gpurt.plan.signature import Fact, History, Signature
from gpurt.plan.wiring import Wiring, wire
from gpurt.prims.containers import CONTAINERS
from gpurt.prims.notes import Note
from gpurt.prims.tensor import unlink
from gpurt.runtime import routes
from gpurt.runtime.backend import Executable, PlanTooLarge
from gpurt.runtime.bound_arrays import Shortcut, Standing
from gpurt.runtime.frames import Frame, Past, pass_on, value_fact
from gpurt.runtime.host import EngineHost
from gpurt.runtime.interrupted import Interrupted
from gpurt.runtime.locations import find_wiring
from gpurt.runtime.shared import Shared
from gpurt.runtime.stages import check_bound_output
from gpurt.runtime.warming import Blank, Foresight, NotWarm, Ranges, Runs, Sizes
from gpurt.trace import HostWanted, InputsWanted, Routine, Trace, trace

MAX_PLANS = 64


class _Entry(NamedTuple):
    """A cached plan, with the conditions under which it may be replayed."""
    wiring: Wiring
    signature: Signature
    executable: Executable
    frame: Frame
    notes: list[Note]


class PlanCache:
    """Runs a graph through its cached plans.

    A call raises `HostSyncRequired`, with nothing run, if a graph of several nodes needs a graph break.
    """

    def __init__(
        self,
        routine: Routine,
        shared: Shared,
        history: History,
        typed: Iterable[int],
        past: Past | None = None,
    ) -> None:
        """`dynamic_dtypes` are the inputs whose dtype may change. `resume` continues after a graph break."""
        self._routine, self._shared, self._history, self._past = routine, shared, history, past
        self._typed = tuple(typed)
        self._reachable = {"cpu", shared.memory.device_type, ANYWHERE.device_type}
        self._lock = fork_safe_lock()  # held while planning
        self._ordering = fork_safe_lock()  # held to replace `_entries`, so that no run waits for a planner
        # These two are replaced and never changed, so that runs read them without a lock.
        self._entries: tuple[_Entry, ...] = ()  # the most recently used first
        self._read: tuple[int, ...] = past.read if past else ()  # inputs read as values; only ever extended

    def __call__(self, inputs: Sequence[Array], targets: Sequence[Target]) -> list[Array | None]:
        standing = inputs if isinstance(inputs, Standing) and inputs.targets is targets else None
        atoms = None
        if standing is not None and self in standing.memos:
            entry, shortcut = standing.memos[self]
            atoms = shortcut.match(standing)
        if atoms is None:
            wiring = find_wiring(inputs, targets)
            if not wiring.device_types <= self._reachable:
                return self._run_through_host(inputs, targets)
            entry, atoms = self._find(wiring, inputs, targets) or self._plan(wiring, inputs, targets)
            if standing is not None:
                self._leave_shortcut(standing, entry)
        try:
            return entry.executable.run(inputs, targets, atoms)  # type: ignore[no-any-return]
        except PlanTooLarge as error:
            if not atoms:
                raise errors.Fail(str(error)) from None
        if standing is not None:
            standing.memos.clear()
        return self._run_exactly(entry.executable, entry.wiring, inputs, targets)

    def reports(self) -> list[PlanReport]:
        """Describes each cached plan for `explain()`."""
        reports = []
        for wiring, _, executable, frame, notes in self._entries:
            guards, steps = frame.describe(self._routine, wiring), tuple(executable.describe())
            if steps or self._past is None:
                choices = distinct_choices(steps)
                reports.append(PlanReport(self._shared.backend.name, guards, steps, tuple(notes), choices))
            if isinstance(executable, Interrupted):
                reports += executable.reports()
        return reports

    def check_traceable(self, inputs: Sequence[Array]) -> None:
        """Traces without planning, to raise any `HostSyncRequired` that a run would."""
        with self._lock:
            unlink(self._trace(self._history, inputs, self._routine.outputs)[1].nodes)

    def plan_ahead(self, ranges: Ranges, targets: Sequence[Target]) -> Runs:
        """Makes plans for all the shapes in `ranges`, and returns the runs that each plan can serve.

        Each target is host memory or None.
        """
        places = tuple(None if target is None else "cpu" for target in targets)
        wiring = wire(("cpu",) * len(self._routine.inputs), places)
        unserved = dict(enumerate(ranges))  # `popitem` gives the largest, whose plan has room for the rest
        requests = [[*ranges.shapes(sizes), ()] for sizes in unserved.values()]
        runs: dict[Executable, list[list[int]]] = {}
        with self._lock:
            if self._read:
                raise NotWarm("its plans depend on the values of its inputs")
            known = [entry for entry in self._entries if entry.wiring == wiring]
            while known or unserved:
                if len(runs) == MAX_PLANS:
                    raise NotWarm(f"these sizes need more plans than the {MAX_PLANS} that a session keeps")
                entry = (
                    known.pop() if known else self._foresee(ranges, unserved.popitem()[1], wiring, targets)
                )
                self._keep(entry, entry.executable)
                for index, facts in enumerate(requests):
                    if (atoms := entry.signature.match(facts)) is not None:
                        runs.setdefault(entry.executable, []).append(atoms)
                        unserved.pop(index, None)
        return runs

    def _foresee(self, ranges: Ranges, sizes: Sizes, wiring: Wiring, targets: Sequence[Target]) -> _Entry:
        """Makes a warm-up plan for `sizes`, without input data."""
        blanks: Any = ranges.blanks(sizes)
        try:
            entry = self._make_entry(Foresight(ranges, sizes), wiring, blanks, targets)
        except HostWanted as error:
            raise NotWarm(f"the {error.call.label} depends on data") from None
        except errors.InvalidArgument as error:
            raise errors.InvalidArgument(f"the model does not take the sizes {sizes}: {error}") from None
        if isinstance(entry.executable, Interrupted):
            raise NotWarm("its plans depend on data")
        return entry

    def _run_exactly(
        self, too_large: Executable, wiring: Wiring, inputs: Sequence[Array], targets: Sequence[Target]
    ) -> list[Array | None]:
        """Replans for exactly these sizes and runs, when a plan's upper bounds do not fit in memory."""
        with self._lock:
            entry = self._make_entry(None, wiring, inputs, targets)
            self._keep(entry, too_large)
        try:
            return entry.executable.run(inputs, targets, entry.frame.scope.traced_values)
        except PlanTooLarge as error:
            raise errors.Fail(str(error)) from None

    def _run_through_host(self, inputs: Sequence[Array], targets: Sequence[Target]) -> list[Array | None]:
        """Runs with arrays in another provider's memory, by copying those through the host."""

        def is_foreign(each: Target) -> bool:
            memory = each.memory if isinstance(each, DeviceArray) else each
            return isinstance(memory, Memory) and memory.device_type not in self._reachable

        results = self(
            [to_host(x) if is_foreign(x) else x for x in inputs],
            [HOST if is_foreign(x) else x for x in targets],
        )
        for index, (result, target) in enumerate(zip(results, targets, strict=True)):
            if result is not None and target is not None and is_foreign(target):
                if not isinstance(target, Memory):
                    check_bound_output(self._routine.outputs[index], target, result.shape, result.dtype)
                results[index] = result if result.dtype in CONTAINERS else deliver(result, target)
        return results

    def _leave_shortcut(self, arrays: Standing, entry: _Entry) -> None:
        """Stores the plan in the binding, so that its next run rechecks only what has changed."""
        arrays.memos.clear()  # those of the former plan, which they would keep alive
        if (outline := arrays.outline()) is not None:
            facts = self._facts(entry.wiring, arrays, arrays.targets)
            shortcut = Shortcut(arrays, outline, entry.wiring, entry.signature, facts, self._read)
            arrays.memos[self] = entry, shortcut

    def _facts(self, wiring: Wiring, inputs: Sequence[Array], targets: Sequence[Target]) -> list[Fact]:
        """Returns the shapes and dtypes that guards check. The caller appends any input values."""
        facts: list[Fact] = [array.shape for array in inputs]
        if not (wiring.bound or self._typed):
            return [*facts, ()]
        bound: list[Any] = [targets[index] for index in wiring.bound]
        facts += [array.shape for array in bound]
        bound += [inputs[index] for index in self._typed]
        return [*facts, tuple([array.dtype for array in bound])]

    def _find(
        self, wiring: Wiring, inputs: Sequence[Array], targets: Sequence[Target]
    ) -> tuple[_Entry, list[int]] | None:
        """Returns the first cached plan whose guards hold, with its symbol values."""
        entries = self._entries  # before `_read`, so that the facts cover all that these plans read
        facts = self._facts(wiring, inputs, targets)
        facts += [value_fact(inputs[index]) for index in self._read]
        for entry in entries:
            if entry.wiring == wiring and (atoms := entry.signature.match(facts)) is not None:
                if entry is not entries[0]:
                    self._promote(entry)
                return entry, atoms
        return None

    def _promote(self, entry: _Entry) -> None:
        """Makes a plan the most recently used, unless it has been evicted meanwhile."""
        with self._ordering:
            self._entries = tuple(sorted(self._entries, key=lambda other: other is not entry))

    def _keep(self, entry: _Entry, replaced: Executable) -> None:
        """Caches `entry` in place of `replaced`, evicting the least recently used plan if need be."""
        with self._ordering:
            others = (other for other in self._entries if other.executable is not replaced)
            self._entries = (entry, *others)[:MAX_PLANS]

    def _plan(
        self, wiring: Wiring, inputs: Sequence[Array], targets: Sequence[Target]
    ) -> tuple[_Entry, list[int]]:
        """Makes and caches a plan for this run, and returns it with its symbol values."""
        with self._lock:
            if found := self._find(wiring, inputs, targets):  # another thread has just made it
                return found
            with profiling.span("planning"):
                entry = self._make_entry(self._history, wiring, inputs, targets)
            self._keep(entry, entry.executable)
            return entry, entry.frame.scope.traced_values

    def _trace(
        self, history: History | None, inputs: Sequence[Array], wanted: Sequence[ir.Value | None]
    ) -> tuple[Frame, Trace]:
        """Traces the graph, retrying if operators need input values. With no history, sizes are static."""
        routine, declines = self._routine, self._shared.backend.declines_fused
        is_blank = any(isinstance(array, Blank) for array in inputs)
        index_of = {value: index for index, value in enumerate(routine.inputs)}

        def read(value: ir.Value) -> NDArray:
            return to_host(inputs[index_of[value]])

        while True:
            frame = Frame(routine, history or History(), inputs, self._read, self._past)
            feeds = dict(zip(routine.inputs, frame.tensors, strict=False))
            progress = frame.progress() if len(routine.calls) == 1 else None
            try:
                traced = trace(
                    routine.calls,
                    feeds,
                    routine.constants,
                    wanted,
                    declines,
                    progress,
                    None if is_blank else read,
                )
            except InputsWanted as error:
                self._read += tuple(index_of[value] for value in error.values)
            else:
                frame.reuse(traced.reused)
                return frame, traced

    def _make_entry(
        self, history: History | None, wiring: Wiring, inputs: Sequence[Array], targets: Sequence[Target]
    ) -> _Entry:
        """Traces, plans and lowers the graph for these inputs, without caching the result."""
        routine = self._routine
        wanted = [
            value if place else None for value, place in zip(routine.outputs, wiring.outputs, strict=True)
        ]
        frame, traced = self._trace(history, inputs, wanted)
        bound: list[Any] = [targets[index] for index in wiring.bound]
        bound_shapes: list[Fact | None] = [None] * len(bound)  # only the plan that writes them checks them
        if traced.stop is None:
            results: list[Any] = [traced.outputs[index] for index in wiring.bound]
            for index, target, result in zip(wiring.bound, bound, results, strict=True):
                shape = tuple(map(dims.traced_value, result.shape))
                check_bound_output(routine.outputs[index], target, shape, result.dtype)
            bound_shapes = [result.shape for result in results]
            for value, tensor in zip(routine.outputs, traced.outputs, strict=True):
                if tensor is not None:
                    pass_on(value, tensor, self._history)
        executable, notes = routes.prepare(self._shared, frame.scope, wiring, tuple(frame.tensors), traced)
        if traced.stop is not None:
            resume = functools.partial(PlanCache, routine, self._shared, self._history)
            executable = Interrupted(executable, traced, frame, EngineHost(self._shared), resume)
        types = tuple(array.dtype for array in (*bound, *(inputs[index] for index in self._typed)))
        patterns = [*frame.shapes, *bound_shapes, types, *frame.values]
        return _Entry(wiring, Signature(frame.scope, patterns), executable, frame, notes)
