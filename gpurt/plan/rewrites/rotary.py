"""Fuses rotary embeddings that are written as `x * cos + rotate_half(x) * sin`, with a concat.

The concat becomes a reversed view, so the whole formula is one elementwise chain. It rounds as before.
"""

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.plan.rewrites.graph import NearMiss, RewriteGraph
from gpurt.plan.rewrites.matching import commuted_operands, operands_if
from gpurt.prims import Node, Tensor


def fuse_rotary(node: Node, graph: RewriteGraph) -> Tensor | None:
    (result,) = node.outputs
    for straight, crossed in commuted_operands(result, "add"):
        for partners, sin in commuted_operands(crossed, "multiply"):
            for x, cos in commuted_operands(straight, "multiply"):
                axis = _pair_axis(partners, x)
                if axis is None or x.dtype not in dtypes.FLOATS or not dims.same_shape(x.shape, result.shape):
                    continue
                if not all(dims.same_shape(each.shape[-1:], x.shape[-1:]) for each in (cos, sin)):
                    continue
                if graph.escapes(result, [x, cos, sin]):
                    raise NearMiss("it is not fused as RoPE, because something else reads a part of it")
                return _rotated(x, cos, sin, axis)
    return None


def _pair_axis(partners: Tensor, x: Tensor) -> int | None:
    """Returns -2 if `partners` swaps the halves of `x`, -1 if it swaps neighbours, and else None.

    That is the axis that holds a pair, when the channels are seen as a matrix.
    """
    joined = p.unreshaped(partners)
    parts = operands_if(joined, p.CONCAT) if joined.node is not None else []
    is_alike = dims.same_shape(partners.shape, x.shape)
    if len(parts) != 2 or not is_alike or not dims.always_multiple(x.shape[-1], 2):
        return None
    half = x.shape[-1] // 2
    negated = operands_if(p.unreshaped(parts[0]), "negate")
    if not negated or joined.node is None or joined.node.attributes["axis"] != joined.rank - 1:
        return None
    for axis, second, step, width in ((-2, half, 1, half), (-1, 1, 2, 1)):
        if dims.same(parts[0].shape[-1], width) and all(
            _is_channels(part, x, start, half, step) for part, start in ((negated[0], second), (parts[1], 0))
        ):
            return axis
    return None


def _is_channels(part: Tensor, x: Tensor, start: dims.Dim, count: dims.Dim, step: int) -> bool:
    """Whether `part` is that slice of the last axis of `x`."""
    source, where = p.unreshaped(part).made_by(p.SLICE) or (None, {})
    found = [where[name] for name in ("axis", "start", "count", "step")] if source is x else []
    return dims.same_shape(found, (x.rank - 1, start, count, step))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, axis: int) -> Tensor:
    """Builds the rotary embedding with a flipped view in place of the concat."""
    half = x.shape[-1] // 2
    matrix, signs = ((2, half), [[-1], [1]]) if axis == -2 else ((half, 2), [-1, 1])
    pairs, cos, sin = (p.reshape(each, (*each.shape[:-1], *matrix)) for each in (x, cos, sin))
    return p.reshape(pairs * cos + p.flip(pairs, axis) * (sin * p.literal(signs, x.dtype)), x.shape)
