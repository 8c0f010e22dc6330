"""Fuses multi-scale deformable attention: GridSample at each level, a concat, a product and a sum.

Each level becomes one weighted sampling, so the samples, which are many times the result, are never stored.
"""

import functools
import operator

from gpurt import dims
from gpurt import prims as p
from gpurt.dims import Dim, Shape
from gpurt.dtypes import FLOAT32
from gpurt.plan.rewrites.graph import NearMiss, RewriteGraph
from gpurt.plan.rewrites.matching import commuted_operands, operands_if
from gpurt.prims import Node, Tensor
from gpurt.prims.grid_sample import GRID_SAMPLE, sample_bilinearly


def fuse_deformable_attention(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Rewrites `sum(samples * weights)` over the points of [images, channels, queries, points]."""
    (product,), (result,) = node.operands, node.outputs
    if (node.attributes["op"], node.attributes["axes"], product.rank) != ("sum", (3,), 4):
        return None
    images, _, queries, points = product.shape
    for samples, weights in commuted_operands(product, "multiply"):
        levels = _levels(samples) if dims.same_shape(samples.shape, product.shape) else []
        if levels and dims.same_shape(weights.shape, (images, 1, queries, points)):
            break
    else:
        return None
    if graph.escapes(result, [weights, *(each for level, _ in levels for each in level.operands)]):
        raise NearMiss("it is not fused as deformable attention, because something else reads its samples")
    leading = _batch_and_heads(levels[0][0].operands[0])
    weights = p.reshape(p.widen(weights), (*leading, queries, points))
    sums: list[Tensor] = []
    first: Dim = 0
    for level, count in levels:
        sums.append(_weighted_sampling(level, p.narrow(weights, 3, first, count)))
        first += count
    return p.reshape(p.permute(functools.reduce(operator.add, sums), (0, 2, 3, 1)), result.shape)


def _levels(samples: Tensor) -> list[tuple[Node, Dim]]:
    """Returns each sampling that makes up the last axis, with its number of points, or else nothing."""
    outer, joined = samples.shape[:3], p.unreshaped(samples)
    concat = joined.made_by(p.CONCAT)
    is_along_points = concat and concat[1]["axis"] == 3 and dims.same_shape(joined.shape[:3], outer)
    levels = []
    for part in operands_if(joined, p.CONCAT) if is_along_points else [samples]:
        level = _sampling_of(part, outer)
        if level is None:
            return []
        levels.append((level, dims.product(part.shape[3:])))
    return levels


def _sampling_of(part: Tensor, outer: Shape) -> Node | None:
    """Returns the plain sampling whose result, with channels first, `part` is a reshape of."""
    sampled, axes = p.unpermuted(p.unreshaped(part))
    node = sampled.node
    if node is None or node.primitive is not GRID_SAMPLE or axes != (0, 2, 3, 1):
        return None
    images, _, groups, channels = sampled.shape
    is_plain = node.inputs[2] is None and dims.same(groups, 1)
    fits = dims.same_shape((images, channels), outer[:2]) and dims.same_shape(part.shape[:3], outer)
    return node if is_plain and fits else None


def _batch_and_heads(x: Tensor) -> tuple[Dim, Dim]:
    """Splits the images into the batch and the heads that the model merged for GridSample, with a copy."""
    images, unmerged = x.shape[0], p.unreshaped(p.unpermuted(x)[0])
    batch = dims.product(unmerged.shape[:1])
    heads = dims.exact_quotient(images, batch)
    return (images, 1) if heads is None else (batch, heads)


def _weighted_sampling(level: Node, weights: Tensor) -> Tensor:
    """Samples one level again, summed over its points with `weights` [batch, heads, queries, points]."""
    x, grid = level.operands
    planes = p.permute(x, (0, 1, 4, 2, 3))
    x = p.permute(p.reshape(planes, (*weights.shape[:2], *planes.shape[2:])), (0, 1, 3, 4, 2))
    grid = p.reshape(grid, (*weights.shape, 2))
    return sample_bilinearly(x, grid, weights, **{**level.attributes, "dtype": FLOAT32})
