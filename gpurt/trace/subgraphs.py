"""Graphs of operator calls, and the subgraphs that control-flow operators trace or run."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from gpurt import dtypes
from gpurt.graph import declared_shape
from gpurt.prims import Tensor
from gpurt.prims.host_tasks import DeclaredType, GraphBody, run_on_host
from gpurt.prims.tape import GraphBreak
from gpurt.trace.calls import CallInterpreter, Constants, OperatorCall


@dataclass(frozen=True, eq=False)
class TraceableGraph:
    """Operator calls in topological order. An output may also be an input or a constant."""

    calls: tuple[OperatorCall, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    constants: Constants

    @classmethod
    def of(cls, body: GraphBody) -> TraceableGraph:
        """Returns a body as a graph whose inputs are its arguments and then its captures."""
        if isinstance(body, Subgraph):
            return body.closed()
        inputs = tuple(ir.Value(name=f"argument {index}") for index in range(body.input_count))
        outputs = tuple(ir.Value(name=f"result {index}") for index in range(body.output_count))
        return cls((OperatorCall("its step", body, inputs, outputs, {}),), inputs, outputs, {})


class Subgraph(GraphBody):
    """A graph attribute or a function body, with the tensors that its outer values have in one trace."""

    def __init__(self, graph: TraceableGraph, outer: Mapping[ir.Value, Tensor]) -> None:
        self.input_count, self.output_count = len(graph.inputs), len(graph.outputs)
        self.input_names = [value.name or "" for value in graph.inputs]
        self.output_names = [value.name or "" for value in graph.outputs]
        self._graph = graph
        self._variables = {value: tensor for value, tensor in outer.items() if tensor.constant is None}
        constants = {value: tensor for value, tensor in outer.items() if tensor.constant is not None}
        self._constants: Constants = ChainMap(constants, graph.constants)  # type: ignore[arg-type]

    @property
    def captures(self) -> tuple[Tensor, ...]:
        return tuple(self._variables.values())

    def with_captures(self, captures: Sequence[Tensor]) -> Subgraph:
        graph = replace(self._graph, constants=self._constants)
        return Subgraph(graph, dict(zip(self._variables, captures, strict=True)))

    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        """Inlines the subgraph into the current trace or, if it has a graph break, runs it as a task."""
        graph, operands = self.closed(), (*arguments, *self.captures)
        interpreter = CallInterpreter(dict(zip(graph.inputs, operands, strict=True)), graph.constants)
        try:
            for call in graph.calls:
                interpreter.run(call)
        except GraphBreak:
            return run_on_host(lambda host, *arrays: host.run(self, arrays), operands)
        return tuple(interpreter[value] for value in graph.outputs)

    def closed(self) -> TraceableGraph:
        """Returns the graph with its captured outer values as extra inputs."""
        graph = self._graph
        return TraceableGraph(graph.calls, (*graph.inputs, *self._variables), graph.outputs, self._constants)

    def declared_input(self, index: int) -> DeclaredType:
        return _declared(self._graph.inputs[index])

    def declared_output(self, index: int) -> DeclaredType:
        return _declared(self._graph.outputs[index])


def _declared(value: ir.Value) -> DeclaredType:
    """Returns the dtype and the shape that the model declares for a value."""
    shape = declared_shape(value)
    return (
        dtypes.from_onnx(value.dtype) if value.dtype else None,
        None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape),
    )
