"""Binds each node to its operator function, at load time, which is when bad attributes are refused."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from gpurt import dims, dtypes, errors, ops
from gpurt.dtypes import DType, NDArray
from gpurt.graph import attribute_values, describe_node, functions, inference, scopes, weights
from gpurt.graph.model import constant_value
from gpurt.graph.nodes import is_constant
from gpurt.ops.functions import function_schema
from gpurt.ops.registry import versions
from gpurt.prims import Tensor
from gpurt.prims.tape import literal_from_array
from gpurt.trace.calls import OperatorCall, needed_calls
from gpurt.trace.segment_loops import SegmentLoop
from gpurt.trace.subgraphs import Subgraph, TraceableGraph

_Types = tuple[tuple[DType, tuple[int | None, ...]] | None, ...]


def bind(node: ir.Node, opsets: Mapping[str, int]) -> OperatorCall:
    """Looks up and checks a node's operator, and returns the call that traces it."""
    label = describe_node(node)
    outputs = tuple(value if value.name else None for value in node.outputs)
    try:
        operator = _find_operator(node, opsets)
        if isinstance(operator, ops.Operator):
            return _bind_operator(label, node, outputs, operator, opsets)
        function = _FunctionBody(node, operator, opsets)
    except (errors.Fail, errors.InvalidGraph, errors.NotImplemented) as error:
        raise type(error)(f"{label}: {error}") from None
    return OperatorCall(label, function, tuple(scopes.operands(node)), tuple(filter(None, outputs)), {})


def unknown_attributes(node: ir.Node, opsets: Mapping[str, int]) -> list[str]:
    """Returns the node's attributes that its operator ignores, so that the session can warn."""
    operator = ops.find(node.domain, node.op_type, opsets.get(node.domain, 0))
    if operator is None or not operator.allows_unknown_attributes:
        return []
    return [name for name in node.attributes if operator.ignores(name)]


def _find_operator(node: ir.Node, opsets: Mapping[str, int]) -> ops.Operator | onnx.defs.OpSchema:
    """Returns gpurt's operator for the node, or else the ONNX schema whose function body defines it."""
    opset = opsets.get(node.domain)
    name = f"{node.domain or 'ai.onnx'}::{node.op_type}"
    if node.domain == "com.microsoft.nchwc":
        raise errors.NotImplemented(
            f"{name} uses a memory layout that onnxruntime chose for one CPU. Use the original model, or "
            "save it again with a graph_optimization_level of ORT_ENABLE_EXTENDED or lower"
        )
    if opset is None:
        raise errors.Fail(f"{name} is in a domain that the model does not import")
    if node.domain == "" and opset > (newest := onnx.defs.onnx_opset_version()):
        raise errors.Fail(
            f"opset {opset} is newer than the installed onnx knows; export with opset {newest} or lower"
        )
    if found := ops.find(node.domain, node.op_type, opset) or function_schema(
        node.domain, node.op_type, opset
    ):
        return found
    cure = (
        "Export the model without it, or define it in a Python file (docs/guides/write-an-operator.md) and "
        "load that with `gpurt.load_plugin(FILE)`"
    )
    if later := versions(node.domain, node.op_type):
        cure = f"Export the model with opset {later[0].since} or later"
    if onnx.defs.has(node.op_type, node.domain) or node.domain == "com.microsoft":
        raise errors.NotImplemented(f"gpurt does not implement {name} in opset {opset}. {cure}")
    raise (errors.Fail if node.domain else errors.InvalidGraph)(
        f"{name} is not a known operator in opset {opset}. {cure}"
    )


