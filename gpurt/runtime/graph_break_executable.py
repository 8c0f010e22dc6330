"""Runs a node that has a graph break inside it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpurt.ep import Array, CompiledGroup, OutputTarget, PlanReport, to_host
from gpurt.ep.arrays import ANYWHERE
from gpurt.plan.plan import StepLine
from gpurt.prims.node_errors import NODE_ERRORS, error_for_node
from gpurt.roofline import StepCost, StepFamily
from gpurt.runtime.backend import Executable
from gpurt.runtime.host import HostTaskRunner
from gpurt.runtime.symbolic_inputs import ResumeState, SymbolicInputs
from gpurt.trace import Trace


class GraphBreakExecutable:
    """An executable of three parts: the plan up to a graph break, the host's work, and the rest."""

    def __init__(
        self,
        first: Executable,
        traced: Trace,
        symbolic: SymbolicInputs,
        host: HostTaskRunner,
        make_rest: Callable[[Iterable[int], ResumeState], CompiledGroup],
    ) -> None:
        """`make_rest` creates the plan cache for the rest, given the positions of the host's results."""
        assert traced.stop is not None
        self._first, self._stop, self._symbolic = first, traced.stop, symbolic
        self._host, self._make_rest = host, make_rest
        self._targets = [ANYWHERE] * len(traced.outputs)
        self._rest: CompiledGroup | None = None

    def describe(self) -> Iterable[str]:
        action = "reads a result" if self._stop.task is None else "takes over"
        line = StepLine.of(f"the host {action}", (self._stop.label,))
        line.cost = StepCost(StepFamily.GRAPH_BREAK)
        return (*self._first.describe(), line)

    def reports(self) -> list[PlanReport]:
        return self._host.reports() + (self._rest.reports() if self._rest else [])

    def run(
        self, inputs: Sequence[Array], targets: Sequence[OutputTarget], symbol_values: Sequence[int]
    ) -> list[Array | None]:
        stop = self._stop
        outputs: list[Any] = self._first.run(inputs, self._targets, symbol_values)
        operands, kept = outputs[: stop.operand_count], outputs[stop.operand_count :]
        try:
            results: Any = [to_host(operands[0])] if stop.task is None else stop.task(self._host, *operands)
        except NODE_ERRORS as fault:
            raise error_for_node(stop.label, fault)  # noqa: B904
        if self._rest is None:  # only now is it known how many arrays the task returns
            resume = self._symbolic.resume_state(stop, len(kept), len(results))
            self._rest = self._make_rest(resume.answers[stop.number], resume)
        return self._rest([*inputs, *kept, *results], targets)
