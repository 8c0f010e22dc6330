"""Indexes a model's main graph by tensor name, and cuts pieces out of it that run on their own."""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from gpurt import dtypes
from gpurt.cli.terminal import CommandError

Values: TypeAlias = dict[str, Any]

RANDOM_OPERATORS = {
    *("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")
}


@dataclass(frozen=True)
class Piece:
    """The nodes that compute some tensors from others."""

    nodes: tuple[int, ...]  # positions in `ModelGraph.nodes`, with those that only prepare weights
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class ModelGraph:
    """A model's nodes in execution order. External weights stay on disk."""

    def __init__(self, model: onnx.ModelProto, fed: Iterable[str]) -> None:
        """`fed` names the inputs that get values. What depends on none of them counts as constant."""
        self.model, graph = model, model.graph
        self.nodes = [graph.node[index] for index in topological_order(graph)]
        self.operands = [names_read_by(node) for node in self.nodes]
        self.outputs = [each.name for each in graph.output]
        self.weights = {each.name: each for each in graph.initializer}
        self.producers = {name: at for at, node in enumerate(self.nodes) for name in node.output if name}
        self.readers = defaultdict[str, list[int]](list)
        self.activations = set(fed)
        self.computing: list[int] = []  # the nodes that are not constant
        for at, node in enumerate(self.nodes):
            for name in self.operands[at]:
                self.readers[name].append(at)
            if node.op_type in RANDOM_OPERATORS or not self.activations.isdisjoint(self.operands[at]):
                self.computing.append(at)
                self.activations.update(filter(None, node.output))
        self._declared = {each.name: each for each in (*graph.value_info, *graph.output, *graph.input)}
        self._input_names = {each.name for each in graph.input}

    def producer(self, name: str) -> onnx.NodeProto | None:
        return self.nodes[self.producers[name]] if name in self.producers else None

    def results(self, at: int) -> list[str]:
        """Returns the outputs of a node that something uses."""
        return [name for name in self.nodes[at].output if self.readers[name] or name in self.outputs]

    def piece(self, outputs: Collection[str], known: Container[str]) -> Piece:
        """Returns what computes `outputs`, going back no further than the `known` tensors."""
        nodes, inputs = set[int](), dict[str, None]()
        pending = [self.producers[name] for name in outputs if name in self.producers]
        inputs |= {name: None for name in outputs if name not in self.producers and name in known}
        while pending:
            if (at := pending.pop()) not in nodes:
                nodes.add(at)
                for name in self.operands[at]:
                    if name in known and name not in outputs:
                        inputs[name] = None
                    elif name in self.producers:
                        pending.append(self.producers[name])
        return Piece(tuple(sorted(nodes)), tuple(inputs), tuple(outputs))

    def extract(self, piece: Piece, values: Mapping[str, Any]) -> onnx.ModelProto:
        """Returns the piece as a model, whose inputs have the types of `values`."""
        source = self.model
        model = onnx.ModelProto(
            ir_version=max(source.ir_version, 4),  # before that, every weight had to be an input
            opset_import=source.opset_import,
            functions=source.functions,
        )
        graph = model.graph
        graph.name = source.graph.name or "piece"
        graph.node.extend(self.nodes[at] for at in piece.nodes)
        for node in graph.node:
            node.output[:] = [f"{name}/unused" if name in piece.inputs else name for name in node.output]
        used = dict.fromkeys([*(name for at in piece.nodes for name in self.operands[at]), *piece.outputs])
        constants = [name for name in used if name not in piece.inputs and name not in self.producers]
        graph.initializer.extend(self.weights[name] for name in constants if name in self.weights)
        sparse = [each for each in source.graph.sparse_initializer if each.values.name in constants]
        graph.sparse_initializer.extend(sparse)
        absent = [name for name in constants if name in self._input_names and name not in self.weights]
        graph.input.extend(
            self._declared[name] if name in self._input_names else declaration(name, values[name])
            for name in (*piece.inputs, *absent)  # only an optional input can be absent
        )
        graph.output.extend(
            self._declared[name] if name in self.outputs else onnx.ValueInfoProto(name=name)
            for name in piece.outputs
        )
        return model


def declaration(name: str, value: Any) -> onnx.ValueInfoProto:
    """Declares a tensor or a sequence with the type of `value`."""
    if isinstance(value, list):
        dtype = value[0].dtype if value else dtypes.FLOAT32
        return helper.make_tensor_sequence_value_info(name, dtypes.to_onnx(dtype), None)
    array = np.asarray(value)
    return helper.make_tensor_value_info(name, dtypes.to_onnx(array.dtype), array.shape)


def describe(node: onnx.NodeProto) -> str:
    """Returns a node's operator and name, for a report."""
    return f"{node.op_type} {node.name!r}" if node.name else f"{node.op_type} that makes {node.output[0]!r}"


def topological_order(graph: onnx.GraphProto) -> list[int]:
    """Returns the nodes' indices in execution order. A graph that is in order keeps it."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    sorter = graphlib.TopologicalSorter[int]()
    for index, node in enumerate(graph.node):
        sorter.add(index, *(producers[name] for name in names_read_by(node) if name in producers))
    try:
        sorter.prepare()
    except graphlib.CycleError as cycle:
        raise CommandError(
            f"the {describe(graph.node[cycle.args[1][0]])} depends on its own result"
        ) from None
    ready, order = list[int](), list[int]()
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def names_read_by(node: onnx.NodeProto) -> list[str]:
    """Returns a node's inputs, and the outer tensors that its subgraphs read."""
    names = list(filter(None, node.input))
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [*(name for inner in graph.node for name in names_read_by(inner))]
        names += (name for name in (*read, *(each.name for each in graph.output)) if name not in own)
    return list(dict.fromkeys(names))
