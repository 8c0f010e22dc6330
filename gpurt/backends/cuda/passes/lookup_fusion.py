"""Merges the embedding lookups that a concat joins into one gather, as table-batched embeddings do.

A recommender has a table for each of dozens of fields. As in horizontal fusion, the joined table is a lazy
constant, which the device holds in place of its parts.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from gpurt import dims
from gpurt import prims as p
from gpurt.backends.cuda.passes.horizontal_fusion import count_weight_uses, weight_key
from gpurt.dtypes import INT64
from gpurt.plan.plan import Plan
from gpurt.plan.rewrites.graph import RewriteGraph, rewrite_plan
from gpurt.plan.rewrites.views import join_adjacent_slices
from gpurt.prims import Node, Tensor
from gpurt.prims.core import INDEX_OUT_OF_RANGE

_FEWEST_LOOKUPS = 4  # the merged form takes up to three kernels


def fuse_lookups(plan: Plan, declines: Callable[[Node], str | None]) -> None:
    uses = count_weight_uses(plan)

    def merge(node: Node, graph: RewriteGraph) -> Tensor | None:
        axis = node.attributes["axis"]

        def merge_key(part: Tensor) -> Hashable:
            """Returns what merged lookups must share, or None unless the part is one row for each id."""
            rows = p.unreshaped(part)
            if rows.node is None or rows.node.primitive is not p.GATHER or rows.node.attributes["axis"] != 0:
                return None
            table, ids = rows.node.operands
            is_private = all(len(graph.readers(each)) == 1 for each in (part, rows))
            if table.constant is None or table.rank != 2 or uses[weight_key(table)] > 1 or not is_private:
                return None
            is_one_row = dims.same(dims.product(part.shape[axis:]), table.shape[1])
            return (table.shape[1], ids.dtype) if is_one_row and table.size > 0 else None

        parts: list[Tensor] = []
        for key, neighbours in itertools.groupby(node.operands, merge_key):
            run = list(neighbours)
            parts += run if key is None or len(run) < _FEWEST_LOOKUPS else [_merged(run, axis)]
        return p.concat(parts, axis) if len(parts) < len(node.operands) else None

    if sum(node.primitive is p.GATHER for node in plan.nodes) >= _FEWEST_LOOKUPS:
        rewrite_plan(plan, {p.CONCAT: [merge, join_adjacent_slices]}, declines)


def _merged(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Records one gather that equals the concat of the parts. Each id is checked against its own table."""
    lookups = [node.operands for part in parts if (node := p.unreshaped(part).node) is not None]
    lengths = np.array([table.shape[0] for table, _ in lookups], INT64)
    ids = p.cast(p.concat([p.reshape(each, (each.size, 1)) for _, each in lookups], 1), INT64)
    limits, starts = p.literal(lengths), p.literal(lengths.cumsum() - lengths)
    ids = p.require(ids, (ids >= -limits) & (ids < limits), INDEX_OUT_OF_RANGE)
    rows = p.gather(
        p.concat([table for table, _ in lookups], 0), p.where(ids < 0, ids + limits, ids) + starts
    )
    shape = parts[0].shape
    return p.reshape(rows, (*shape[:axis], len(parts) * shape[axis], *shape[axis + 1 :]))
