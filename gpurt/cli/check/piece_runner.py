"""Runs a model a piece at a time, so that any tensor can be seen and few are in memory at once."""

import argparse
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

import gpurt
from gpurt import errors
from gpurt.cli.check.control_flow_inliner import has_nested_nodes, inline_taken_paths
from gpurt.cli.check.model_graph import ModelGraph, Piece, Values
from gpurt.cli.model_files import SourceModel
from gpurt.cli.sessions import open_session, session_options

Opener: TypeAlias = Callable[[onnx.ModelProto], Any]  # returns a session of any runtime

RUN_ERRORS = (
    *(errors.Fail, errors.EPFail, errors.RuntimeException, errors.NotImplemented, errors.NoSuchFile),
    *(errors.InvalidArgument, errors.InvalidGraph),
)

_MOST_NODES = 64  # in one step of a walk
_MOST_BYTES = 256 << 20  # of its weights, and about as many of its results
_MOST_UNROLLED_NODES = 5000


def opener(arguments: argparse.Namespace, source: SourceModel) -> Opener:
    """Returns a function that opens edits of `source` on the provider that the arguments choose."""

    def open_edit(model: onnx.ModelProto) -> gpurt.InferenceSession:
        options = session_options(arguments, config=source.config_for_bytes)
        options.log_severity_level = 3  # the whole model has given its warnings
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return open_session(arguments, options, model.SerializeToString())

    return open_edit


def changed(arguments: argparse.Namespace, **changes: object) -> argparse.Namespace:
    return argparse.Namespace(**vars(arguments) | changes)


def on_the_cpu(arguments: argparse.Namespace) -> argparse.Namespace:
    return changed(arguments, provider="cpu", option=[])


class PieceRunner:
    """Runs pieces of one model, each in a session that holds only the piece's weights."""

    def __init__(self, model: onnx.ModelProto, feeds: Mapping[str, Any], open_model: Opener) -> None:
        self.graph, self.feeds, self.open_model = ModelGraph(model, feeds), dict(feeds), open_model

    def prepare(self, piece: Piece, values: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Values]:
        """Opens a piece for inputs like `values`, and returns the function that runs it."""
        session = self.open_model(self.graph.extract(piece, values))

        def run(inputs: Mapping[str, Any]) -> Values:
            results = session.run(list(piece.outputs), {name: inputs[name] for name in piece.inputs})
            return dict(zip(piece.outputs, results, strict=True))

        return run

    def evaluate(self, names: Collection[str], known: Mapping[str, Any]) -> Values:
        """Computes tensors from the nearest `known` ones."""
        missing = [name for name in dict.fromkeys(names) if name not in known]
        found = self.prepare(self.graph.piece(missing, known), known)(known) if missing else {}
        return {name: found[name] if name in found else known[name] for name in names}

    def constant(self, name: str) -> Any:
        return self.evaluate([name], {})[name]

    def walk(self, replaced: Mapping[str, Any] | None = None) -> Iterator[tuple[int, Values]]:
        """Runs the model, and yields each node's position with values that include all that it touches.

        The `replaced` tensors take these values instead of their own.
        """
        graph, live = self.graph, self.feeds | dict(replaced or {})
        for step in self._steps(live):
            live |= self.evaluate([name for at in step for name in graph.results(at)], live)
            for at in step:
                yield at, live
            for name in [name for name in live if max(graph.readers[name], default=0) <= step[-1]]:
                if name not in graph.outputs:
                    del live[name]

    def outputs(self, replaced: Mapping[str, Any] | None = None) -> Values:
        """Returns the model's outputs, by way of `walk`."""
        last = self.feeds
        for _, live in self.walk(replaced):
            last = live
        return self.evaluate(self.graph.outputs, last)

    def flattened(self) -> "PieceRunner":
        """Returns a runner of the same model with its functions, taken branches and loops inlined."""
        if not has_nested_nodes(self.graph.model):
            return self

        def evaluate(model: onnx.ModelProto, names: list[str]) -> list[Any]:
            return [*PieceRunner(model, self.feeds, self.open_model).evaluate(names, self.feeds).values()]

        try:
            model, _ = inline_taken_paths(self.graph.model, evaluate, _MOST_UNROLLED_NODES)
        except ir.serde.SerdeError:  # onnx-ir has no type for maps
            return self
        del model.graph.output[len(self.graph.outputs) :]  # the conditions
        return PieceRunner(model, self.feeds, self.open_model)

    def _steps(self, live: Values) -> Iterator[list[int]]:
        """Splits the nodes into runs, taking the largest `live` tensor as the size of each result."""
        step, size, result_size = list[int](), 0, 0
        for at in self.graph.computing:
            if not step:
                result_size = max((x.nbytes for x in live.values() if isinstance(x, np.ndarray)), default=0)
            step.append(at)
            size += result_size + self._weight_bytes[at]
            if len(step) == _MOST_NODES or size >= _MOST_BYTES or at == self.graph.computing[-1]:
                yield step
                step, size = [], 0

    @functools.cached_property
    def _weight_bytes(self) -> list[int]:
        """The size in float32 of the weights behind each node."""
        graph, sizes = self.graph, list[int]()
        for names in graph.operands:
            constants = [name for name in names if name not in graph.activations]
            own = sum(4 * int(np.prod(graph.weights[n].dims)) for n in constants if n in graph.weights)
            sizes.append(max([own, *(sizes[graph.producers[n]] for n in constants if n in graph.producers)]))
        return sizes
