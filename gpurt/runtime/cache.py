"""The plan cache of one graph. A run replays the first plan whose guards hold, or makes a new one."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from gpurt import dims, errors, profiling
from gpurt.dtypes import NDArray
from gpurt.ep import HOST, Array, DeviceArray, MemorySpace, OutputTarget, PlanReport, copy_to, to_host
from gpurt.ep.arrays import ANYWHERE
from gpurt.forking import fork_safe_lock
from gpurt.plan.bindings import BufferBindings, analyse_buffers
from gpurt.plan.plan import distinct_choices
from gpurt.plan.signature import Observation, PlanSignature, ShapeHistory
from gpurt.prims.containers import CONTAINERS
from gpurt.prims.notes import Note
from gpurt.prims.tensor import unlink_nodes
from gpurt.runtime import output_routing
from gpurt.runtime.aliasing import find_bindings
from gpurt.runtime.backend import Executable, PlanTooLarge
from gpurt.runtime.bound_arrays import BoundInputs, IncrementalGuard
from gpurt.runtime.context import RuntimeContext
from gpurt.runtime.graph_break_executable import GraphBreakExecutable
from gpurt.runtime.host import HostTaskRunner
from gpurt.runtime.stages import check_bound_output
from gpurt.runtime.symbolic_inputs import ResumeState, SymbolicInputs, observe_value, propagate_symbolic_sizes
from gpurt.runtime.warm_up import (
    DimSizes,
    InputSpec,
    PlannedRuns,
    ShapeRanges,
    WarmUpHistory,
    WarmUpIncomplete,
)
from gpurt.trace import HostSyncRequired, InputValuesRequired, Trace, TraceableGraph, trace

MAX_PLANS = 64


class _CachedPlan(NamedTuple):
    bindings: BufferBindings
    signature: PlanSignature
    executable: Executable
    symbolic: SymbolicInputs
    notes: list[Note]


class PlanCache:
    """Runs a graph through its cached plans.

    A call raises `HostSyncRequired`, with nothing run, if a graph of several nodes needs a graph break.
    """

    def __init__(
        self,
        graph: TraceableGraph,
        context: RuntimeContext,
        history: ShapeHistory,
        dynamic_dtypes: Iterable[int],
        resume: ResumeState | None = None,
    ) -> None:
        """`dynamic_dtypes` are the inputs whose dtype may change. `resume` continues after a graph break."""
        self._graph, self._context, self._history, self._resume = graph, context, history, resume
        self._dynamic_dtypes = tuple(dynamic_dtypes)
        self._reachable = {"cpu", context.memory.device_type, ANYWHERE.device_type}
        self._lock = fork_safe_lock()  # held while planning
        self._lru_lock = fork_safe_lock()  # held to replace `_entries`, so that no run waits for a planner
        # These two are replaced and never changed, so that runs read them without a lock.
        self._entries: tuple[_CachedPlan, ...] = ()  # the most recently used first
        self._read: tuple[int, ...] = resume.read if resume else ()  # inputs read as values; only grows

    def __call__(self, inputs: Sequence[Array], targets: Sequence[OutputTarget]) -> list[Array | None]:
        bound_inputs = inputs if isinstance(inputs, BoundInputs) and inputs.targets is targets else None
        symbol_values = None
        if bound_inputs is not None and self in bound_inputs.memos:
            entry, guard = bound_inputs.memos[self]
            symbol_values = guard.match(bound_inputs)
        if symbol_values is None:
            bindings = find_bindings(inputs, targets)
            if not bindings.device_types <= self._reachable:
                return self._run_through_host(inputs, targets)
            found = self._find(bindings, inputs, targets)
            entry, symbol_values = found or self._plan(bindings, inputs, targets)
            if bound_inputs is not None:
                self._memoize_guard(bound_inputs, entry)
        try:
            return entry.executable.run(inputs, targets, symbol_values)  # type: ignore[no-any-return]
        except PlanTooLarge as error:
            if not symbol_values:
                raise errors.Fail(str(error)) from None
        if bound_inputs is not None:
            bound_inputs.memos.clear()
        return self._run_with_static_plan(entry.executable, entry.bindings, inputs, targets)

    def reports(self) -> list[PlanReport]:
        reports = []
        for bindings, _, executable, symbolic, notes in self._entries:
            guards, steps = symbolic.describe(self._graph, bindings), tuple(executable.describe())
            if steps or self._resume is None:
                choices = distinct_choices(steps)
                reports.append(PlanReport(self._context.backend.name, guards, steps, tuple(notes), choices))
            if isinstance(executable, GraphBreakExecutable):
                reports += executable.reports()
        return reports

    def check_traceable(self, inputs: Sequence[Array]) -> None:
        """Traces without planning, to raise any `HostSyncRequired` that a run would."""
        with self._lock:
            unlink_nodes(self._trace(self._history, inputs, self._graph.outputs)[1].nodes)

    def plan_ahead(self, ranges: ShapeRanges, targets: Sequence[OutputTarget]) -> PlannedRuns:
        """Makes plans for all the shapes in `ranges`, and returns the runs that each plan can serve.

        Each target is host memory or None.
        """
        locations = tuple(None if target is None else "cpu" for target in targets)
        bindings = analyse_buffers(("cpu",) * len(self._graph.inputs), locations)
        unserved = dict(enumerate(ranges))  # `popitem` takes the largest, whose plan has room for the rest
        requests = [[*ranges.shapes(sizes), ()] for sizes in unserved.values()]
        runs: dict[Executable, list[list[int]]] = {}
        with self._lock:
            if self._read:
                raise WarmUpIncomplete("its plans depend on the values of its inputs")
            known = [entry for entry in self._entries if entry.bindings == bindings]
            while known or unserved:
                if len(runs) == MAX_PLANS:
                    raise WarmUpIncomplete(
                        f"these sizes need more plans than the {MAX_PLANS} that a session keeps"
                    )
                if known:
                    entry = known.pop()
                else:
                    entry = self._plan_for_sizes(ranges, unserved.popitem()[1], bindings, targets)
                self._insert(entry, entry.executable)
                for index, observed in enumerate(requests):
                    if (symbol_values := entry.signature.match(observed)) is not None:
                        runs.setdefault(entry.executable, []).append(symbol_values)
                        unserved.pop(index, None)
        return runs

    def _plan_for_sizes(
        self, ranges: ShapeRanges, sizes: DimSizes, bindings: BufferBindings, targets: Sequence[OutputTarget]
    ) -> _CachedPlan:
        """Makes a warm-up plan for `sizes`, without input data."""
        specs: Any = ranges.specs(sizes)
        try:
            entry = self._make_entry(WarmUpHistory(ranges, sizes), bindings, specs, targets)
        except HostSyncRequired as error:
            raise WarmUpIncomplete(f"the {error.call.label} depends on data") from None
        except errors.InvalidArgument as error:
            raise errors.InvalidArgument(f"the model does not take the sizes {sizes}: {error}") from None
        if isinstance(entry.executable, GraphBreakExecutable):
            raise WarmUpIncomplete("its plans depend on data")
        return entry

    def _run_with_static_plan(
        self,
        too_large: Executable,
        bindings: BufferBindings,
        inputs: Sequence[Array],
        targets: Sequence[OutputTarget],
    ) -> list[Array | None]:
        """Replans for exactly these sizes and runs, when a plan's upper bounds do not fit in memory."""
        with self._lock:
            entry = self._make_entry(None, bindings, inputs, targets)
            self._insert(entry, too_large)
        try:
            return entry.executable.run(inputs, targets, entry.symbolic.scope.traced_values)
        except PlanTooLarge as error:
            raise errors.Fail(str(error)) from None

    def _run_through_host(
        self, inputs: Sequence[Array], targets: Sequence[OutputTarget]
    ) -> list[Array | None]:
        """Runs with arrays in another provider's memory, by copying those through the host."""

        def is_foreign(each: OutputTarget) -> bool:
            memory = each.memory if isinstance(each, DeviceArray) else each
            return isinstance(memory, MemorySpace) and memory.device_type not in self._reachable

        results = self(
            [to_host(x) if is_foreign(x) else x for x in inputs],
            [HOST if is_foreign(x) else x for x in targets],
        )
        for index, (result, target) in enumerate(zip(results, targets, strict=True)):
            if result is not None and target is not None and is_foreign(target):
                if not isinstance(target, MemorySpace):
                    check_bound_output(self._graph.outputs[index], target, result.shape, result.dtype)
                results[index] = result if result.dtype in CONTAINERS else copy_to(result, target)
        return results

    def _memoize_guard(self, arrays: BoundInputs, entry: _CachedPlan) -> None:
        """Stores the plan in the binding, so that its next run rechecks only what has changed."""
        arrays.memos.clear()  # those of the former plan, which they would keep alive
        if (layout := arrays.rebound_layout()) is not None:
            observed = self._observe(entry.bindings, arrays, arrays.targets)
            guard = IncrementalGuard(arrays, layout, entry.bindings, entry.signature, observed, self._read)
            arrays.memos[self] = entry, guard

    def _observe(
        self, bindings: BufferBindings, inputs: Sequence[Array], targets: Sequence[OutputTarget]
    ) -> list[Observation]:
        """Returns the shapes and dtypes that guards check. The caller appends any input values."""
        observed: list[Observation] = [array.shape for array in inputs]
        if not (bindings.bound or self._dynamic_dtypes):
            return [*observed, ()]
        bound: list[Any] = [targets[index] for index in bindings.bound]
        observed += [array.shape for array in bound]
        bound += [inputs[index] for index in self._dynamic_dtypes]
        return [*observed, tuple([array.dtype for array in bound])]

    def _find(
        self, bindings: BufferBindings, inputs: Sequence[Array], targets: Sequence[OutputTarget]
    ) -> tuple[_CachedPlan, list[int]] | None:
        """Returns the first cached plan whose guards hold, with its symbol values."""
        entries = self._entries  # before `_read`, so that `observed` covers all that these plans read
        observed = self._observe(bindings, inputs, targets)
        observed += [observe_value(inputs[index]) for index in self._read]
        for entry in entries:
            if entry.bindings == bindings and (symbol_values := entry.signature.match(observed)) is not None:
                if entry is not entries[0]:
                    self._promote(entry)
                return entry, symbol_values
        return None

    def _promote(self, entry: _CachedPlan) -> None:
        """Makes a plan the most recently used, unless it has been evicted meanwhile."""
        with self._lru_lock:
            self._entries = tuple(sorted(self._entries, key=lambda other: other is not entry))

    def _insert(self, entry: _CachedPlan, replaced: Executable) -> None:
        """Caches `entry` in place of `replaced`, evicting the least recently used plan if need be."""
        with self._lru_lock:
            others = (other for other in self._entries if other.executable is not replaced)
            self._entries = (entry, *others)[:MAX_PLANS]

    def _plan(
        self, bindings: BufferBindings, inputs: Sequence[Array], targets: Sequence[OutputTarget]
    ) -> tuple[_CachedPlan, list[int]]:
        """Makes and caches a plan for this run, and returns it with its symbol values."""
        with self._lock:
            if found := self._find(bindings, inputs, targets):  # another thread has just made it
                return found
            with profiling.span("planning"):
                entry = self._make_entry(self._history, bindings, inputs, targets)
            self._insert(entry, entry.executable)
            return entry, entry.symbolic.scope.traced_values

    def _trace(
        self, history: ShapeHistory | None, inputs: Sequence[Array], wanted: Sequence[ir.Value | None]
    ) -> tuple[SymbolicInputs, Trace]:
        """Traces the graph, retrying if operators need input values. With no history, sizes are static."""
        graph, declines = self._graph, self._context.backend.declines_fused
        index_of = {value: index for index, value in enumerate(graph.inputs)}

        def read(value: ir.Value) -> NDArray:
            return to_host(inputs[index_of[value]])

        reader = None if any(isinstance(x, InputSpec) for x in inputs) else read  # warm-up has no data
        while True:
            symbolic = SymbolicInputs(graph, history or ShapeHistory(), inputs, self._read, self._resume)
            feeds = dict(zip(graph.inputs, symbolic.tensors, strict=False))
            progress = symbolic.progress() if len(graph.calls) == 1 else None
            try:
                traced = trace(graph.calls, feeds, graph.constants, wanted, declines, progress, reader)
            except InputValuesRequired as error:
                self._read += tuple(index_of[value] for value in error.values)
            else:
                symbolic.reuse(traced.reused)
                return symbolic, traced

    def _make_entry(
        self,
        history: ShapeHistory | None,
        bindings: BufferBindings,
        inputs: Sequence[Array],
        targets: Sequence[OutputTarget],
    ) -> _CachedPlan:
        """Traces, plans and lowers the graph for these inputs, without caching the result."""
        graph = self._graph
        wanted = [value if at else None for value, at in zip(graph.outputs, bindings.outputs, strict=True)]
        symbolic, traced = self._trace(history, inputs, wanted)
        bound: list[Any] = [targets[index] for index in bindings.bound]
        bound_shapes: list[Observation | None] = [None] * len(bound)  # checked by the plan that writes them
        if traced.stop is None:
            results: list[Any] = [traced.outputs[index] for index in bindings.bound]
            for index, target, result in zip(bindings.bound, bound, results, strict=True):
                shape = tuple(map(dims.traced_value, result.shape))
                check_bound_output(graph.outputs[index], target, shape, result.dtype)
            bound_shapes = [result.shape for result in results]
            for value, tensor in zip(graph.outputs, traced.outputs, strict=True):
                if tensor is not None:
                    propagate_symbolic_sizes(value, tensor, self._history)
        executable, notes = output_routing.prepare_executable(
            self._context, symbolic.scope, bindings, tuple(symbolic.tensors), traced
        )
        if traced.stop is not None:
            make_rest = functools.partial(PlanCache, graph, self._context, self._history)
            host = HostTaskRunner(self._context)
            executable = GraphBreakExecutable(executable, traced, symbolic, host, make_rest)
        types = tuple(array.dtype for array in (*bound, *(inputs[index] for index in self._dynamic_dtypes)))
        patterns = [*symbolic.shapes, *bound_shapes, types, *symbolic.values]
        return _CachedPlan(bindings, PlanSignature(symbolic.scope, patterns), executable, symbolic, notes)
