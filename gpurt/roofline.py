"""The roofline model: a step takes at least as long as its memory traffic, and as its arithmetic."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class StepFamily(enum.StrEnum):
    """The kinds of work that reports add up. A fused step belongs to the first that it holds."""

    ATTENTION = "attention"
    CONVOLUTION = "convolution"
    GEMM = "GEMM"
    GEMV = "GEMV"
    RECURRENT = "recurrent"
    NORM = "norm"
    SOFTMAX = "softmax"
    POOL = "pool"
    REDUCTION = "reduction"
    SORT = "sort"
    INDEXING = "gather/scatter"
    CONCAT = "concat"
    OTHER = "other"
    ELEMENTWISE = "elementwise"
    VIEW = "view"
    COPY = "layout copy"
    GRAPH_BREAK = "graph break"


class StepCost(NamedTuple):
    """The least work that a step must do. `gpurt.plan.cost` says how it is counted."""

    family: str = StepFamily.OTHER
    bytes: int = 0  # read and written
    weight_bytes: int = 0  # the part of those that comes from constants
    flops: int = 0
    arithmetic: str = ""  # the operands' dtype, or "tf32"; empty with no FLOPs


@dataclass(frozen=True)
class DevicePeaks:
    """A device's memory bandwidth, and its arithmetic rate for each `StepCost.arithmetic`."""

    name: str
    bytes_per_second: float
    flops_per_second: Mapping[str, float]  # a type that is not listed runs at float32's rate

    def memory_seconds(self, cost: StepCost) -> float:
        return cost.bytes / self.bytes_per_second

    def arithmetic_seconds(self, cost: StepCost) -> float:
        return cost.flops / self.flops_per_second.get(cost.arithmetic, self.flops_per_second["float32"])

    def least_seconds(self, cost: StepCost) -> float:
        return max(self.memory_seconds(cost), self.arithmetic_seconds(cost))
