"""A reference for models with custom operators, which onnxruntime cannot run."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx

from gpurt.cli.check.piece_runner import Opener, PieceRunner


class MixedSession:
    """Runs the custom operators' nodes in one runtime, and all other nodes in another."""

    def __init__(
        self, model: onnx.ModelProto, operators: Collection[str], open_custom: Opener, open_standard: Opener
    ) -> None:
        self._model, self._operators = model, operators
        self._open_custom, self._open_standard = open_custom, open_standard

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
        runner, known = PieceRunner(self._model, feeds, self._open), dict(feeds)
        graph = runner.graph
        for _, group in itertools.groupby(graph.computing, lambda at: self._is_custom(graph.nodes[at])):
            step = list(group)
            results = (name for at in step for name in graph.results(at))
            needed = [
                name for name in results if name in names or max(graph.readers[name], default=0) > step[-1]
            ]
            known |= runner.evaluate(needed, known)
        found = runner.evaluate(names, known)
        return [found[name] for name in names]

    def _open(self, piece: onnx.ModelProto) -> Any:
        return (self._open_custom if any(map(self._is_custom, piece.graph.node)) else self._open_standard)(
            piece
        )

    def _is_custom(self, node: onnx.NodeProto) -> bool:
        return bool(operators_used([node], self._model).intersection(self._operators))


def operators_used(nodes: Sequence[onnx.NodeProto], model: onnx.ModelProto) -> set[str]:
    """Returns each as domain::name, with those in subgraphs. A model's function stands for its body."""
    bodies = {f"{each.domain}::{each.name}": each.node for each in model.functions}
    pending, found = list(nodes), set[str]()
    for node in pending:
        pending += (inner for each in node.attribute for inner in each.g.node)
        if (operator := f"{node.domain}::{node.op_type}") not in found:
            found.add(operator)
            pending += bodies.get(operator, ())
    return found - bodies.keys()
