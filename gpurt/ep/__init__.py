"""The execution provider (EP) plugin interface. `gpurt.plugins` exports its public names."""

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
from gpurt.ep.group import CompiledGroup, Group, PlanReport

__all__ = [
    "HOST", "Array", "CompiledGroup", "DeviceArray", "DeviceMemory", "Group", "Memory",
    "PlanReport", "Target", "copy", "deliver", "span_of", "to_host",
]  # fmt: skip
