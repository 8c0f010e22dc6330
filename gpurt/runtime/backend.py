"""What the engine needs of a backend."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from gpurt import errors
from gpurt.ep import Array, Target
from gpurt.plan.plan import Plan
from gpurt.prims import Node


class PlanTooLarge(errors.Fail):
    """The memory that a plan sets aside for its bounds is not there. Nothing has run yet."""


class Executable(Protocol):
    def run(
        self, inputs: Sequence[Array], targets: Sequence[Target], atoms: Sequence[int]
    ) -> list[Array | None]:
        """Replays the plan, whose guards hold. `atoms` are the values of its symbols."""

    def describe(self) -> Iterable[str]:
        """A line for each step."""


class Backend(Protocol):
    name: str

    def declines_fused(self, node: Node) -> str | None:
        """Why a primitive should run as its decomposition, or None if the backend takes it whole."""

    def prepare(self, plan: Plan) -> Executable: ...
