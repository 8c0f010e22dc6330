"""What the engine needs of a backend."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from gpurt import errors
from gpurt.dtypes import NDArray
from gpurt.ep import Array, Target
from gpurt.forking import fork_safe_lock
from gpurt.plan.plan import Plan
from gpurt.prims import Node, Recipe

Stored = TypeVar("Stored")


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


class WeightStore(Generic[Stored]):
    """Constants in a backend's own form. PlanCache share them, and each lasts as long as a plan uses it."""

    def __init__(self, store: Callable[[NDArray], Stored]) -> None:
        self._store = store
        self._stored: weakref.WeakValueDictionary[bytes, Stored] = weakref.WeakValueDictionary()
        self._lock = fork_safe_lock()

    def get(self, recipe: Recipe) -> Stored:
        with self._lock:
            stored = self._stored.get(recipe.key)
            if stored is None:
                stored = self._stored[recipe.key] = self._store(recipe.evaluate())
            return stored
