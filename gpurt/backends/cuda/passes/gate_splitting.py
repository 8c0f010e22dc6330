"""Splits a matmul whose two halves meet in one elementwise chain, as in `value, gate = linear(x).chunk(2)`.

The two matmuls then fuse as a gated MLP's do, and neither half is stored.
"""

from collections.abc import Callable

from gpurt import dims
from gpurt import prims as p
from gpurt.backends.cuda.passes.horizontal_fusion import MATMULS, LinearLayer, as_linear, has_weights
from gpurt.plan.elementwise_fusion import CHAIN, fuse_elementwise
from gpurt.plan.plan import Plan
from gpurt.plan.rewrites.graph import RewriteGraph, rewrite_plan
from gpurt.prims import Node, Tensor


def split_gates(plan: Plan, declines: Callable[[Node], str | None]) -> None:
    """Splits each projection that is chunked into a value and a gate into two matmuls."""
    chains = (node for node in fuse_elementwise(plan.nodes, plan.outputs) if node.primitive is CHAIN)
    chain_of = {member: node for node in chains for member in node.attributes["chain"].nodes}

    def split(node: Node, graph: RewriteGraph) -> Tensor | None:
        linear = as_linear(node, graph) if has_weights(node) else None
        halves = [] if linear is None else _halves(linear.result, graph)
        readers = {reader and chain_of.get(reader) for half in halves for reader in graph.readers(half)}
        if linear is not None and len(readers) == 1 and None not in readers:
            width = int(halves[0].shape[-1])
            for start, half in zip((0, width), halves, strict=True):
                graph.replace(half, _columns(linear, start, width))
        return None

    rewrite_plan(plan, {primitive: [split] for primitive in MATMULS}, declines)


def _halves(whole: Tensor, graph: RewriteGraph) -> list[Tensor]:
    """Returns the two halves of the last axis, in order, if those slices are the only readers."""
    readers, width = graph.readers(whole), whole.shape[-1] // 2
    slices = [node for node in readers if node is not None and node.primitive is p.SLICE]
    if len(readers) != 2 or len(slices) != 2 or not all(dims.is_static(each.attributes) for each in slices):
        return []
    slices.sort(key=lambda node: node.attributes["start"])
    wanted = [{"axis": whole.rank - 1, "start": start, "count": width, "step": 1} for start in (0, width)]
    return [node.outputs[0] for node in slices] if [node.attributes for node in slices] == wanted else []


def _columns(linear: LinearLayer, start: int, count: int) -> Tensor:
    """Records the linear layer for only a range of its output columns."""
    matmul = linear.matmul
    x, *weights = matmul.operands
    if matmul.primitive is p.MATMUL:
        result = p.matmul(x, p.narrow(weights[0], 1, start, count))
    else:
        values, scales, *zeros = (p.narrow(each, 0, start, count) for each in weights)
        result = p.quantized_matmul(x, values, scales, zeros[0] if zeros else None, **matmul.attributes)
    return result if linear.bias is None else result + p.narrow(linear.bias, 0, start, count)
