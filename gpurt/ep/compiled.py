"""What passes between the runtime and a provider when a compiled model is written or loaded."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir

from gpurt.graph.weightless_sources import EpContextFiles

Bytes: TypeAlias = bytes | bytearray | memoryview

COMPATIBILITY_KEY = "ep_compatibility_info."  # in a model's metadata, before the provider's name
STORED_CONTEXT = "gpurt.stored_context"  # in the `meta` of an EPContext node


def is_ep_context(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", "EPContext")


class OrtCompiledModelCompatibility(enum.IntEnum):
    EP_NOT_APPLICABLE = 0
    EP_SUPPORTED_OPTIMAL = 1
    EP_SUPPORTED_PREFER_RECOMPILATION = 2
    EP_UNSUPPORTED = 3


class Verdict(NamedTuple):
    """Whether a compiled model can run on a device, and why."""

    compatibility: OrtCompiledModelCompatibility
    reason: str = ""


class CallbackSupport(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True)
class EpContext:
    """One compiled group, as a provider saves it. The runtime makes the node and stores the payload."""

    # The payload, whole or in pieces. None if that of another node holds this group's code too.
    payload: Bytes | Sequence[Bytes] | None
    # Any of partition_name, ep_sdk_version, hardware_architecture, notes and max_size.
    attributes: Mapping[str, str | int] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredContext:
    """An EPContext node of a model that is being loaded."""

    attributes: Mapping[str, Any]
    label: str  # names the payload in a message
    read: Callable[[], memoryview]  # from the node, its file or the read callback
    surroundings: EpContextFiles  # where the weights of a weightless payload are


@dataclass(frozen=True)
class Restored:
    """The ONNX subgraph that replaces an EPContext node."""

    subgraph: ir.Model
    cache: Any = None  # for the provider, in `EpInfo.restored`
    stale: str | None = None  # why the provider has to compile after all
