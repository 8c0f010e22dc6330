"""Chooses the nodes that a quantizer or a float16 converter should leave alone."""

import statistics

import onnx

from gpurt import dtypes
from gpurt.cli.check.added_error import Layer, LayerComparison
from gpurt.cli.check.float16_range import large_tensors, nodes_to_keep_in_float32
from gpurt.cli.check.pairing import TensorPairing
from gpurt.cli.check.value_report import names_of

_SHARE = 1 / 3  # of the worst layer's effect, from which another layer counts as bad too
_OUTLIER = 3  # times the median of the errors that layers add


def worst_layers(layers: list[Layer], output_error: float) -> list[Layer]:
    """Returns the layers that do the outputs most harm, or none if the error is spread evenly."""
    worst = max((layer.output_error or 0 for layer in layers), default=0)
    if not worst:
        return []
    most = layers[0].added
    outlier = _OUTLIER * statistics.median(x.added for x in layers if x.added >= min(most, 1) / 1000)
    if most < outlier and worst < _SHARE * output_error:
        return []

    def is_bad(layer: Layer) -> bool:
        if layer.output_error is None:
            return layer.added >= max(outlier, most / 2)
        return layer.output_error >= _SHARE * worst

    return list(filter(is_bad, layers))


def nodes_to_exclude(pairing: TensorPairing, comparison: LayerComparison, layers: list[Layer]) -> list[str]:
    """Returns the names that make onnxruntime's quantizers leave these layers and results in float."""
    graph, nodes = pairing.source.graph, list[onnx.NodeProto]()
    for layer in layers:
        nodes += float_nodes(pairing, layer)
        if pairing.encodings[comparison.pairs[layer.tensor]].scale is not None:
            nodes += (graph.nodes[at] for at in graph.readers[layer.tensor])  # each would quantize it again
    names = names_of(node for node in nodes if node.op_type != "Shape")
    # quantize_dynamic turns a Gemm into a MatMul before it looks at the list.
    renamed = [f"{node.name}_MatMul" for node in nodes if node.op_type == "Gemm" and node.name]
    own_names = tuple(node.name for node in pairing.model.graph.nodes)
    return names + [name for name in dict.fromkeys(renamed) if any(x.startswith(name) for x in own_names)]


def node_block_list(pairing: TensorPairing, seen_in_model: list[str], layers: list[Layer]) -> list[str]:
    """Returns the source's nodes that must stay in float32: those with large values, and these layers'."""
    nodes = nodes_to_keep_in_float32(pairing.source, large_tensors(pairing.source))
    nodes += (node for node in pairing.source.graph.nodes if node.name in seen_in_model)
    return names_of([*nodes, *(node for layer in layers for node in float_nodes(pairing, layer))])


def float_nodes(pairing: TensorPairing, layer: Layer) -> list[onnx.NodeProto]:
    """Returns the source's nodes of a layer, without those that compute constants or sizes."""
    nodes, tensors = (pairing.source.graph.nodes[at] for at in layer.theirs.nodes), pairing.source.tensors
    return [n for n in nodes if any(x in tensors and tensors[x].dtype in dtypes.FLOATS for x in n.output)]
