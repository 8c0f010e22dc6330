"""Lets the batch entries that repeat one key and value share them, as the beams of a search do."""

from gpurt import dims
from gpurt import prims as p
from gpurt.plan.rewrites.graph import RewriteGraph
from gpurt.plan.rewrites.matching import operands_if
from gpurt.prims import Node, Tensor
from gpurt.prims.attention.dense import DenseAttention


def share_repeated_kv(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Rewrites attention on keys and values that repeat along the batch as grouped-query attention.

    The entries that have one key become a group of query heads, so it is read once and never copied.
    """
    query, bias, lengths, fill = node.operands[0], *node.inputs[3:]
    keys, values = map(_unrepeated_batch, node.operands[1:3])
    if keys is None or values is None or keys[1] != values[1] or lengths is not None:
        return None
    (key, copies), (value, _) = keys, values
    batch, (_, width, heads, _) = key.shape[0], query.shape

    def fold(x: Tensor) -> Tensor:
        """Turns [batch * copies, heads, ...] into [batch, heads * copies, ...]. Either axis may be 1."""
        if dims.same_shape(x.shape[:2], (1, 1)):
            return x
        outer, inner = (1, 1) if dims.same(x.shape[0], 1) else (batch, copies), x.shape[2:]
        split = p.broadcast(p.reshape(x, (*outer, *x.shape[1:])), (outer[0], copies, heads, *inner))
        return p.reshape(p.swap_axes(split, 1, 2), (outer[0], heads * copies, *inner))

    query = p.swap_axes(fold(p.swap_axes(query, 1, 2)), 1, 2)
    bias, fill = (None if mask is None else fold(mask) for mask in (bias, fill))
    scoring, offset = node.attributes["scoring"], node.attributes["offset"]
    with graph.forbid_decomposition():
        output = DenseAttention(query, key, value, bias, None, scoring, offset, fill).output()
    split = p.reshape(output, (batch, width, heads, copies, value.shape[3]))
    return p.reshape(p.permute(split, (0, 3, 1, 2, 4)), node.outputs[0].shape)


def _unrepeated_batch(x: Tensor) -> tuple[Tensor, int] | None:
    """Returns `x` as it was before each batch entry was repeated a fixed number of times, and that number."""
    merged, axes = p.unpermuted(x)
    if (operands := operands_if(merged, p.BROADCAST)) and operands[0].shape == merged.shape:
        (merged,) = operands  # it only renames sizes that a guard holds equal
    repeated = p.unreshaped(merged)
    sources = operands_if(repeated, p.BROADCAST)
    if not sources or axes[0] != 0 or not dims.same_shape(repeated.shape[2:], merged.shape[1:]):
        return None
    (batch, copies, *inner), (source,) = repeated.shape, sources
    if not (isinstance(copies, int) and dims.same_shape(source.shape, (batch, 1, *inner))):
        return None
    return p.permute(p.reshape(source, (batch, *inner)), axes), copies
