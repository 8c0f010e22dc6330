"""The base of the CPU and CUDA execution providers."""

import abc
from collections.abc import Container, Sequence
from typing import Any

import onnx_ir as ir

from gpurt import ops
from gpurt.ep.provider import Ep
from gpurt.ep.views import GraphSupportInfo, GraphView, NodeView
from gpurt.graph import describe_node
from gpurt.graph.nodes import is_constant
from gpurt.ops.functions import implements
from gpurt.plan.plan import Plan
from gpurt.prims import Node
from gpurt.runtime.backend import Executable
from gpurt.runtime.runner import GraphRunner


class BuiltInEp(Ep, abc.ABC):
    """An execution provider that claims the operators that gpurt implements, and runs them as plans."""

    name: str
    runs_host_operators = False

    def get_capability(self, graph: GraphView, support: GraphSupportInfo) -> None:
        redefined = graph.group.redefined
        for node in graph.nodes:
            if support.add_single_node(node) or node.onnx in redefined:
                continue
            if reason := self._why_not(node) or self._why_not_inside(node, redefined):
                support.decline(node, reason)
            else:
                support.add_nodes([node], drop_constant_initializers=True)

    def compile(self, graphs: Sequence[GraphView]) -> list[Any]:
        return [GraphRunner.of(graph.group, self, graph.context.memory) for graph in graphs]

    def compiles_kernels(self) -> bool:
        return True

    def _why_not(self, node: NodeView) -> str | None:
        """Returns why this provider cannot run the node, or None if it can."""
        if not implements(node.domain, node.op_type, node.opset):
            return "it has no such operator"
        operator = ops.find(node.domain, node.op_type, node.opset)
        if operator is not None and operator.host_only and not self.runs_host_operators:
            return "it runs only on the host"
        return self.declines(node)

    def _why_not_inside(self, node: NodeView, redefined: Container[ir.Node]) -> str | None:
        """Returns why it cannot run a node of the node's subgraphs, which must share its provider."""
        for inner in node.nested_nodes:
            if inner.onnx in redefined:
                return f"the {describe_node(inner.onnx)} is custom, and those run only in the main graph"
            if not is_constant(inner.onnx) and (reason := self._why_not(inner)):
                return f"of the {describe_node(inner.onnx)} inside it, {reason}"
        return None

    def declines(self, node: NodeView) -> str | None:
        """Returns why the backend leaves a node of a known operator to another provider, or None."""
        return None

    @abc.abstractmethod
    def declines_fused(self, node: Node) -> str | None: ...

    @abc.abstractmethod
    def prepare(self, plan: Plan) -> Executable: ...
