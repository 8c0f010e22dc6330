"""Finds the tensors of a converted model that stand for tensors of its source."""

from collections.abc import Iterable, Iterator, Mapping

import onnx

from gpurt import dtypes
from gpurt.cli.check.encodings import Encoding
from gpurt.cli.check.model_graph import ModelGraph
from gpurt.cli.check.survey import Survey
from gpurt.cli.error_metric import mean_error

_CONVERSIONS = ("Cast", "Identity", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_CLAMPS = ("Relu", "Clip")
_SIZE_READERS = ("Shape", "Size")
_FLOAT_OPERATORS = {"MatMulNBits": "MatMul", "MatMulBnb4": "MatMul", "QGemm": "Gemm"}
_ALIKE = 0.25  # an error below which two tensors may be the same one; that of unrelated ones is about 1
_MOST_CANDIDATES = 64


class TensorPairing:
    """Pairs tensors by name if that is plausible, and the rest by their values and their place."""

    def __init__(
        self,
        model: Survey,
        source: Survey,
        encodings: Mapping[str, Encoding],
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
    ) -> None:
        """`inputs` and `outputs`, like `pairs`, map the source's names to the model's."""
        self.model, self.source, self.encodings = model, source, encodings
        self.pairs = dict(inputs)
        self._sources = {ours: theirs for theirs, ours in inputs.items()}
        for name in source.tensors:
            if (ours := self._namesake(name, outputs.get(name, name))) and (
                name in outputs
                or self._distance(name, ours) < _ALIKE
                or self._is_in_the_same_place(name, ours)
            ):
                self._pair(name, ours)
        for ours in model.tensors:
            if self._may_pair(ours) and (twin := self._twin_of(ours)):
                self._pair(twin, ours)

    def _pair(self, name: str, ours: str) -> None:
        self.pairs[name], self._sources[ours] = ours, name

    def _namesake(self, name: str, own_name: str) -> str | None:
        """Returns the tensor of that name, or its integer form if that is what the model hands on."""
        ours = own_name if own_name in self.model.tensors else f"{own_name}_quantized"
        if ours not in self.model.tensors:
            return None
        node = self.model.graph.producer(ours)
        if node and node.op_type == "DequantizeLinear" and self._is_scaled(node.input[0]):
            ours = node.input[0]
        elif not _quantized_form(self.source.graph, name):
            ours = self._scaled_form(ours) or ours
        return ours if self._fits(name, ours) else None

    def _may_pair(self, ours: str) -> bool:
        """Whether a tensor is more than a converted copy of a paired one, or one about to be quantized."""
        is_copy = any(name in self._sources for name in _before_conversions(self.model.graph, ours))
        return not is_copy and not self._scaled_form(ours)

    def _is_in_the_same_place(self, name: str, ours: str) -> bool:
        """Whether the same operator makes both, after the same paired tensor."""
        theirs = self._latest(self.source.graph.piece([name], self.pairs).inputs)
        is_alike = _operation(self.model.graph, ours)[0] == self._source_operation(name, ours)[0]
        return is_alike and theirs == self._latest_before(ours)

    def _twin_of(self, ours: str) -> str | None:
        """Returns the source's tensor from the same operator and operands, or one with far closer values."""
        graph = self.model.graph
        operator, operands = _operation(graph, ours)
        paired = {
            next((self._sources[x] for x in _before_conversions(graph, name) if x in self._sources), None)
            for name in operands
        }
        candidates = (
            name for name in self._unpaired_after(self._latest_before(ours)) if self._fits(name, ours)
        )
        distances = {name: self._distance(name, ours) for name in candidates}
        ranked = sorted(distances, key=distances.__getitem__)
        twin = next(
            (name for name in ranked if self._source_operation(name, ours) == (operator, paired)), None
        )
        limit = min(_ALIKE, distances[twin] / 2) if twin else _ALIKE
        return ranked[0] if ranked and distances[ranked[0]] < limit else twin

    def _source_operation(self, name: str, ours: str) -> tuple[str, set[str]]:
        """Returns what computes a source tensor, but for a Relu that the range of `ours` stands for."""
        node = self.source.graph.producer(name)
        if node and node.op_type in _CLAMPS and self._is_scaled(ours) and node.input[0] not in self.pairs:
            name = node.input[0]
        return _operation(self.source.graph, name)

    def _latest(self, names: Iterable[str]) -> str:
        return max(names, key=lambda name: (self.source.graph.producers.get(name, -1), name), default="")

    def _latest_before(self, ours: str) -> str:
        """Returns the source's name for the last paired tensor that `ours` is computed from."""
        return self._latest(
            self._sources[name] for name in self.model.graph.piece([ours], self._sources).inputs
        )

    def _unpaired_after(self, start: str) -> list[str]:
        """Returns the source's nearest unpaired tensors that are computed from `start`."""
        graph, found = self.source.graph, [start]
        for name in found:
            for at in graph.readers[name]:
                if graph.nodes[at].op_type not in _SIZE_READERS and len(found) < _MOST_CANDIDATES:
                    found += (x for x in graph.results(at) if x not in self.pairs and x not in found)
        return found[1:]

    def _fits(self, name: str, ours: str) -> bool:
        """Whether both are unpaired and of one shape, and hold real numbers or are outputs."""
        theirs, own = self.source.tensors.get(name), self.model.tensors[ours]
        if theirs is None or name in self.pairs or ours in self._sources or theirs.shape != own.shape:
            return False
        if name in self.source.graph.outputs and {theirs.dtype, own.dtype} <= {*dtypes.INTEGERS, dtypes.BOOL}:
            return not self._is_scaled(ours)
        if not self._is_scaled(ours):
            return theirs.dtype in dtypes.FLOATS and own.dtype in dtypes.FLOATS
        # A quantizer gives a Relu's input the range of its output, which cuts off what the Relu would.
        reader = _only_reader(self.source.graph, name)
        return theirs.dtype in dtypes.FLOATS and not (reader and reader.op_type in _CLAMPS)

    def _distance(self, name: str, ours: str) -> float:
        theirs = self.source.tensors[name]
        sample = self.encodings[ours].decode(self.model.tensors[ours].sample, dtypes.FLOAT64)
        return mean_error(sample, theirs.sample)

    def _is_scaled(self, ours: str) -> bool:
        return ours in self.encodings and self.encodings[ours].scale is not None

    def _scaled_form(self, ours: str) -> str | None:
        form = _quantized_form(self.model.graph, ours)
        return form if form and self._is_scaled(form) else None


def _only_reader(graph: ModelGraph, name: str) -> onnx.NodeProto | None:
    """Returns the one node that reads the elements of an inner tensor, if there is just one."""
    nodes = [graph.nodes[at] for at in graph.readers[name] if graph.nodes[at].op_type not in _SIZE_READERS]
    return nodes[0] if len(nodes) == 1 and name not in graph.outputs else None


def _quantized_form(graph: ModelGraph, name: str) -> str | None:
    """Returns the output of the QuantizeLinear that is a tensor's only reader, if there is one."""
    node = _only_reader(graph, name)
    return node.output[0] if node and node.op_type == "QuantizeLinear" else None


def _before_conversions(graph: ModelGraph, name: str) -> Iterator[str]:
    """Yields a tensor, and then each that it is a cast, quantized or dequantized copy of."""
    yield name
    while (node := graph.producer(name)) and node.op_type in _CONVERSIONS:
        yield (name := node.input[0])


def _operation(graph: ModelGraph, name: str) -> tuple[str, set[str]]:
    """Returns the float operator that computes a tensor, however it is quantized, and its operands."""

    def maker(name: str) -> onnx.NodeProto:
        return graph.producer([*_before_conversions(graph, name)][-1]) or onnx.NodeProto()

    node = maker(name)
    if node.op_type == "Mul" and (gemm := maker(node.input[0])).op_type in ("MatMulInteger", "ConvInteger"):
        return gemm.op_type.removesuffix("Integer"), graph.activations.intersection(gemm.input[:2])
    operator = _FLOAT_OPERATORS.get(node.op_type, node.op_type.removeprefix("QLinear"))
    return operator, graph.activations.intersection(node.input)
