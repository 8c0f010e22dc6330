"""Horizontal fusion: merges matmuls that read the same input, as for queries, keys and values.

Their joined weights are a lazy constant, so a backend that keeps its own copy of the weights stores them
once. One that reads them from the model's file would hold them twice, and does not run this pass.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.plan.plan import Plan
from gpurt.plan.rewrites.graph import RewriteGraph, rewrite_plan
from gpurt.plan.rewrites.matching import commuted_operands, is_same_computation, operands_if
from gpurt.prims import Node, Tensor

MATMULS = (p.MATMUL, p.QUANTIZED_MATMUL)


class LinearLayer(NamedTuple):
    """A matmul with constant weights, and the bias that follows it."""

    matmul: Node
    bias: Tensor | None
    result: Tensor


def fuse_horizontally(plan: Plan, declines: Callable[[Node], str | None]) -> None:
    """Merges neighbouring matmuls of one input, alike at every size so that plans share the weights."""
    uses = count_weight_uses(plan)

    def merge_key(node: Node) -> Hashable:
        """Returns what merged matmuls must share, with a use count so that no weight is stored twice."""
        weights = node.inputs[1:] if node.primitive is p.QUANTIZED_MATMUL else ()
        layout = [None if each is None else (each.dtype, each.shape[1:]) for each in weights]
        return node.primitive, repr((node.attributes, layout)), uses[weight_key(node.operands[1])]

    def merge(node: Node, graph: RewriteGraph) -> Tensor | None:
        if not has_weights(node) or as_linear(node, graph) is None:
            return None
        # Matmuls that lie far apart would keep their results in memory for all that time.
        later = (each for each in graph.pending if graph.is_live(each) and has_weights(each))
        x, key = node.operands[0], merge_key(node)
        near = itertools.takewhile(lambda each: is_same_computation(each.operands[0], x), later)
        layers = [layer for each in near if merge_key(each) == key and (layer := as_linear(each, graph))]
        if len(layers) > 1:
            whole, widths = _merged(layers), [layer.result.shape[-1] for layer in layers]
            starts = itertools.accumulate(widths, initial=0)
            for layer, start, width in zip(layers, starts, widths, strict=False):
                graph.replace(layer.result, p.narrow(whole, -1, start, width))
        return None

    rewrite_plan(plan, {primitive: [merge] for primitive in MATMULS}, declines)


def has_weights(node: Node) -> bool:
    """Whether the node is a matmul with a constant weight matrix."""
    if node.primitive not in MATMULS or any(each.constant is None for each in node.operands[1:]):
        return False
    return node.primitive is p.QUANTIZED_MATMUL or (node.operands[1].rank == 2 and node.operands[1].size > 0)


def count_weight_uses(plan: Plan) -> Counter[bytes]:
    """Counts how often the plan's nodes read each constant, by its `weight_key`."""
    return Counter(weight_key(x) for node in plan.nodes for x in node.operands if x.constant is not None)


def weight_key(weights: Tensor) -> bytes:
    """Returns the key of the constant behind any permutes and reshapes."""
    while inner := operands_if(weights, p.PERMUTE) or operands_if(weights, p.RESHAPE):
        (weights,) = inner
    assert weights.constant is not None
    return weights.constant.key


def as_linear(matmul: Node, graph: RewriteGraph) -> LinearLayer | None:
    """Returns the matmul with its bias, or None if it writes an output or could take an epilogue."""
    (result,) = matmul.outputs
    layer = LinearLayer(matmul, None, result)
    reader, *others = graph.readers(result)
    if reader is not None and not others:
        for source, bias in commuted_operands(reader.outputs[0], "add"):
            row = (*[1] * (bias.rank - 1), result.shape[-1])
            is_row = bias.rank <= result.rank and dims.same_shape(bias.shape, row)
            if source is result and bias.constant is not None and is_row:
                layer = LinearLayer(matmul, p.reshape(bias, result.shape[-1:]), reader.outputs[0])
    is_apart = any(each is None or each.primitive in p.ELEMENTWISE for each in graph.readers(layer.result))
    return None if is_apart or result.dtype not in dtypes.FLOATS else layer


def _merged(layers: Sequence[LinearLayer]) -> Tensor:
    """Records one linear layer whose output columns are those of all the layers."""
    first = layers[0].matmul
    x = first.operands[0]
    if first.primitive is p.MATMUL:
        columns = p.concat([p.swap_axes(layer.matmul.operands[1]) for layer in layers], 0)
        whole = p.matmul(x, p.swap_axes(columns))
    else:
        packed = zip(*(layer.matmul.operands[1:] for layer in layers), strict=True)
        values, scales, *zeros = (p.concat(parts, 0) for parts in packed)
        whole = p.quantized_matmul(x, values, scales, zeros[0] if zeros else None, **first.attributes)
    if all(layer.bias is None for layer in layers):
        return whole
    # Adding -0 changes nothing, not even the sign of a zero.
    biases = [
        p.full(each.result.shape[-1:], -0.0, x.dtype) if each.bias is None else each.bias for each in layers
    ]
    return whole + p.concat(biases, 0)
