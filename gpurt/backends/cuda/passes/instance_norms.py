"""Turns a layer norm over the time axis of a convolution's output into an instance norm.

Vocoders spell their adaptive instance norms that way. As a layer norm, one thread block would take each of a
few long rows, and the convolutions on both sides could not keep their channels last.
"""

from collections.abc import Callable

from gpurt import prims as p
from gpurt.plan.plan import Plan
from gpurt.plan.rewrites.graph import RewriteGraph, rewrite_plan
from gpurt.prims import Node, Tensor
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.group_norm import group_normalize

_KEEP_AXES = (*p.ELEMENTWISE, p.CONCAT, p.GATHER, p.SLICE)


def find_instance_norms(plan: Plan, declines: Callable[[Node], str | None]) -> None:
    signals: set[Tensor] = set()  # [batch, channels, time]
    norms: set[Node] = set()
    for node in (node for node in plan.nodes if node.outputs[0].rank == 3):
        if node.primitive is CONVOLVE or (
            node.primitive in _KEEP_AXES and signals.intersection(node.operands)
        ):
            signals.add(node.outputs[0])
        elif (
            node.primitive is p.NORMALIZE and node.attributes["center"] and signals.issuperset(node.operands)
        ):
            norms.add(node)

    def as_instance_norm(node: Node, graph: RewriteGraph) -> Tensor | None:
        if node not in norms:
            return None
        (x,), (result,) = node.operands, node.outputs
        return p.cast(group_normalize(x, x.shape[1], node.attributes["epsilon"]), result.dtype)

    if norms:
        rewrite_plan(plan, {p.NORMALIZE: [as_instance_norm]}, declines)
