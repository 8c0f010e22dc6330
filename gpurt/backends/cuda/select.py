"""Kernel selection: takes the autotuner's best candidate if there is one, and otherwise the heuristic's."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelCandidate, KernelFamily, KernelProblem, ProblemT
from gpurt.plan.plan import KernelChoice
from gpurt.prims import Node

_NUMBER_FIELD = re.compile(r"(\w+)=(\d{1,18})\b")


@dataclass(frozen=True, eq=False)
class Selection:
    """One kernel choice for a node, with all that is needed to emit another candidate instead."""

    family: KernelFamily[Any]
    problem: KernelProblem
    operation: Any
    node: Node | None  # None for the copy of an output
    chosen: KernelCandidate

    @functools.cached_property
    def key(self) -> str:
        return tuning_key(self.family, self.problem)

    def emit_in_fork(self, builder: StepBuilder, candidate: KernelCandidate) -> StepBuilder:
        """Returns a fork of the builder that holds only this candidate's steps."""
        with builder.isolated() as fork:
            candidate.emit(self.problem, self.operation, fork)
        return fork

    def report(self, target: CudaTarget) -> KernelChoice:
        """Describes the choice, the timings and the rejected variants, for `explain()`."""
        result = target.tuned.get(self.key)
        return KernelChoice(
            problem=self.key,
            chosen=str(self.chosen),
            candidates=tuple(map(str, self.family.candidates(self.problem, target))),
            microseconds=dict(result.microseconds) if result else {},
            rejected=dict(result.rejected) if result else {},
            declined=self.family.declined(self.problem, target),
        )


def select(builder: StepBuilder, family: KernelFamily[ProblemT], problem: ProblemT, operation: Any) -> None:
    """Selects the best kernel candidate and emits it. A compiled model prefers those that it holds."""
    candidates = builder.memoized(
        (family, problem), lambda: ranked_candidates(family, problem, builder.target)
    )
    # Another configuration of the best variant is likelier to be fast than the next variant.
    variants = [candidate.variant for candidate in candidates]
    for candidate in sorted(candidates, key=lambda each: variants.index(each.variant)):
        if builder.emit_if_precompiled(functools.partial(candidate.emit, problem, operation)):
            break
    else:
        candidate = candidates[0]
        candidate.emit(problem, operation, builder)
    selection = Selection(family, problem, operation, builder.node, candidate)
    builder.selections.append(selection)
    if family.is_tuned:
        report = builder.memoized((problem, candidate), lambda: selection.report(builder.target))
        builder.source.choice = replace(report)  # a copy, because plans count choices by identity


def selections_of(builder: StepBuilder) -> list[Selection]:
    return [each for each in builder.selections if isinstance(each, Selection)]


def ranked_candidates(
    family: KernelFamily[ProblemT], problem: ProblemT, target: CudaTarget
) -> list[KernelCandidate]:
    """Returns the candidates that tuning has not rejected: the tuned choice, then in heuristic order."""
    candidates = family.candidates(problem, target)
    result = target.tuned.get(tuning_key(family, problem))
    if result is None:
        return candidates
    kept = [each for each in candidates if str(each) not in result.rejected] or [family.general(candidates)]
    return sorted(kept, key=lambda each: str(each) != result.winner)


def tuned_buckets(
    family: KernelFamily[ProblemT], problem: ProblemT, target: CudaTarget
) -> Iterator[ProblemT]:
    """Yields the same problem at each size for which the target has a tuning result."""
    for key in (key for key in target.tuned if key.startswith(f"{family.name}(")):
        numbers = {name: int(value) for name, value in _NUMBER_FIELD.findall(key) if name in problem.sizes}
        defaults = {each.name: each.default for each in fields(problem) if each.name in problem.sizes}
        sizes: dict[str, Any] = defaults | numbers
        if tuning_key(family, other := replace(problem, **sizes)) == key:
            yield other


def tuning_key(family: KernelFamily[ProblemT], problem: ProblemT) -> str:
    return f"{family.name}({problem})"
