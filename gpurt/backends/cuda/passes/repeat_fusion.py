"""Joins repeats along several axes, as in nearest upsampling, so that they take one copy.

numpy is faster with a copy for each axis, so operators write them that way.
"""

from collections.abc import Callable

from gpurt import dims
from gpurt import prims as p
from gpurt.plan.plan import Plan
from gpurt.plan.rewrites.graph import RewriteGraph, rewrite_plan
from gpurt.plan.rewrites.matching import operands_if
from gpurt.plan.rewrites.views import compose_reshapes
from gpurt.prims import Node, Tensor


def fuse_repeats(plan: Plan, declines: Callable[[Node], str | None]) -> None:
    """Merges successive repeats into one broadcast and one reshape."""
    rewrite_plan(plan, {p.BROADCAST: [_broadcast_before_merging], p.RESHAPE: [compose_reshapes]}, declines)


def _broadcast_before_merging(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Moves the outer broadcast of `broadcast(reshape(broadcast(x)))` above the reshape, which copies."""
    (merged,), shape = node.operands, node.attributes["shape"]
    spread = p.unreshaped(merged)
    merges_axes = _count_non_unit_axes(merged) < _count_non_unit_axes(spread)
    if not (merges_axes and operands_if(spread, p.BROADCAST) and merged.rank == len(shape)):
        return None
    grown = [axis for axis, size in enumerate(shape) if not dims.same(size, merged.shape[axis])]
    if len(grown) != 1 or not dims.same(merged.shape[grown[0]], 1) or len(graph.readers(merged)) > 1:
        return None
    outer = dims.product(shape[: grown[0]])
    for cut in range(spread.rank):
        before, after = spread.shape[:cut], spread.shape[cut:]
        if dims.same(dims.product(before), outer):
            return p.reshape(p.broadcast(p.unsqueeze(spread, cut), (*before, shape[grown[0]], *after)), shape)
    return None


def _count_non_unit_axes(tensor: Tensor) -> int:
    return sum(not dims.same(size, 1) for size in tensor.shape)
