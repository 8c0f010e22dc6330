"""Rewrites that save numpy whole passes over a tensor. CUDA has no use for them, as it fuses those passes."""

from collections.abc import Callable

import numpy as np

from gpurt import dims
from gpurt import prims as p
from gpurt.backends.cpu.elementwise import CLIP
from gpurt.dtypes import FLOAT32, FLOAT64
from gpurt.plan.elementwise_fusion import is_immediate
from gpurt.plan.plan import Plan
from gpurt.plan.rewrites.graph import RewriteGraph, Rules, rewrite_plan
from gpurt.plan.rewrites.matching import commuted_operands, kind_of, operands_if
from gpurt.prims import Node, Tensor
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.tape import record

# Scaled weights are a second copy. Beside the GEMM of larger ones, a pass over its result costs little.
_MOST_SCALED_WEIGHTS = 1 << 18
_SAFE_SCALE = 2.0**24  # up to this, and down to its inverse, a scale takes no ordinary weight out of range


def merge_passes(plan: Plan, declines: Callable[[Node], str | None]) -> None:
    """Folds batch norms, scales and biases into convolutions, and merges clips, in place."""
    if any(kind_of(node) in (CONVOLVE, "minimum") for node in plan.nodes):
        rewrite_plan(plan, _RULES, declines)


def _fold_bias(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Folds the addition of a constant for each channel into the convolution before it."""
    if (match := _convolution_and_channel_constant(node, graph)) is None:
        return None
    conv, shift = match
    weights, bias = conv.operands[1], conv.inputs[2]
    if bias is None:
        return _with_weights(conv, weights, shift)
    return _with_weights(conv, weights, bias + shift) if _may_round_differently(weights) else None


def _fold_scale(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Folds the multiplication by a constant for each channel into the convolution before it."""
    if (match := _convolution_and_channel_constant(node, graph)) is None:
        return None
    conv, scale = match
    weights, bias = conv.operands[1], conv.inputs[2]
    if conv.attributes["transposed"] or not _may_round_differently(weights):
        return None
    magnitudes = np.abs(p.known_value(scale))
    if not np.all((magnitudes >= 1 / _SAFE_SCALE) & (magnitudes <= _SAFE_SCALE)):
        return None
    by_filter = p.reshape(scale, (scale.size, *[1] * (weights.rank - 1)))
    return _with_weights(conv, weights * by_filter, None if bias is None else bias * scale)


def _convolution_and_channel_constant(node: Node, graph: RewriteGraph) -> tuple[Node, Tensor] | None:
    """Matches a convolution that only `node` reads, with a constant that it returns as [channels]."""
    for y, constant in commuted_operands(node.outputs[0], node.attributes["op"]):
        conv = y.node
        if conv is None or conv.primitive is not CONVOLVE or y.dtype not in (FLOAT32, FLOAT64):
            continue
        if any(each.constant is None for each in (constant, *conv.operands[1:])) or graph.readers(y) != [
            node
        ]:
            continue
        shape = (1,) * (y.rank - constant.rank) + constant.shape
        if dims.same_shape(y.shape, node.outputs[0].shape) and constant.size == shape[1]:
            return conv, p.broadcast(p.reshape(constant, (constant.size,)), (y.shape[1],))
    return None


def _may_round_differently(weights: Tensor) -> bool:
    """Whether the weights are small, and not whole numbers, whose exact sums an integer layer relies on."""
    if weights.size > _MOST_SCALED_WEIGHTS:
        return False
    values = p.known_value(weights)
    return not np.array_equal(values, np.rint(values))


def _with_weights(conv: Node, weights: Tensor, bias: Tensor | None) -> Tensor:
    (y,) = conv.outputs
    (result,) = record(CONVOLVE, [conv.operands[0], weights, bias], [(y.dtype, y.shape)], **conv.attributes)
    assert result.node is not None
    result.node.origin = conv.origin
    return result


def _merge_clip(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Replaces `minimum(maximum(x, low), high)`, for constant bounds, with one clip."""
    (floored, high), (result,) = node.operands, node.outputs
    pair = operands_if(floored, "maximum")
    if not pair or result.dtype not in (FLOAT32, FLOAT64) or graph.readers(floored) != [node]:
        return None
    x, low = pair
    if not is_immediate(low) or not is_immediate(high) or not dims.same_shape(x.shape, result.shape):
        return None
    bounds = (p.reshape(bound, ()) for bound in (low, high))
    return record(p.MAP, [x, *bounds], [(result.dtype, result.shape)], op=CLIP)[0]


_RULES: Rules = {"add": [_fold_bias], "multiply": [_fold_scale], "minimum": [_merge_clip]}
