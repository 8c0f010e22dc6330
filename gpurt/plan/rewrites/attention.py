"""Fuses two matmuls with a softmax between them into the attention primitive.

The fused primitive is strict: it returns the graph's result for fully masked rows, NaN and infinities too.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpurt import dims
from gpurt import prims as p
from gpurt.dims import Dim, Shape
from gpurt.dtypes import FLOAT32, FLOAT64, DType, widened
from gpurt.plan.plan import nodes_between
from gpurt.plan.rewrites import masks
from gpurt.plan.rewrites.graph import NearMiss, RewriteGraph
from gpurt.plan.rewrites.masks import FillMask
from gpurt.plan.rewrites.matching import MAX_DEPTH, operands_if, same_rows, scalar_value, scaled, unwidened
from gpurt.plan.rewrites.scores import ScoreFormula, match_scores
from gpurt.plan.views import dense_layout
from gpurt.prims import Node, Tensor
from gpurt.prims.attention.dense import DenseAttention, DenseAttentionSettings

# A query or a key that needs a stronger factor than this could overflow their matmul without it.
_LARGEST_FOLDED = 256


def fuse_attention(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Rewrites `softmax(scores) @ value` as attention, if `node` is that matmul."""
    weights = same_rows(node.operands[0])
    guarded = _before_nan_guard(weights)
    probabilities = weights if guarded is None else same_rows(guarded)
    if probabilities.node is None or probabilities.node.primitive is not p.SOFTMAX:
        return None
    scores = match_scores(probabilities.node.operands[0])
    if scores is None or any(dims.same(each.size, 0) for each in (*node.operands, *scores.factors)):
        return None
    try:
        return _build_attention(graph, node, scores, is_guarded=guarded is not None)
    except NearMiss as miss:
        raise NearMiss(f"it is not fused as attention, because {miss}") from None


def _before_nan_guard(weights: Tensor) -> Tensor | None:
    """Returns `x` if `weights` is `where(isnan(x), 0, x)`, as PyTorch writes for fully masked rows."""
    parts = operands_if(weights, p.WHERE)
    negated = operands_if(parts[0], "not") if parts and scalar_value(parts[1]) == 0 else []
    compared = operands_if(negated[0], "equal") if negated else []
    return parts[2] if compared and all(unwidened(each) is unwidened(parts[2]) for each in compared) else None


def _build_attention(graph: RewriteGraph, node: Node, scores: ScoreFormula, *, is_guarded: bool) -> Tensor:
    """Builds the fused attention that replaces `node`, or raises `NearMiss` with the obstacle."""
    (weights, value), (result,), qk = node.operands, node.outputs, scores.qk
    query, key = scores.factors
    q_length, kv_length = qk.shape[-2:]
    if scores.obstacle:
        raise NearMiss(scores.obstacle)
    operands = [query, key, value, *scores.mask_operands]
    shapes = [weights.shape, *(shape for _, shape in scores.masks)]
    if graph.escapes(result, operands):
        raise NearMiss("something else reads its scores or its probabilities")
    if not all(dims.same_shape(shape[-2:], (q_length, kv_length)) for shape in shapes):
        raise NearMiss("its scores change shape between the matmuls")
    if not dims.same_shape(weights.shape[:-1], result.shape[:-1]):
        raise NearMiss("its probabilities are broadcast over several values")
    if not dims.is_static((query.shape[-1], value.shape[-1])):
        raise NearMiss("the size of its heads changes from run to run")

    batch_heads = _BatchHeads.from_scores(scores)
    applied = [batch_heads.reshape_mask(masks.unrounded(mask), shape) for mask, shape in scores.masks]
    masking = masks.combine(applied, q_length, kv_length)
    (query, query_scale), (key, key_scale) = _unscaled(query), _unscaled(key)
    query, key = (batch_heads.reshape(each, qk.shape) for each in (query, p.swap_axes(key)))
    key, value = _unrepeated_kv(key, batch_heads.reshape(unwidened(value), result.shape), batch_heads)
    query = p.broadcast(query, (*batch_heads, *query.shape[2:]))

    dtype, given = result.dtype, [each for each in (masking.bias, masking.fill) if each is not None]
    if any(each.outputs[0].dtype == FLOAT64 for each in nodes_between([result], operands)):
        dtype = FLOAT64
    elif {query.dtype, key.dtype} != {dtype}:
        dtype = FLOAT32
    is_narrow = all(masks.narrowed(each, dtype) is not None for each in given)
    mask_dtype = dtype if is_narrow else widened(dtype)
    bias, fill = (_as_operand(each, mask_dtype, kv_length) for each in (masking.bias, masking.fill))
    scoring = DenseAttentionSettings(
        scale=scores.scale * query_scale * key_scale,
        softcap=scores.softcap,
        ahead=None if masking.diagonal is None else 0,
        unseen=0.0 if is_guarded else math.nan,
        is_strict=True,
        future_bias=masking.future_bias,
        future_fill=masking.future_fill,
    )
    query, key, value = (p.swap_axes(p.cast(each, dtype), 1, 2) for each in (query, key, value))
    offset = 0 if masking.diagonal is None else masking.diagonal
    with graph.forbid_decomposition():
        output = DenseAttention(query, key, value, bias, None, scoring, offset, fill).output()
    return p.reshape(p.swap_axes(p.cast(output, result.dtype), 1, 2), result.shape)


