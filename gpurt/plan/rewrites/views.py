"""Simplifies chains of reshapes, transposes and slices, which exporters and other rules leave."""

from gpurt import dims
from gpurt import prims as p
from gpurt.plan.rewrites.graph import RewriteGraph
from gpurt.plan.rewrites.matching import commuted_operands, operands_if, part_under_slice
from gpurt.prims import Node, Tensor


def compose_permutations(node: Node, graph: RewriteGraph) -> Tensor | None:
    (x,) = node.operands
    return p.permute(x, **node.attributes) if x.made_by(p.PERMUTE) else None


def compose_reshapes(node: Node, graph: RewriteGraph) -> Tensor | None:
    (x,) = node.operands
    return p.reshape(x, **node.attributes) if x.made_by(p.RESHAPE) else None


def join_adjacent_slices(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Rewrites a concat of adjacent slices of one tensor as one slice."""
    axis = node.attributes["axis"]
    parts: list[Tensor] = []
    for part in node.operands:
        joined = _joined(parts[-1], part, axis) if parts else None
        if joined is None:
            parts.append(part)
        else:
            parts[-1] = joined
    return p.concat(parts, axis) if len(parts) < len(node.operands) else None


def _joined(before: Tensor, after: Tensor, axis: int) -> Tensor | None:
    """Returns one slice that covers two adjacent slices of a tensor, or None."""
    first, second = before.made_by(p.SLICE), after.made_by(p.SLICE)
    if first is None or second is None or first[0] is not second[0]:
        return None
    source, start, count = first[0], first[1]["start"], first[1]["count"]
    is_along = all((where["axis"], where["step"]) == (axis, 1) for _, where in (first, second))
    if is_along and dims.same(start + count, second[1]["start"]):
        return p.narrow(source, axis, start, count + second[1]["count"])
    return None


def slice_one_part(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Rewrites a slice that lies within one input of a concat as a slice of that input."""
    where = node.attributes
    found = part_under_slice(node.operands[0], **where)
    return found and p.narrow(found[0], where["axis"], found[1], where["count"])


def simplify_merged_transpose(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Rewrites reshape, transpose, reshape as one swap of the last two axes, which needs no copy.

    The dynamo exporter merges the leading axes in order to transpose.
    """
    (swapped,), shape = node.operands, node.attributes["shape"]
    merged, axes = p.unpermuted(swapped)
    is_swap = merged.rank >= 2 and axes == (*range(merged.rank - 2), merged.rank - 1, merged.rank - 2)
    if not (is_swap and operands_if(merged, p.RESHAPE) and dims.same_shape(swapped.shape[-2:], shape[-2:])):
        return None
    return p.swap_axes(p.reshape(merged, (*shape[:-2], *merged.shape[-2:])))


def unflatten_matmul(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Removes the reshapes around a Gemm, which would keep it from fusing with its norm and epilogue."""
    (flat,), shape = node.operands, node.attributes["shape"]
    sums = commuted_operands(flat, "add")
    rows = [(x, bias) for x, bias in sums if bias.constant is not None and bias.rank == 1]
    matmul, bias = rows[0] if rows else (flat, None)
    factors = operands_if(matmul, p.MATMUL)
    has_weights = factors and factors[1].constant is not None
    if not has_weights or flat.rank != 2 or not dims.same_shape(matmul.shape, flat.shape):
        return None
    is_unflattening = len(shape) > 2 and dims.same(shape[-1], flat.shape[1]) and factors[0].made_by(p.RESHAPE)
    if not is_unflattening or any(len(graph.readers(each)) > 1 for each in (matmul, flat)):
        return None
    result = p.matmul(p.reshape(factors[0], (*shape[:-1], factors[0].shape[1])), factors[1])
    return result if bias is None else result + bias
