"""Rewrites a plan to hold half-precision and integer values in float32, where numpy and BLAS are fast."""

from collections.abc import Callable

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32
from gpurt.plan.excess_precision import keep_in_float32, widenable_tensors
from gpurt.plan.plan import Plan, count_readers
from gpurt.plan.rewrites.graph import RewriteGraph, Rules, rewrite_plan
from gpurt.plan.rewrites.matching import commuted_operands, operands_if, scalar_value
from gpurt.prims import Node, Tensor
from gpurt.prims.attention.dense import DENSE_ATTENTION
from gpurt.prims.centered_integers import CENTER_DYNAMICALLY, FLOAT32_WHOLE, before_exact_cast
from gpurt.prims.tape import record

_LARGEST_WIDENED_CONSTANT = 1 << 20  # elements; a larger one is converted by each run, to save memory
_LARGEST_MERGED_SCALE = 2.0**24


def hold_in_float32(plan: Plan, declines: Callable[[Node], str | None]) -> None:
    """Rewrites the plan in place, so that narrow types remain only where they are stored."""
    used = {x.dtype for node in plan.nodes for x in (*node.operands, *node.outputs)}
    if halves := [half for half in (FLOAT16, BFLOAT16) if half in used]:
        rewrite_plan(plan, _WIDENING_RULES, declines)
    for half in halves:
        keep_in_float32(plan, widenable_tensors(plan, half=half, rounds_in_float32=True), declines)
    if halves or any(before_exact_cast(node.outputs[0]) is not None for node in plan.nodes):
        rewrite_plan(plan, {p.CAST: [_widen_constant, _skip_integer_type]}, declines)
    if any(node.primitive is CENTER_DYNAMICALLY for node in plan.nodes):
        rewrite_plan(plan, {"multiply": [_merge_scales]}, declines)
        _shorten_dynamic_quantization(plan)


def _norm_in_float32(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Splits the conversions off a half-precision norm. It still rounds, as a Cast may be folded into it."""
    x, (_, weight, bias), (result,) = node.operands[0], node.inputs, node.outputs
    has_halves = any(each.dtype in dtypes.HALVES for each in (*node.operands, result))
    is_output = None in graph.readers(result)  # which is stored as it is
    if not has_halves or is_output or dtypes.widened(x.dtype) != FLOAT32:
        return None
    weight, bias = (None if each is None else p.widen(each) for each in (weight, bias))
    attributes = {**node.attributes, "dtype": dtypes.widened(result.dtype)}
    return p.round_to(_in_place_of(node, p.normalize(p.widen(x), weight, bias, **attributes)), result.dtype)


def _attention_in_float32(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Splits the conversions off half-precision attention. Its inputs are still rounded."""
    (result,) = node.outputs
    if result.dtype not in dtypes.HALVES:
        return None
    heads = [p.widen(p.round_to(each, each.dtype)) for each in node.operands[:3]]
    (y,) = record(DENSE_ATTENTION, [*heads, *node.inputs[3:]], [(FLOAT32, result.shape)], **node.attributes)
    return p.cast(_in_place_of(node, y), result.dtype)


def _in_place_of(node: Node, result: Tensor) -> Tensor:
    """Returns `result`, after crediting its node with the ONNX nodes that were fused into `node`."""
    if result.node is not None:
        result.node.replaced, node.replaced = node.replaced, ()
    return result


_WIDENING_RULES: Rules = {p.NORMALIZE: [_norm_in_float32], DENSE_ATTENTION: [_attention_in_float32]}


def _widen_constant(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Folds the conversion of a constant, such as a bias."""
    (x,) = node.operands
    is_foldable = x.constant is not None and x.size <= _LARGEST_WIDENED_CONSTANT
    return p.cast(x, FLOAT32) if is_foldable and node.outputs[0].dtype == FLOAT32 else None


def _skip_integer_type(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Replaces a cast to float32 of integers that were computed in float32, or of a sum of two such."""
    (x,) = node.operands
    if node.outputs[0].dtype != FLOAT32:
        return None
    if x.dtype != INT32 or not (terms := operands_if(x, "add")):
        return before_exact_cast(x)
    first, second = map(_exactly_in_float32, terms)
    return None if first is None or second is None else first + second  # rounded once, as the cast would


def _exactly_in_float32(x: Tensor) -> Tensor | None:
    """Returns int32 values in float32, if that is free and rounds none."""
    if x.constant is None:
        return before_exact_cast(x)
    values = p.known_value(x)
    return p.cast(x, FLOAT32) if np.all((values >= -FLOAT32_WHOLE) & (values <= FLOAT32_WHOLE)) else None


def _merge_scales(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Merges a constant factor, such as a batch norm's, into the scale of a dynamically quantized layer."""
    for scaled, factor in commuted_operands(node.outputs[0], "multiply"):
        if factor.constant is None or graph.readers(scaled) != [node]:
            continue
        for sums, scale in commuted_operands(scaled, "multiply"):
            for measured, fixed in commuted_operands(scale, "multiply"):
                is_layer = measured.node is not None and measured.node.primitive is CENTER_DYNAMICALLY
                if is_layer and fixed.constant is not None and _is_moderate(factor, scaled):
                    return sums * (measured * (fixed * factor))
    return None


def _is_moderate(factor: Tensor, scaled: Tensor) -> bool:
    """Whether a constant factor has fewer elements than `scaled`, and none that could overflow a scale."""
    is_smaller = factor.size < dims.upper_bound(scaled.size)
    return is_smaller and bool(np.all(np.abs(p.known_value(factor)) <= _LARGEST_MERGED_SCALE))


def _shorten_dynamic_quantization(plan: Plan) -> None:
    """Lets dynamic quantizations work in place, and skip the minimum after a ReLU, where they can."""
    readers = count_readers(plan.nodes, plan.outputs)
    for node in (node for node in plan.nodes if node.primitive is CENTER_DYNAMICALLY):
        (x,) = node.operands
        is_own = readers[x] == 1 and x.node is not None and x.node.primitive in (p.MAP, p.NORMALIZE)
        node.attributes = {"is_rectified": _is_rectified(x), "overwrites": is_own}


def _is_rectified(x: Tensor) -> bool:
    """Whether `x` is the result of a ReLU, or of a clip to bounds that are not negative."""
    if (pair := operands_if(x, "minimum")) and _is_non_negative_number(pair[1]):
        x = pair[0]
    return any(map(_is_non_negative_number, operands_if(x, "maximum")))


def _is_non_negative_number(x: Tensor) -> bool:
    return (value := scalar_value(x)) is not None and value >= 0
