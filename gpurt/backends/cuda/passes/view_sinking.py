"""Moves transposes and reshapes below the elementwise chain that reads them.

`chain(transpose(gemm), other)` becomes `transpose(chain(gemm, inverse_transpose(other)))`. Views are free,
and the chain is now next to its producer, whose epilogue it can be.
"""

from collections.abc import Callable, Sequence

from gpurt import dims
from gpurt import prims as p
from gpurt.plan.elementwise_fusion import CHAIN, ElementwiseChain, fuse_elementwise, is_immediate
from gpurt.plan.plan import Plan
from gpurt.plan.rewrites.graph import RewriteGraph, rewrite_plan
from gpurt.plan.rewrites.matching import kind_of
from gpurt.plan.views import StridedView, dense_layout
from gpurt.prims import Node, Tensor
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.quantization import INTEGER_MATMUL
from gpurt.prims.tape import record

_TAKE_EPILOGUES = (p.MATMUL, p.QUANTIZED_MATMUL, INTEGER_MATMUL, CONVOLVE)


def sink_views(plan: Plan, declines: Callable[[Node], str | None]) -> None:
    """Moves views below elementwise chains where that lets a chain fuse with its producer."""
    fused = fuse_elementwise(plan.nodes, plan.outputs)
    chains = {node.outputs[0]: node.attributes["chain"] for node in fused if node.primitive is CHAIN}

    def sink(node: Node, graph: RewriteGraph) -> Tensor | None:
        chain: ElementwiseChain | None = chains.get(node.outputs[0])
        readers = [each.primitive for each in graph.readers(chain.result) if each] if chain else []
        if chain is None or p.NORMALIZE in readers:
            return None  # the norm's kernel computes it
        paths = [path for x in chain.operands if (path := _views_from_producer(x, chain, graph)) is not None]
        if not all(paths):
            return None  # it is an epilogue already
        return next((x for path in paths if (x := _chain_before_views(chain, path)) is not None), None)

    rewrite_plan(plan, {kind_of(chain.nodes[-1]): [sink] for chain in chains.values()}, declines)


def _views_from_producer(x: Tensor, chain: ElementwiseChain, graph: RewriteGraph) -> list[Node] | None:
    """Returns the views from a node that could fuse the chain to `x`, if nothing else reads them."""
    if not dims.same_shape(x.shape, chain.result.shape) or not set(graph.readers(x)) <= set(chain.nodes):
        return None
    views: list[Node] = []
    while x.node is not None and x.node.primitive in (p.PERMUTE, p.RESHAPE):
        views.insert(0, x.node)
        (x,) = x.node.operands
        if len(graph.readers(x)) > 1:
            return None
    producers = (*_TAKE_EPILOGUES, *(p.ELEMENTWISE if views else ()))
    return views if x.node is not None and x.node.primitive in producers else None


def _chain_before_views(chain: ElementwiseChain, views: Sequence[Node]) -> Tensor | None:
    """Records the chain on the views' source, then the views. Returns None if that needs a copy."""
    source, viewed = views[0].operands[0], views[-1].outputs[0]
    moved = {viewed: source}
    for operand in (each for each in chain.operands if each is not viewed):
        is_whole = dims.same(operand.size, viewed.size) and not is_immediate(operand)
        undone = None if is_whole and _needs_copy(views) else _invert_views(operand, views)
        if undone is None:
            return None
        moved[operand] = undone
    for node in chain.nodes:
        operands, (old,) = [moved[each] for each in node.operands], node.outputs
        shape = p.broadcast_shapes(*(each.shape for each in operands))
        (moved[old],) = record(node.primitive, operands, [(old.dtype, shape)], **node.attributes)
        made = moved[old].node
        assert made is not None
        made.origin, made.replaced = node.origin, node.replaced
    result = moved[chain.result]
    for view in views:
        result = (p.permute if view.primitive is p.PERMUTE else p.reshape)(result, **view.attributes)
    return result


def _needs_copy(views: Sequence[Node]) -> bool:
    """Whether applying the views to a dense tensor needs a copy."""
    view: StridedView | None = dense_layout(views[0].operands[0])
    for node in views:
        view = view and (view.permute if node.primitive is p.PERMUTE else view.reshape)(**node.attributes)
    return view is None


def _invert_views(operand: Tensor, views: Sequence[Node]) -> Tensor | None:
    """Applies the views' inverse to an operand without expanding its broadcasts, or returns None."""
    while broadcasting := operand.made_by(p.BROADCAST):
        operand = broadcasting[0]
    if dims.same(operand.size, 1):
        return operand if operand.rank == 0 else p.reshape(operand, ())
    for node in reversed(views):
        (before,), (after,) = node.operands, node.outputs
        if node.primitive is p.PERMUTE:
            padded = p.reshape(operand, (*[1] * (after.rank - operand.rank), *operand.shape))
            operand = p.permute(padded, [node.attributes["axes"].index(axis) for axis in range(after.rank)])
            continue
        spread = dense_layout(operand).broadcast(after.shape).reshape(before.shape)
        if spread is None:
            return None
        axes = zip(spread.shape, spread.strides, strict=True)
        operand = p.reshape(operand, [1 if dims.same(stride, 0) else size for size, stride in axes])
    return operand
