"""Moves transposes below the reshapes and matmuls that would have to copy them.

`torch.nn.MultiheadAttention` swaps the batch and the sequence, and merges the batch with the heads, only to
undo both. Once the transposes meet they cancel, and five copies a layer go with them.
"""

from collections.abc import Callable

from gpurt import prims as p
from gpurt.backends.cuda.passes.horizontal_fusion import has_weights
from gpurt.plan.plan import Plan
from gpurt.plan.rewrites.graph import RewriteGraph, Rules, rewrite_plan
from gpurt.plan.rewrites.views import compose_permutations, compose_reshapes
from gpurt.plan.views import dense_layout
from gpurt.prims import Node, Tensor


def sink_transposes(plan: Plan, declines: Callable[[Node], str | None]) -> None:
    rules: Rules = {
        p.PERMUTE: [compose_permutations],
        p.RESHAPE: [compose_reshapes, _skip_merged_axes],
        p.MATMUL: [_multiply_rows_in_memory_order],
    }
    rewrite_plan(plan, rules, declines)


def _skip_merged_axes(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Rewrites reshape, permute, reshape as reshape, permute. The first reshape may have needed a copy."""
    permuted = node.operands[0].made_by(p.PERMUTE)
    return _transposed_last(node.outputs[0]) if permuted and permuted[0].made_by(p.RESHAPE) else None


def _transposed_last(x: Tensor) -> Tensor | None:
    """Returns a reshape of a permute as a permute of a reshape, or None if it merges what was apart."""
    source, axes = p.unpermuted(p.unreshaped(x))
    view = dense_layout(source).permute(axes).reshape(x.shape)
    if view is None or not view.permute(order := view.order).is_dense:
        return None
    if view.is_dense:
        return p.reshape(source, x.shape)
    stored = p.reshape(source, [x.shape[axis] for axis in order])
    return p.permute(stored, [order.index(axis) for axis in range(x.rank)])


def _multiply_rows_in_memory_order(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Rewrites `permute(x) @ weights` as `permute(x @ weights)`, if the permute only reorders rows."""
    x, weights = node.operands
    if not has_weights(node) or x.rank < 3 or node.attributes or not p.unreshaped(x).made_by(p.PERMUTE):
        return None
    transposed = x if x.made_by(p.PERMUTE) else _transposed_last(x)
    source, axes = p.unpermuted(x if transposed is None else transposed)
    if axes[-1] != x.rank - 1 or dense_layout(source).permute(axes).is_dense:
        return None
    return p.permute(p.matmul(source, weights), axes)
