"""Describes a lowered plan for `explain()`: its steps, and the memory that they use."""

from collections.abc import Iterable, Sequence

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.runtime.layout import BufferLayout
from gpurt.backends.cuda.steps import Step, WeightBuffer
from gpurt.plan.plan import PlanMemory, StepLine, boundary_bytes


def plan_memory(builder: StepBuilder, layout: BufferLayout, buffers: Iterable[WeightBuffer]) -> PlanMemory:
    weights = {each.constant.key: dims.traced_value(each.nbytes) for each in buffers}
    return PlanMemory(weights, layout.arena_bytes, boundary_bytes(builder.plan))


def describe_steps(steps: Sequence[Step], memory: PlanMemory) -> list[StepLine]:
    lines = [step.describe() for step in steps]
    for line in lines:
        line.memory = memory
    return lines
