"""Kernel families as data: a problem, the variants that can solve it, and each variant's configurations.

`select` takes one candidate from a family's list. The tuner, ahead-of-time compilation and `explain()` read
the same list, so a new variant has to be taught to none of them.
"""

import abc
import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.target import SELF_TESTED, CudaTarget, Feature
from gpurt.dtypes import NDArray
from gpurt.prims import Node, Tensor


@dataclass(frozen=True)
class Problem:
    """All that the choice of a kernel depends on: types, constants, and a bucket for each changing size.

    Its text is the tuning key, so every field must print the same in every process.
    """

    sizes: ClassVar[tuple[str, ...]] = ()  # the fields that follow a run's sizes

    def other_buckets(self) -> Iterable[Self]:
        """The problems that the same node poses at other sizes, where no guard lies in between."""
        return ()

    def work(self) -> float:
        """Roughly its arithmetic in FLOP, with a byte of traffic as 300. The tuner takes the most first."""
        return 0

    def __str__(self) -> str:
        return describe(self)


ProblemT = TypeVar("ProblemT", bound=Problem)
ConfigT = TypeVar("ConfigT")  # a frozen dataclass, or None


class Variant(abc.ABC, Generic[ProblemT, ConfigT]):
    """One way to solve a family's problems: a kernel of gpurt's, or a library call."""

    name: ClassVar[str]
    needs: ClassVar[tuple[Feature, ...]] = ()

    def declines(self, problem: ProblemT, target: CudaTarget) -> str | None:
        """Why it cannot solve the problem, on a target that has what it `needs`."""
        return None

    def is_preferred(self, problem: ProblemT, target: CudaTarget) -> bool:
        """False where a later variant is likely to be faster. It stays a candidate for the tuner."""
        return True

    def configs(self, problem: ProblemT, target: CudaTarget) -> Iterable[ConfigT | None]:
        """At least one, and the likely fastest first."""
        return [None]

    @abc.abstractmethod
    def emit(self, problem: ProblemT, config: ConfigT, builder: StepBuilder, operation: Any, /) -> None:
        """Adds the steps. In a tuned family `operation` is the node, and these are all of its steps.

        The kernels depend only on the problem, the configuration and the operands' types and layouts.
        """


@dataclass(frozen=True)
class Candidate:
    variant: Variant[Any, Any]
    config: Any

    @property
    def is_self_tested(self) -> bool:
        """Whether it uses a feature that a session may have to do without."""
        return not SELF_TESTED.isdisjoint(self.variant.needs)

    def emit(self, problem: Problem, operation: Any, builder: StepBuilder) -> None:
        self.variant.emit(problem, self.config, builder, operation)

    def __str__(self) -> str:
        return self.variant.name if self.config is None else f"{self.variant.name}({describe(self.config)})"


@dataclass(frozen=True, eq=False)
class Family(Generic[ProblemT]):
    """The variants of one operation, the most specialised first.

    The last one that takes a problem is its general variant, against which the tuner checks the others.
    """

    name: str
    variants: Sequence[Variant[ProblemT, Any]]
    is_tuned: bool = True
    # Values for operands that random numbers would not suit, such as lengths, given the plan's atoms.
    sample_inputs: Callable[[Node, Sequence[int]], Mapping[Tensor, NDArray]] = lambda node, atoms: {}

    def declined(self, problem: ProblemT, target: CudaTarget) -> dict[str, str]:
        """The reason of each variant that does not take the problem."""
        reasons = {variant.name: _why_not(variant, problem, target) for variant in self.variants}
        return {name: reason for name, reason in reasons.items() if reason is not None}

    def candidates(self, problem: ProblemT, target: CudaTarget) -> list[Candidate]:
        """The estimate first. Every variant's best configuration comes before any variant's second."""
        able = [variant for variant in self.variants if _why_not(variant, problem, target) is None]
        able.sort(key=lambda variant: not variant.is_preferred(problem, target))
        ranked = [
            (rank, Candidate(variant, config))
            for variant in able
            for rank, config in enumerate(variant.configs(problem, target))
        ]
        return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]

    def general(self, candidates: Sequence[Candidate]) -> Candidate:
        return max(candidates, key=lambda candidate: self.variants.index(candidate.variant))


def _why_not(variant: Variant[ProblemT, Any], problem: ProblemT, target: CudaTarget) -> str | None:
    for feature in variant.needs:
        if not target.has(feature):
            return target.disabled.get(feature, f"this GPU has no {feature}")
    return variant.declines(problem, target)


def describe(facts: Any) -> str:
    """A dataclass's fields, without those that have their defaults."""

    def show(value: object) -> str:
        if isinstance(value, enum.Enum):
            return value.name.lower()
        return f"({describe(value)})" if dataclasses.is_dataclass(value) else str(value)

    values = ((field, getattr(facts, field.name)) for field in dataclasses.fields(facts))
    # Comparing with `==` would make None equal to numpy's float64.
    return ", ".join(
        f"{field.name}={show(value)}" for field, value in values if repr(value) != repr(field.default)
    )
