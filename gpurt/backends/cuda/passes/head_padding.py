"""Pads attention's heads with zeros to a size that the fused kernels take.

Three small copies cost far less than the scores that the decomposition would store.
"""

from collections.abc import Callable

from gpurt import dims
from gpurt import prims as p
from gpurt.plan.plan import Plan
from gpurt.plan.rewrites.graph import RewriteGraph, rewrite_plan
from gpurt.prims import Node, Tensor
from gpurt.prims.attention.dense import DENSE_ATTENTION
from gpurt.prims.padding import pad
from gpurt.prims.tape import record

HEAD_MULTIPLE = 8


def padded_head_size(node: Node) -> int:
    """Returns the one size that a dense attention's queries, keys and values have after this pass."""
    query, _, value = node.operands[:3]
    return dims.round_up(max(int(query.shape[3]), int(value.shape[3])), HEAD_MULTIPLE)


def pad_heads(plan: Plan, declines: Callable[[Node], str | None]) -> None:
    if any(node.primitive is DENSE_ATTENTION for node in plan.nodes):
        rewrite_plan(plan, {DENSE_ATTENTION: [_with_padded_heads]}, declines)


def _with_padded_heads(node: Node, graph: RewriteGraph) -> Tensor | None:
    size, operands, (result,) = padded_head_size(node), node.operands[:3], node.outputs
    if all(x.shape[3] == size for x in operands):
        return None
    inputs = [*(pad(x, 3, 0, size - x.shape[3]) for x in operands), *node.inputs[3:]]
    (padded,) = record(
        DENSE_ATTENTION, inputs, [(result.dtype, (*result.shape[:3], size))], **node.attributes
    )
    return p.narrow(padded, 3, 0, result.shape[3])
