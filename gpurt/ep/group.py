"""A group of nodes, and the callable that a provider compiles it into."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

import onnx_ir as ir

from gpurt.dtypes import NDArray
from gpurt.ep.arrays import Array, OutputTarget
from gpurt.ep.custom_schemas import OperatorDefinition
from gpurt.graph import PreparedGraph, scopes
from gpurt.plan.plan import KernelChoice
from gpurt.prims.notes import Note
from gpurt.trace import OperatorCall


@dataclass(frozen=True, eq=False)
class NodeGroup:
    """Nodes in order, with the values that cross their boundary. An output may be an input or a constant."""

    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    constants: Mapping[ir.Value, NDArray]
    opsets: Mapping[str, int]
    redefined: Mapping[ir.Node, OperatorDefinition]  # the nodes that a custom schema defines
    custom_calls: Mapping[ir.Node, OperatorCall] = field(default_factory=dict)  # of the custom kernels

    @classmethod
    def of_model(cls, model: PreparedGraph) -> "NodeGroup":
        graph = model.onnx.graph
        inputs = tuple(value for value in graph.inputs if value not in model.constants)
        return cls(model.nodes, inputs, tuple(graph.outputs), model.constants, model.onnx.opset_imports, {})

    def operands(self, *, with_constants: bool) -> list[ir.Value]:
        """Returns the values that the nodes read from outside the group, in the order of first use."""
        made = {value for node in self.nodes for value in node.outputs}
        reads = (value for value in dict.fromkeys(_operands(self.nodes)) if value not in made)
        return [value for value in reads if with_constants or value not in self.constants]

    def results(self) -> list[ir.Value]:
        """Returns the outputs that the nodes compute, without inputs or constants that pass through."""
        nodes = set(self.nodes)
        return [value for value in self.outputs if value.producer() in nodes]

    def split(self, parts: Sequence[Collection[ir.Node]]) -> list["NodeGroup"]:
        """Returns a group for each part, to be run in order. No part may depend on a later one."""
        made = {value for node in self.nodes for value in node.outputs}
        passed_through = [value for value in self.outputs if value not in made]
        needed_later = set(self.outputs)
        position = {node: index for index, node in enumerate(self.nodes)}
        groups: list[NodeGroup] = []
        for part in reversed(parts):
            nodes = tuple(sorted(part, key=position.__getitem__))
            results = dict.fromkeys(value for node in nodes for value in node.outputs)
            reads = dict.fromkeys([*_operands(nodes), *passed_through])
            inputs = tuple(value for value in reads if value not in results and value not in self.constants)
            outputs = (*(value for value in results if value in needed_later), *passed_through)
            groups.append(replace(self, nodes=nodes, inputs=inputs, outputs=outputs))
            needed_later.update(inputs)
            passed_through = []
        return groups[::-1]


def _operands(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in scopes.operands(node)]


@dataclass(frozen=True)
class PlanReport:
    """One plan, as `explain()` shows it."""

    provider: str
    guards: tuple[str, ...]  # what the plan assumes
    steps: tuple[str, ...]  # its numpy calls, or its kernels
    notes: tuple[Note, ...]  # the fusions that were declined, and why
    choices: tuple[KernelChoice, ...] = ()  # one for each distinct problem
    graph_break: str = ""  # the node for which the host has to wait for the plans before this one


@runtime_checkable
class CompiledGroup(Protocol):
    """A compiled group. Any number of threads may call it at once."""

    def __call__(self, inputs: Sequence[Array], targets: Sequence[OutputTarget]) -> list[Array | None]:
        """Returns each output in its target, with all device work finished. Arrays may be anywhere."""

    def reports(self) -> list[PlanReport]:
        """Describes the plans that it holds, for `explain()`."""
