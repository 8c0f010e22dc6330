"""The interface that a backend (numpy or CUDA) implements for the runtime."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

from gpurt import errors
from gpurt.ep import Array, OutputTarget
from gpurt.plan.plan import Plan
from gpurt.prims import Node

Result = TypeVar("Result")


class PlanTooLarge(errors.Fail):
    """The memory for a plan's upper bounds cannot be allocated. Nothing has run yet."""


class Executable(Protocol):
    """A plan, lowered by a backend and ready to run."""

    def run(
        self, inputs: Sequence[Array], targets: Sequence[OutputTarget], symbol_values: Sequence[int]
    ) -> list[Array | None]:
        """Runs the plan, whose guards must hold, and returns the outputs in their targets."""

    def describe(self) -> Iterable[str]:
        """Returns a line of `explain()` for each step."""


class Backend(Protocol):
    name: str

    def declines_fused(self, node: Node) -> str | None:
        """Returns why a fused primitive must be decomposed, or None if the backend supports it."""

    def prepare(self, plan: Plan) -> Executable:
        """Lowers a plan to an executable."""


class PitchedAddress(NamedTuple):
    """The device address of a first row, and the bytes from each row to the next."""

    address: int
    pitch: int


@runtime_checkable
class QueueingBackend(Protocol):
    """A backend whose device can work through a queue of runs while the host prepares more."""

    def run_queued(self, work: Callable[[], Result]) -> Result:
        """Calls `work`, whose runs return before they have ended. Then waits, and raises any run's error."""

    def copy_rows(self, target: PitchedAddress, source: PitchedAddress, count: int, nbytes: int) -> None:
        """Queues a copy of `count` rows of `nbytes`. Only the `work` of `run_queued` may call it."""
