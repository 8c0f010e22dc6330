"""The execution provider (EP) plugin interface. `gpurt.plugins` exports its public names."""

from gpurt.ep.arrays import (
    HOST,
    Array,
    DeviceArray,
    DeviceMemory,
    MemorySpace,
    OutputTarget,
    copy,
    copy_to,
    span_of,
    to_host,
)
from gpurt.ep.group import CompiledGroup, NodeGroup, PlanReport

__all__ = [
    "HOST", "Array", "CompiledGroup", "DeviceArray", "DeviceMemory", "MemorySpace", "NodeGroup",
    "OutputTarget", "PlanReport", "copy", "copy_to", "span_of", "to_host",
]  # fmt: skip