def _bind_operator(
    label: str,
    node: ir.Node,
    outputs: tuple[ir.Value | None, ...],
    operator: ops.Operator,
    opsets: Mapping[str, int],
) -> OperatorCall:
    """Returns the call of a built-in operator, with its attributes and subgraphs as keywords."""
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    keywords = {name: value for name, value in attribute_values(node).items() if not operator.ignores(name)}
    graphs = {
        name: (_bind_graph(graph, opsets), scopes.free_values(graph))
        for name, graph in keywords.items()
        if isinstance(graph, ir.Graph)
    }
    bodies = {name: Subgraph(graph, {}) for name, (graph, _) in graphs.items()}
    operator.check([value is not None for value in inputs], keywords | bodies)
    if ops.USED_OUTPUTS in operator.keywords:
        keywords[ops.USED_OUTPUTS] = tuple(value is not None for value in outputs)
    if not graphs:
        return OperatorCall(label, operator.function, tuple(inputs), outputs, keywords)
    captures = scopes.captures(node)
    segments = SegmentLoop(node, lambda each: bind(each, opsets)) if SegmentLoop.is_candidate(node) else None

    def with_subgraphs(*tensors: Any) -> Any:
        outer = dict(zip(captures, tensors[len(inputs) :], strict=True))
        if segments and (results := segments.trace(tensors[: len(inputs)], outer)):
            return results
        bodies = {
            name: Subgraph(graph, {value: outer[value] for value in free})
            for name, (graph, free) in graphs.items()
        }
        return operator.function(*tensors[: len(inputs)], **keywords | bodies)

    return OperatorCall(label, with_subgraphs, (*inputs, *captures), outputs, {})


def _bind_graph(graph: ir.Graph, opsets: Mapping[str, int]) -> TraceableGraph:
    """Binds the nodes that a subgraph's outputs need, and collects its constants."""
    arrays = {node.outputs[0]: constant_value(node) for node in graph if is_constant(node)}
    for value in graph.initializers.values():
        if value.const_value is not None:
            arrays[value] = weights.to_array(value.const_value)
    calls = needed_calls([bind(node, opsets) for node in graph if not is_constant(node)], graph.outputs)
    inputs = tuple(value for value in graph.inputs if value not in arrays)
    return TraceableGraph(tuple(calls), inputs, tuple(graph.outputs), _SubgraphConstants(arrays))


class _SubgraphConstants(Mapping[ir.Value, Tensor]):
    """A subgraph's constants. Other subgraphs may have the same names, so their content identifies them."""

    def __init__(self, arrays: Mapping[ir.Value, NDArray]) -> None:
        self._arrays = arrays
        self._tensors: dict[ir.Value, Tensor] = {}

    def __getitem__(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = literal_from_array(self._arrays[value])
        return self._tensors[value]

    def __iter__(self) -> Iterator[ir.Value]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __contains__(self, value: object) -> bool:
        return value in self._arrays


class _FunctionBody:
    """Traces a node as the ONNX function that defines it, which may depend on the input types."""

    def __init__(self, node: ir.Node, schema: onnx.defs.OpSchema, opsets: Mapping[str, int]) -> None:
        functions.check(node, schema)
        self._is_present = [value is not None for value in node.inputs]
        self._is_typed = functions.depends_on_types(schema)
        self._graph_for = functools.lru_cache(8)(functools.partial(_bind_function, node, schema, opsets))
        if not self._is_typed:
            self._graph_for(())

    def __call__(self, *operands: Tensor) -> tuple[Tensor, ...]:
        # A body that needs a dynamic size gets its present value, which specialises the plan.
        graph = self._graph_for(self._types(operands, _static_size_or_none)) or self._graph_for(
            self._types(operands, int)
        )
        if graph is None:
            raise errors.InvalidArgument("ONNX does not define it for these inputs and attributes")
        # As captures, constants stay constants even if the body needs plans of its own.
        return Subgraph(replace(graph, inputs=()), dict(zip(graph.inputs, operands, strict=True)))()

    def _types(self, operands: Sequence[Tensor], size: Callable[[dims.Dim], int | None]) -> _Types:
        """Returns the operands' dtypes and shapes, if the function body depends on them."""
        if not self._is_typed:
            return ()
        types = ((tensor.dtype, tuple(map(size, tensor.shape))) for tensor in operands)
        return tuple(next(types) if is_present else None for is_present in self._is_present)


def _static_size_or_none(dim: dims.Dim) -> int | None:
    return dim if isinstance(dim, int) else None


def _bind_function(
    node: ir.Node, schema: onnx.defs.OpSchema, opsets: Mapping[str, int], types: _Types
) -> TraceableGraph | None:
    """Expands a node's function body for these input types, or returns None if ONNX has none."""
    protos = [
        onnx.TypeProto() if each is None else inference.tensor_type(dtypes.to_onnx(each[0]), each[1])
        for each in types
    ]
    expansion = functions.expand(node, schema, opsets, protos)
    try:
        return expansion and _bind_graph(*expansion)
    except errors.NotImplemented as error:
        raise errors.NotImplemented(f"it runs as its function body, where the {error}") from None
