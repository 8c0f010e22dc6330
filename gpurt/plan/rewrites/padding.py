"""Folds zero padding before a convolution, and trimming after it, into the convolution."""

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.plan.rewrites.graph import RewriteGraph
from gpurt.plan.rewrites.matching import operands_if, scalar_value
from gpurt.prims import Node, Tensor
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.tape import record

_FIRST_SPATIAL = 2


def fold_padding(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Folds one axis of explicit zero padding, as of a "same" or causal convolution, into its pads."""
    x = node.operands[0]
    padding = x.made_by(p.CONCAT)
    if padding is None or node.attributes["transposed"] or x.dtype not in dtypes.FLOATS:
        return None
    parts, axis = operands_if(x, p.CONCAT), padding[1]["axis"]
    kept = [index for index, part in enumerate(parts) if scalar_value(part) != 0]
    if axis < _FIRST_SPATIAL or len(kept) != 1 or parts[kept[0]].constant is not None:
        return None
    pads, spatial = node.attributes["pads"], axis - _FIRST_SPATIAL
    before = pads[spatial] + sum(each.shape[axis] for each in parts[: kept[0]])
    return _rebuild_conv(node, parts[kept[0]], node.outputs[0], pads=_with_item(pads, spatial, before))


def fold_trimming(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Folds a slice that drops a convolution's last outputs into its output size."""
    (y,), where = node.operands, node.attributes
    conv, axis = y.node, where["axis"]
    if conv is None or conv.primitive is not CONVOLVE or conv.attributes["transposed"]:
        return None
    if axis < _FIRST_SPATIAL or not dims.same(where["start"], 0) or where["step"] != 1:
        return None
    if graph.readers(y) != [node] or node.outputs[0].size == 0:
        return None
    sizes = _with_item(conv.attributes["sizes"], axis - _FIRST_SPATIAL, where["count"])
    return _rebuild_conv(conv, conv.operands[0], node.outputs[0], sizes=sizes)


def _with_item(values: dims.Shape, index: int, value: Dim) -> dims.Shape:
    return (*values[:index], value, *values[index + 1 :])


def _rebuild_conv(conv: Node, x: Tensor, like: Tensor, **changes: dims.Shape) -> Tensor:
    """Records the convolution again on `x`, with changed attributes and the output type of `like`."""
    attributes = {**conv.attributes, **changes}
    (result,) = record(CONVOLVE, [x, *conv.inputs[1:]], [(like.dtype, like.shape)], **attributes)
    if result.node is not None:
        result.node.origin = conv.origin
    return result
