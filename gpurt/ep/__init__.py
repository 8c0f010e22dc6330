"""What an execution provider sees: arrays and their memories, groups of nodes, and compiled groups."""

from gpurt.ep.arrays import (
    HOST,
    Array,
    DeviceArray,
    DeviceMemory,
    Memory,
    Target,
    copy,
    deliver,
    span_of,
    to_host,
)
from gpurt.ep.group import Compute, Group, PlanReport

__all__ = [
    "HOST", "Array", "Compute", "DeviceArray", "DeviceMemory", "Group", "Memory",
    "PlanReport", "Target", "copy", "deliver", "span_of", "to_host",
]  # fmt: skip
