"""Measures the error that each layer of a converted model adds, apart from the error that it inherits.

A layer is the nodes between paired tensors. Each runs in both models on the same inputs: the source's
values, rounded to what the converted model can store.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpurt.cli.check.mask_fills import LEAST_FILL
from gpurt.cli.check.model_graph import Piece, Values
from gpurt.cli.check.pairing import TensorPairing
from gpurt.cli.error_metric import mean_error
from gpurt.dtypes import FLOAT64, FLOATS, NDArray

MOST_LAYERS = 8  # that a report shows, and whose effect on the outputs is measured
_NOTICEABLE = 0.01
_MARGIN = 3


@dataclass
class Layer:
    tensor: str  # the source's name for its result
    ours: Piece
    theirs: Piece
    added: float = 0
    total: float = 0  # the error of its result in a run of the converted model
    output_error: float | None = None  # if this were the only layer to be converted


class LayerComparison:
    """The layers of two models, in `layers`, with the one that adds the most error first."""

    def __init__(self, pairing: TensorPairing) -> None:
        self._model, self._source, self._encodings = pairing.model, pairing.source, pairing.encodings
        self.pairs = dict(pairing.pairs)
        while True:
            layers = self._split()
            worst = heapq.nlargest(MOST_LAYERS, self._measure(layers), key=lambda each: each[0].added)
            if not (false_pairs := self._false_pairs(layers)):
                break
            self.pairs = {name: ours for name, ours in self.pairs.items() if name not in false_pairs}
        self.layers = sorted(layers, key=lambda layer: -layer.added)
        for layer, result in worst:
            if layer.added:
                outputs = self._source.runner.outputs({layer.tensor: result})
                layer.output_error = max(self.output_errors(outputs).values(), default=0)

    def output_errors(self, outputs: Values) -> dict[str, float]:
        """Returns the errors of outputs that have the source's names."""
        return {name: self._error(name, x, self._source.outputs[name]) for name, x in outputs.items()}

    def inputs_of(self, layer: Layer, exact: Values) -> tuple[Values, Values]:
        """Returns a layer's inputs in the model and in the source, given the source's values."""
        ours, theirs = Values(), Values()
        for name in self.names_read_by(layer):
            theirs[name], own_name = exact[name], self.pairs.get(name)
            if own_name in layer.ours.inputs:
                ours[own_name] = exact[name]
                if encoding := self._encodings.get(own_name):
                    ours[own_name] = encoding.encode(exact[name])
                    theirs[name] = encoding.decode(ours[own_name], exact[name].dtype)
        return ours, theirs

    def names_read_by(self, layer: Layer) -> list[str]:
        """Returns the source's names for the tensors that a layer reads in either model."""
        paired = (name for name, ours in self.pairs.items() if ours in layer.ours.inputs)
        return list(dict.fromkeys([*layer.theirs.inputs, *paired]))

    def _split(self) -> list[Layer]:
        """Returns a layer for each paired tensor that is no input, in the source's order."""
        ours, theirs = set(self._model.runner.feeds), set(self._source.runner.feeds)
        layers = []
        for name in self._source.tensors:
            if name in self.pairs and name not in theirs:
                own = self._model.graph.piece([self.pairs[name]], ours)
                layers.append(Layer(name, own, self._source.graph.piece([name], theirs)))
                ours.add(self.pairs[name])
                theirs.add(name)
        return layers

    def _measure(self, layers: list[Layer]) -> Iterator[tuple[Layer, NDArray]]:
        """Fills in each layer's errors, and yields it with the source's result plus the added error."""
        exact, own = dict(self._source.runner.feeds), dict(self._model.runner.feeds)
        last_readers = {name: layer for layer in layers for name in self.names_read_by(layer)}
        for layer in layers:
            name, own_name = layer.tensor, self.pairs[layer.tensor]
            our_inputs, their_inputs = self.inputs_of(layer, exact)
            run_ours = self._model.runner.prepare(layer.ours, own)
            run_theirs = self._source.runner.prepare(layer.theirs, exact)
            own |= run_ours(own)
            exact |= run_theirs(exact)
            decode = self._encodings[own_name].decode
            actual, expected = decode(run_ours(our_inputs)[own_name], FLOAT64), run_theirs(their_inputs)[name]
            layer.added = self._error(name, actual, expected)
            layer.total = self._error(name, decode(own[own_name], FLOAT64), exact[name])
            yield layer, _with_error(exact[name], actual, expected)
            for done in (name, *their_inputs):
                if last_readers.get(done, layer) is layer:
                    del exact[done]
                    own.pop(self.pairs.get(done, ""), None)

    def _false_pairs(self, layers: list[Layer]) -> set[str]:
        """Returns tensors that differ by design, as when a rewrite moves a scale to the next layer.

        A layer that reads one does far worse on the source's value than on the model's own.
        """
        by_tensor, found = {layer.tensor: layer for layer in layers}, set[str]()
        for layer in layers:
            limit = max(_MARGIN * layer.total, _NOTICEABLE)
            pending = [layer] if limit < layer.added else []
            while pending:
                for name in self.names_read_by(pending.pop()):
                    if name in by_tensor and name not in found and by_tensor[name].total > limit:
                        found.add(name)
                        pending.append(by_tensor[name])
        return found

    def _error(self, name: str, actual: Any, expected: Any) -> float:
        summary = self._source.tensors.get(name)
        return mean_error(actual, expected, LEAST_FILL if summary and summary.has_fills else math.inf)


def _with_error(exact: NDArray, actual: NDArray, expected: NDArray) -> NDArray:
    """Returns `exact`, as far off as `actual` is from `expected`."""
    if not exact.shape == actual.shape == expected.shape:  # a size that depends on the data has changed
        return exact
    with np.errstate(all="ignore"):
        if exact.dtype not in FLOATS:
            return actual.astype(exact.dtype)
        return np.where(actual == expected, exact, actual + (exact - expected)).astype(exact.dtype)
