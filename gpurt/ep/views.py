"""Read-only views of a model for providers. Each is valid only during the call that receives it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx_ir as ir

from gpurt import dtypes
from gpurt.dtypes import DType, NDArray
from gpurt.ep.arrays import MemorySpace, read_only
from gpurt.ep.compiled import STORED_CONTEXT, StoredContext
from gpurt.ep.group import NodeGroup
from gpurt.ep.resources import ComputeContext
from gpurt.graph import attribute_values, declared_shape, scopes


@dataclass(frozen=True)
class ValueInfo:
    """A tensor of the graph. It is plain data, and may be kept."""

    name: str
    dtype: DType | None = field(compare=False)  # None if it is unknown, or not a tensor
    shape: tuple[int | str | None, ...] | None = field(compare=False)
    constant: NDArray | None = field(compare=False, repr=False)  # read-only

    @classmethod
    def of(cls, value: ir.Value, constants: Mapping[ir.Value, NDArray]) -> ValueInfo:
        constant = constants.get(value)
        if constant is not None:
            return cls(value.name or "", constant.dtype, constant.shape, read_only(constant))
        return cls(value.name or "", element_type(value), declared_shape(value), None)

    @classmethod
    def of_each(
        cls, values: Iterable[ir.Value | None], constants: Mapping[ir.Value, NDArray]
    ) -> list[ValueInfo | None]:
        """Describes a node's inputs or outputs, with None for an omitted one."""
        return [cls.of(value, constants) if value is not None and value.name else None for value in values]


def element_type(value: ir.Value) -> DType | None:
    return dtypes.from_onnx(value.dtype) if isinstance(value.type, ir.TensorType) and value.dtype else None


class ViewLifetime:
    """Gives views access to their group, until the plugin hook that received them returns."""

    def __init__(self, group: NodeGroup, hook: str) -> None:
        self._group: NodeGroup | None = group
        self._hook = hook

    @property
    def group(self) -> NodeGroup:
        if self._group is None:
            raise RuntimeError(f"this view was valid only during {self._hook}; copy what you need there")
        return self._group

    @classmethod
    @contextmanager
    def during(cls, group: NodeGroup, hook: str) -> Iterator[ViewLifetime]:
        """Yields a lifetime that ends with the `with` block."""
        lifetime = cls(group, hook)
        try:
            yield lifetime
        finally:
            lifetime._group = None


class NodeView:
    def __init__(
        self, node: ir.Node, lifetime: ViewLifetime, defaults: Mapping[str, Any] | None = None
    ) -> None:
        self._node, self._lifetime, self._defaults = node, lifetime, defaults or {}

    @property
    def onnx(self) -> ir.Node:
        """The node as onnx-ir has it. It must not be changed."""
        _ = self._lifetime.group
        return self._node

    @property
    def name(self) -> str:
        return self.onnx.name or ""

    @property
    def domain(self) -> str:
        return self.onnx.domain

    @property
    def op_type(self) -> str:
        return self.onnx.op_type

    @property
    def opset(self) -> int:
        """The version of its domain that the model imports."""
        return self._lifetime.group.opsets.get(self._node.domain, 0)

    @property
    def attributes(self) -> dict[str, Any]:
        return {**self._defaults, **attribute_values(self.onnx)}

    @property
    def inputs(self) -> list[ValueInfo | None]:
        """The node's inputs, with None for an omitted one."""
        return ValueInfo.of_each(self._node.inputs, self._lifetime.group.constants)

    @property
    def outputs(self) -> list[ValueInfo | None]:
        return ValueInfo.of_each(self._node.outputs, self._lifetime.group.constants)

    @property
    def producers(self) -> list[NodeView | None]:
        """For each input, the node that makes it, which an earlier provider may have claimed."""
        constants = self._lifetime.group.constants
        nodes = [
            None if value is None or value in constants else value.producer() for value in self._node.inputs
        ]
        return [None if node is None else NodeView(node, self._lifetime) for node in nodes]

    @property
    def consumers(self) -> list[NodeView]:
        return [NodeView(node, self._lifetime) for node in self.onnx.successors()]

    @property
    def nested_nodes(self) -> list[NodeView]:
        """The nodes of its subgraphs, at any depth."""
        return [NodeView(node, self._lifetime) for node in scopes.nested_nodes(self.onnx)]

    def read_payload(self) -> memoryview:
        """An EPContext node's payload, from the node itself, its file or the read callback."""
        stored: StoredContext = self.onnx.meta[STORED_CONTEXT]
        return stored.read()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeView) and other._node is self._node

    def __hash__(self) -> int:
        return hash(self._node)

    def __repr__(self) -> str:
        return f"NodeView({self._node.op_type} {self._node.name!r})"


class SessionResources(ComputeContext, Protocol):
    memory: MemorySpace


class GraphView:
    """Nodes in topological order: the unclaimed ones for `get_capability`, one group for `compile`."""

    def __init__(
        self,
        lifetime: ViewLifetime,
        nodes: Sequence[ir.Node],
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        context: SessionResources,
    ) -> None:
        self._lifetime, self._nodes, self._inputs, self._outputs = lifetime, nodes, inputs, outputs
        self.context = context  # lasts as long as the session

    @property
    def group(self) -> NodeGroup:
        """The underlying onnx-ir nodes and values. They must not be changed."""
        return self._lifetime.group

    @property
    def nodes(self) -> list[NodeView]:
        _ = self.group
        return [NodeView(node, self._lifetime) for node in self._nodes]

    @property
    def inputs(self) -> list[ValueInfo]:
        """The inputs that `compute` receives, in order."""
        constants = self.group.constants
        return [ValueInfo.of(value, constants) for value in self._inputs]

    @property
    def outputs(self) -> list[ValueInfo]:
        """The outputs that `compute` returns, in order."""
        constants = self.group.constants
        return [ValueInfo.of(value, constants) for value in self._outputs]


class GraphSupportInfo(Protocol):
    """How `get_capability` claims nodes."""

    def add_single_node(self, node: NodeView) -> bool:
        """Claims the node for one of this provider's kernels, if one takes it."""

    def add_nodes_to_fuse(
        self, nodes: Iterable[NodeView], *, drop_constant_initializers: bool = False
    ) -> None:
        """Claims the nodes as one group for `compile`. Dropped constants are not among its inputs."""

    def add_nodes(self, nodes: Iterable[NodeView], *, drop_constant_initializers: bool = False) -> None:
        """Claims the nodes for `compile`, and lets the runtime gather them into as few groups as it can."""

    def decline(self, node: NodeView, reason: str) -> None:
        """Gives `explain()` the reason why a node is left to later providers."""
