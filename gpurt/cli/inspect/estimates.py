"""Estimates the time of each step of a run, by the roofline model and a fixed cost for each step."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gpurt
from gpurt.cli.inspect.details import cost_of
from gpurt.cli.peaks import gpu_of
from gpurt.cli.terminal import CUDA
from gpurt.roofline import DevicePeaks, StepCost, StepFamily

# Round figures, which only have to rank the costs. They are fixed so that a report is the same anywhere.
TYPICAL_CPU = DevicePeaks("a typical CPU", 20e9, {"float32": 200e9, "float64": 100e9})
STEP_SECONDS = 2e-6  # to start a kernel in a CUDA graph, or a numpy call
HOST_WAIT_SECONDS = 30e-6  # to wait for the GPU, check guards and launch again
HOST_BYTES_PER_SECOND = 6e9  # between numpy arrays and the GPU, as `run()` was timed on an H100


HOST_READ = "the host reads a result"  # the step of a graph break that is no loop or other host task
_END_OF_NAME = re.compile(r"<<<|[(\[]|  #")  # in a step's line of `explain()`


class EstimatedStep(NamedTuple):
    number: int  # as `--steps` and `--kernel` count
    provider: str
    name: str  # of the kernel or the numpy call
    origins: tuple[str, ...]
    cost: StepCost
    seconds: float


class ProviderMemory(NamedTuple):
    weight_bytes: int
    intermediate_bytes: int  # of the plan that needs most
    boundary_bytes: int  # the inputs and outputs of all its plans


@dataclass(frozen=True)
class RunEstimate:
    """One run of a session, with an estimated time for each step."""

    session: gpurt.InferenceSession
    groups: Sequence[gpurt.OrtEpAssignedSubgraph]
    steps: Sequence[EstimatedStep]
    notes: Sequence[Any]  # sentences, each with a `kind`
    memory: Mapping[str, ProviderMemory]
    weights: Sequence[tuple[str, int, int]]  # the type, elements and bytes, as the model stores them
    feeds: Mapping[str, Any]
    input_bytes: Mapping[str, int]
    output_bytes: Mapping[str, int]
    gpu: DevicePeaks | None  # None if the session has no CUDA provider
    is_dry_run: bool
    is_compiled: bool

    @property
    def nodes(self) -> list[gpurt.OrtEpAssignedNode]:
        return [node for group in self.groups for node in group.nodes]

    @property
    def named_sizes(self) -> dict[Any, int]:
        """The value of each named size in the feeds."""
        shapes = ((x.shape, getattr(self.feeds.get(x.name), "shape", ())) for x in self.session.get_inputs())
        pairs = (pair for declared, given in shapes for pair in zip(declared, given, strict=False))
        return {name: size for name, size in pairs if isinstance(name, str)}

    @property
    def gpu_steps(self) -> list[EstimatedStep]:
        return [step for step in self.steps if step.provider == CUDA]

    @property
    def transfer_bytes(self) -> int:
        """The bytes of inputs and outputs that `run()` copies to and from the GPU."""
        total = sum(self.input_bytes.values()) + sum(self.output_bytes.values())
        return min(total, self.memory[CUDA].boundary_bytes) if CUDA in self.memory else 0

    @property
    def seconds(self) -> float:
        return total_seconds(self.steps) + self.transfer_bytes / HOST_BYTES_PER_SECOND


def total_seconds(steps: Iterable[EstimatedStep]) -> float:
    return sum(step.seconds for step in steps)


def estimate_run(
    session: gpurt.InferenceSession,
    feeds: Mapping[str, Any],
    outputs: Sequence[Any],
    virtual: gpurt.OrtEpDevice | None,
) -> RunEstimate:
    """Estimates the run that the session has made. `virtual` is the device of a dry run."""
    explanation = session.explain()
    gpu = gpurt.get_gpu_peaks(virtual or gpu_of(session)) if CUDA in session.get_providers() else None
    steps, number, distinct = [], 0, dict[object, Any]()
    for plan in explanation.plans:
        # A loop's body has several plans if its sizes change, and counts once.
        key = plan.provider, plan.graph_break, *(getattr(line, "origins", line) for line in plan.steps)
        if distinct.setdefault(key, plan) is plan:
            steps += _estimate_plan(plan, number + 1, gpu if plan.provider == CUDA else None)
        number += len(plan.steps)
    plans = list(distinct.values())
    names = (each.name for each in session.get_outputs())
    return RunEstimate(
        session=session,
        groups=explanation.groups,
        steps=steps,
        notes=list(dict.fromkeys(note for plan in plans for note in plan.notes)),
        memory=_memory_by_provider(plans),
        weights=explanation.weights,
        feeds=feeds,
        input_bytes={name: _bytes_of(value) for name, value in feeds.items()},
        output_bytes={name: _bytes_of(value) for name, value in zip(names, outputs, strict=False)},
        gpu=gpu,
        is_dry_run=virtual is not None,
        is_compiled=explanation.is_compiled,
    )


def _estimate_plan(plan: Any, first_number: int, gpu: DevicePeaks | None) -> list[EstimatedStep]:
    """Estimates a plan's steps. A graph break before the plan counts as one, unless a step shows it."""

    def estimate(number: int, name: str, origins: tuple[str, ...], cost: StepCost) -> EstimatedStep:
        is_wait = cost.family == StepFamily.GRAPH_BREAK and gpu is not None
        seconds = (HOST_WAIT_SECONDS if is_wait else STEP_SECONDS) + (gpu or TYPICAL_CPU).least_seconds(cost)
        return EstimatedStep(number, plan.provider, name, origins, cost, seconds)

    steps = [
        estimate(number, _END_OF_NAME.split(line)[0], getattr(line, "origins", (line,)), cost_of(line))
        for number, line in enumerate(plan.steps, first_number)
    ]
    if plan.graph_break and all(step.cost.family != StepFamily.GRAPH_BREAK for step in steps):
        wait = StepCost(StepFamily.GRAPH_BREAK)
        steps.insert(0, estimate(first_number, HOST_READ, (plan.graph_break,), wait))
    return steps


def _memory_by_provider(plans: Iterable[Any]) -> dict[str, ProviderMemory]:
    by_provider: dict[str, list[Any]] = {}
    for plan in plans:
        if plan.steps and (memory := getattr(plan.steps[0], "memory", None)):
            by_provider.setdefault(plan.provider, []).append(memory)
    return {
        provider: ProviderMemory(
            sum({key: nbytes for each in memories for key, nbytes in each.weights.items()}.values()),
            max(each.intermediates for each in memories),
            sum(each.boundary for each in memories),
        )
        for provider, memories in by_provider.items()
    }


def _bytes_of(value: Any) -> int:
    return sum(map(_bytes_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
