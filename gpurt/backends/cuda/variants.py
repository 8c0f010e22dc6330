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
class KernelProblem:
    """All that a kernel choice depends on: dtypes, constants, and a bucket for each changing size.

    Its text is the tuning key, so every field must print the same in every process.
    """

    sizes: ClassVar[tuple[str, ...]] = ()  # the fields that follow a run's sizes

    def other_buckets(self) -> Iterable[Self]:
        """Returns the problems that the same node poses at other sizes, with no guard in between."""
        return ()

    def work(self) -> float:
        """Estimates the cost in FLOP, with a byte of traffic as 300. The costliest is tuned first."""
        return 0

    def __str__(self) -> str:
        return format_fields(self)


ProblemT = TypeVar("ProblemT", bound=KernelProblem)
ConfigT = TypeVar("ConfigT")  # a frozen dataclass, or None


class KernelVariant(abc.ABC, Generic[ProblemT, ConfigT]):
    """One way to solve a family's problems: a kernel of gpurt's, or a library call."""

    name: ClassVar[str]
    needs: ClassVar[tuple[Feature, ...]] = ()

    def declines(self, problem: ProblemT, target: CudaTarget) -> str | None:
        """Returns why it cannot solve the problem, or None. The target has the features that it `needs`."""
        return None

    def is_preferred(self, problem: ProblemT, target: CudaTarget) -> bool:
        """False where a later variant is likely to be faster. It stays a candidate for the tuner."""
        return True

    def configs(self, problem: ProblemT, target: CudaTarget) -> Iterable[ConfigT | None]:
        """Returns at least one configuration, the likely fastest first."""
        return [None]

    @abc.abstractmethod
    def emit(self, problem: ProblemT, config: ConfigT, builder: StepBuilder, operation: Any, /) -> None:
        """Appends the steps that solve the problem. In a tuned family, `operation` is the whole node.

        The kernels depend only on the problem, the configuration and the operands' types and layouts.
        """


@dataclass(frozen=True)
class KernelCandidate:
    """A kernel variant with one of its configurations: what selection and tuning choose among."""

    variant: KernelVariant[Any, Any]
    config: Any

    @property
    def is_self_tested(self) -> bool:
        """Whether it uses a GPU feature that is disabled if the self-test fails."""
        return not SELF_TESTED.isdisjoint(self.variant.needs)

    def emit(self, problem: KernelProblem, operation: Any, builder: StepBuilder) -> None:
        self.variant.emit(problem, self.config, builder, operation)

    def __str__(self) -> str:
        name = self.variant.name
        return name if self.config is None else f"{name}({format_fields(self.config)})"


@dataclass(frozen=True, eq=False)
class KernelFamily(Generic[ProblemT]):
    """The kernel variants of one operation, the most specialised first.

    The last one that supports a problem is its general variant, against which the tuner checks the others.
    """

    name: str
    variants: Sequence[KernelVariant[ProblemT, Any]]
    is_tuned: bool = True
    # Values for operands that random numbers would not suit, such as lengths, given the symbols' values.
    sample_inputs: Callable[[Node, Sequence[int]], Mapping[Tensor, NDArray]] = lambda node, symbol_values: {}
    # For a large output that is updated in place, how many of its first bytes those values reach.
    sampled_bytes: Callable[[Node, Sequence[int]], Mapping[Tensor, int]] = lambda node, symbol_values: {}

    def declined(self, problem: ProblemT, target: CudaTarget) -> dict[str, str]:
        """Returns the reason of each variant that does not support the problem, by name."""
        reasons = {variant.name: _why_unsupported(variant, problem, target) for variant in self.variants}
        return {name: reason for name, reason in reasons.items() if reason is not None}

    def candidates(self, problem: ProblemT, target: CudaTarget) -> list[KernelCandidate]:
        """Lists the candidates in heuristic order: each variant's best configuration before any second."""
        able = [variant for variant in self.variants if _why_unsupported(variant, problem, target) is None]
        able.sort(key=lambda variant: not variant.is_preferred(problem, target))
        ranked = [
            (rank, KernelCandidate(variant, config))
            for variant in able
            for rank, config in enumerate(variant.configs(problem, target))
        ]
        return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]

    def general(self, candidates: Sequence[KernelCandidate]) -> KernelCandidate:
        """Returns the most general candidate, which is the tuner's reference and the fallback."""
        return max(candidates, key=lambda candidate: self.variants.index(candidate.variant))


def _why_unsupported(
    variant: KernelVariant[ProblemT, Any], problem: ProblemT, target: CudaTarget
) -> str | None:
    for feature in variant.needs:
        if not target.has(feature):
            return target.disabled.get(feature, f"this GPU has no {feature}")
    return variant.declines(problem, target)


def format_fields(record: Any) -> str:
    """Formats a dataclass's fields as `name=value`, omitting those that have their defaults."""

    def show(value: object) -> str:
        if isinstance(value, enum.Enum):
            return value.name.lower()
        return f"({format_fields(value)})" if dataclasses.is_dataclass(value) else str(value)

    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    # Comparing with `==` would make None equal to numpy's float64.
    return ", ".join(
        f"{field.name}={show(value)}" for field, value in values if repr(value) != repr(field.default)
    )
