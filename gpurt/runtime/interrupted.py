"""Runs a node that has a graph break inside it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpurt.ep import Array, Compute, PlanReport, Target, to_host
from gpurt.ep.arrays import ANYWHERE
from gpurt.prims.blame import FAULTS, blame
from gpurt.runtime.backend import Executable
from gpurt.runtime.frames import Frame, Past
from gpurt.runtime.host import EngineHost
from gpurt.trace import Trace


class Interrupted:
    """An executable of three parts: the plan up to a graph break, the host's work, and the rest."""
    def __init__(
        self,
        first: Executable,
        traced: Trace,
        frame: Frame,
        host: EngineHost,
        resume: Callable[[Iterable[int], Past], Compute],
    ) -> None:
        """`resume` creates the plan cache for the rest, given the positions of the host's results."""
        assert traced.stop is not None
        self._first, self._stop, self._frame = first, traced.stop, frame
        self._host, self._resume = host, resume
        self._targets = [ANYWHERE] * len(traced.outputs)
        self._rest: Compute | None = None

    def describe(self) -> Iterable[str]:
        action = "reads a result" if self._stop.task is None else "takes over"
        return (*self._first.describe(), f"the host {action}  # {self._stop.label}")

    def reports(self) -> list[PlanReport]:
        return self._host.reports() + (self._rest.reports() if self._rest else [])

    def run(
        self, inputs: Sequence[Array], targets: Sequence[Target], atoms: Sequence[int]
    ) -> list[Array | None]:
        stop = self._stop
        made: list[Any] = self._first.run(inputs, self._targets, atoms)
        operands, kept = made[: stop.operand_count], made[stop.operand_count :]
        try:
            answer: Any = [to_host(operands[0])] if stop.task is None else stop.task(self._host, *operands)
        except FAULTS as fault:
            raise blame(stop.label, fault)  # noqa: B904
        if self._rest is None:  # only now is it known how many arrays the task gives
            past = self._frame.then(stop, len(kept), len(answer))
            self._rest = self._resume(past.answers[stop.number], past)
        return self._rest([*inputs, *kept, *answer], targets)