def _as_operand(mask: Tensor | None, dtype: DType, kv_length: Dim) -> Tensor | None:
    """Casts a bias or a fill to `dtype`, and broadcasts its last axis over all the keys."""
    if mask is None:
        return None
    mask = p.cast(mask, dtype) if (narrow := masks.narrowed(mask, dtype)) is None else narrow
    return p.broadcast(mask, (*mask.shape[:3], kv_length))


class _BatchHeads(NamedTuple):
    """The leading axes of the scores, folded into a batch and heads."""

    batch: Dim
    heads: Dim

    @classmethod
    def from_scores(cls, scores: ScoreFormula) -> "_BatchHeads":
        """Infers the batch and the heads, which some models merge for the matmuls but not for the mask."""
        query = scores.factors[0]
        leading = scores.qk.shape[:-2]
        shapes = (*(shape for _, shape in scores.masks), scores.qk.shape, p.unreshaped(query).shape)
        for *outer, heads in (shape[:-2] for shape in shapes if len(shape) >= 4):
            if isinstance(heads, int) and dims.same(dims.product(outer) * heads, dims.product(leading)):
                return cls(dims.product(outer), heads)
        return cls(dims.product(leading), 1)

    def reshape(self, x: Tensor, context: Shape) -> Tensor:
        """Reshapes `x`, which broadcasts to `context`, to [batch, heads, ...], keeping broadcast axes."""
        leading, matrix = context[:-2], (1, 1, *x.shape)[-2:]
        own = (*[1] * len(context), *x.shape)[-len(context) : -2]
        has_heads = bool(leading) and dims.same(leading[-1], self.heads)
        if dims.same(dims.product(own), 1) or (has_heads and dims.same(dims.product(own[:-1]), 1)):
            return p.reshape(x, (1, dims.product(own), *matrix))
        heads = own[-1:] if has_heads else ()
        whole = p.broadcast(x, (*leading[: len(leading) - len(heads)], *heads, *matrix))
        return p.reshape(whole, (self.batch, *(heads or [self.heads]), *matrix))

    def reshape_mask(self, mask: Tensor | FillMask, context: Shape) -> Tensor | FillMask:
        if isinstance(mask, FillMask):
            return mask._replace(condition=self.reshape(mask.condition, context))
        return self.reshape(mask, context)


def _unscaled(x: Tensor, depth: int = MAX_DEPTH) -> tuple[Tensor, float]:
    """Splits a query or a key into the unscaled tensor and its constant factor."""
    x = unwidened(x)
    if depth and (scaling := scaled(x)):
        source, factor = _unscaled(scaling[0], depth - 1)
        factor *= scaling[1]
        return (source, factor) if 1 / _LARGEST_FOLDED <= abs(factor) <= _LARGEST_FOLDED else (x, 1)
    for primitive, view in ((p.RESHAPE, p.reshape), (p.PERMUTE, p.permute)):
        if depth and (made := x.made_by(primitive)):
            source, factor = _unscaled(made[0], depth - 1)
            return (x, 1) if source is made[0] else (view(source, **made[1]), factor)
    return x, 1


def _unrepeated_kv(key: Tensor, value: Tensor, batch_heads: _BatchHeads) -> Iterator[Tensor]:
    """Returns the key and the value for the whole batch, undoing grouped-query attention's repeat."""
    pair = [_unrepeated(key), _unrepeated(value)]
    groups = pair[0].shape[1]
    if not dims.same(groups, pair[1].shape[1]):
        pair, groups = [key, value], batch_heads.heads
    return (p.broadcast(each, (batch_heads.batch, groups, *each.shape[2:])) for each in pair)


def _unrepeated(x: Tensor) -> Tensor:
    """Returns a key or a value as it was before its heads were repeated, or else `x` itself."""
    merged, axes = p.unpermuted(x)
    repeated, axis = p.unreshaped(merged), axes[1]
    (source,) = operands_if(repeated, p.BROADCAST) or [repeated]
    spread = dense_layout(source).broadcast(repeated.shape)
    axes_of_spread = zip(spread.shape, spread.strides, strict=True)
    copies = dims.product(size for size, step in axes_of_spread if dims.same(step, 0))
    before, (heads, *after) = merged.shape[:axis], merged.shape[axis:]
    if not isinstance(copies, int) or not isinstance(heads, int) or copies <= 1 or heads % copies:
        return x
    grouped = spread.reshape((*before, heads // copies, copies, *after))
    if grouped is None or not dims.same(grouped.strides[axis + 1], 0):
        return x
    return p.permute(p.reshape(source, (*before, heads // copies, *after)), axes)
