"""Inlines the functions that a model defines."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from gpurt import errors
from gpurt.graph import scopes
from gpurt.graph.nodes import describe_node

_Values = dict[ir.Value | None, ir.Value | None]  # what each value of a body is in one call
_Attributes = Mapping[str, ir.Attr]


def inline(model: ir.Model) -> None:
    """Inlines every call of a model-local function. The model must have passed `check_structure`."""
    for function in model.functions.values():
        imports = function.opset_imports
        if "ai.onnx" in imports:
            imports[""] = imports.pop("ai.onnx")
        for domain, version in imports.items():
            imports[domain] = model.opset_imports.setdefault(domain, version)
            if imports[domain] != version:
                _expect_same_operators(function, domain, version, imports[domain])
    _Inliner(model).inline_calls(model.graph)
    model.functions.clear()


class _UniqueNames:
    """Makes names unique by adding a number. It counts on from the last, so many calls stay quick."""

    def __init__(self, taken: set[str | None]) -> None:
        self._taken = taken
        self._numbers: Counter[str] = Counter()

    def __call__(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._numbers[stem] += 1
            name = f"{stem}_{self._numbers[stem] + 1}"
        self._taken.add(name)
        return name


class _Inliner:
    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        nodes = list(model.graph.all_nodes())
        values = [x for graph in model.graphs() for x in (*graph.inputs, *graph.initializers.values())]
        values += [value for node in nodes for value in node.outputs]
        self._node_name = _UniqueNames({node.name for node in nodes})
        self._value_name = _UniqueNames({value.name for value in values})

    def inline_calls(self, graph: ir.Graph) -> None:
        for call in list(graph):
            if call.op_identifier() not in self._functions:
                for inner in scopes.subgraphs(call):
                    self.inline_calls(inner)
                continue
            nodes: list[ir.Node] = []
            results = self._expand(call, call.inputs, call.attributes, nodes)
            graph.insert_before(call, nodes)
            for old, new in zip(call.outputs, results, strict=True):
                if old.name:
                    new.name, new.type = old.name, old.type or new.type
                    new.shape = new.shape if old.shape is None else old.shape
                    old.replace_all_uses_with(new, replace_graph_outputs=True)
            graph.remove(call, safe=True)

    def _expand(
        self, call: ir.Node, inputs: Sequence[ir.Value | None], given: _Attributes, nodes: list[ir.Node]
    ) -> list[ir.Value]:
        """Appends a copy of the called function's nodes, and returns its results, each a distinct value."""
        function = self._functions[call.op_identifier()]
        if len(inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            raise errors.InvalidGraph(
                f"the {describe_node(call)} has more inputs or outputs than its function"
            )
        defaults = {name: each for name, each in function.attributes.items() if each.value is not None}
        values: _Values = {None: None, **dict(itertools.zip_longest(function.inputs, inputs))}
        for node in function:
            self._copy_node(node, values, {**defaults, **given}, nodes)
        results: dict[ir.Value, None] = {}
        for formal in function.outputs[: len(call.outputs)]:
            result = values[formal]
            if result is None or formal.producer() is None or result in results:
                nodes.append(ir.Node("", "Identity", [result], name=self._node_name("node")))
                (result,) = nodes[-1].outputs
                result.name = self._value_name(formal.name or "value")
            results[result] = None
        return list(results)

    def _copy_node(self, node: ir.Node, values: _Values, given: _Attributes, nodes: list[ir.Node]) -> None:
        inputs = [values[value] for value in node.inputs]
        attributes = {each.name: each for each in self._copy_attributes(node, values, given)}
        if node.op_identifier() in self._functions:
            values.update(zip(node.outputs, self._expand(node, inputs, attributes, nodes), strict=True))
            return
        outputs = [self._copy_value(value, values) for value in node.outputs]
        name = self._node_name(node.name or "node")
        copy = ir.Node(node.domain, node.op_type, inputs, attributes.values(), outputs=outputs, name=name)
        nodes.append(copy)
        for output, value in zip(outputs, node.outputs, strict=True):
            output.name = output.name if value.name else ""

    def _copy_attributes(self, node: ir.Node, values: _Values, given: _Attributes) -> Iterator[ir.Attr]:
        """Copies a node's attributes for one call, dropping references that have no value or default."""
        for name, attribute in node.attributes.items():
            if attribute.ref_attr_name is not None:
                if (source := given.get(attribute.ref_attr_name)) is None:
                    continue
                if source.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
                    raise errors.InvalidGraph(f"the {describe_node(node)} gets a graph as {name!r}")
                yield ir.Attr(name, source.type, source.value)
            elif attribute.type == ir.AttributeType.GRAPH:
                yield ir.AttrGraph(name, self._copy_graph(attribute.as_graph(), values, given))
            elif attribute.type == ir.AttributeType.GRAPHS:
                yield ir.AttrGraphs(name, [self._copy_graph(g, values, given) for g in attribute.as_graphs()])
            else:
                yield attribute

    def _copy_graph(self, graph: ir.Graph, values: _Values, given: _Attributes) -> ir.Graph:
        defined = dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        copies = {value: self._copy_value(value, values) for value in defined}
        nodes: list[ir.Node] = []
        for node in graph:
            self._copy_node(node, values, given, nodes)
        return ir.Graph(
            [copies[value] for value in graph.inputs],
            [result for value in graph.outputs if (result := values[value]) is not None],
            nodes=nodes,
            initializers=[copies[value] for value in graph.initializers.values()],
            name=graph.name,
        )

    def _copy_value(self, value: ir.Value, values: _Values) -> ir.Value:
        name = self._value_name(value.name or "value")
        copy = ir.Value(name=name, type=value.type, shape=value.shape, const_value=value.const_value)
        values[value] = copy
        return copy


def _expect_same_operators(function: ir.Function, domain: str, own: int, outer: int) -> None:
    """Raises if an operator of the function differs between its own opset and the model's."""
    for name in {node.op_type for node in function.all_nodes() if node.domain == domain}:
        if _since_version(domain, name, own) != _since_version(domain, name, outer):
            raise errors.InvalidGraph(
                f"the function {function.name!r} uses {name} from opset {own}, "
                f"which is another operator in the model's opset {outer}"
            )


def _since_version(domain: str, name: str, opset: int) -> int | None:
    is_known = abs(opset) < 2**31 and onnx.defs.has(name, opset, domain)
    return onnx.defs.get_schema(name, opset, domain).since_version if is_known else None
