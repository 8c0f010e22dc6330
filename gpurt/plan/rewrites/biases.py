"""Simplifies and deduplicates the masks of attention nodes that are already fused."""

import math
from dataclasses import replace

from gpurt import prims as p
from gpurt.plan.rewrites import masks
from gpurt.plan.rewrites.graph import RewriteGraph
from gpurt.plan.rewrites.matching import scalar_value
from gpurt.prims import Node, Tensor
from gpurt.prims.attention.dense import DenseAttention, DenseAttentionSettings, dense_attention_masks


def simplify_mask(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Reduces an Attention operator's full boolean mask to a causal flag and what remains of it."""
    query, key, value = node.operands[:3]
    bias, lengths = node.inputs[3:5]
    scoring: DenseAttentionSettings = node.attributes["scoring"]
    if node not in graph.traced or bias is None or (lengths, scoring.behind, scoring.ahead) != (None,) * 3:
        return None
    choice = masks.as_fill_mask(bias)
    if choice is None or scalar_value(choice.fill) != -math.inf:
        return None
    kv_length = key.shape[1]
    masking = masks.combine([bias], query.shape[1], kv_length)
    bias, diagonal = masking.bias, masking.diagonal
    bias = None if bias is None else p.broadcast(bias, (*bias.shape[:3], kv_length))
    scoring, offset = (scoring, 0) if diagonal is None else (replace(scoring, ahead=0), diagonal)
    return DenseAttention(query, key, value, bias, None, scoring, offset).output()


def share_masks(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Makes attention layers share one bias or fill, which exporters compute again for each."""
    for mask in dense_attention_masks(node):
        if mask.node is not None:
            first = graph.first_equivalent(mask)
            if first is not mask and graph.readers(mask) == [node]:
                graph.replace(mask, first)
    return None
