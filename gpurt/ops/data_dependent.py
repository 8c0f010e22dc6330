"""Operators whose result has a size that depends on the data. The host reads that size and nothing else."""

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Shape
from gpurt.dtypes import BOOL, FLOAT32, INT64
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.generic import coordinates_along, flat_index, gather_along
from gpurt.prims.nms import greedy_nms
from gpurt.prims.scatter import scatter_rows
from gpurt.prims.sorting import sort_order


def _flat(x: Tensor) -> Tensor:
    return p.reshape(x, (x.size,))


def _true_positions(mask: Tensor) -> Tensor:
    """Returns the flat indices of a mask's true elements, in order. Reading their count breaks the graph."""
    mask = _flat(mask)
    if mask.size == 0:
        return p.iota(0)
    counts = p.running_sum(p.cast(mask, INT64))
    (count,) = p.known_dims(p.narrow(counts, 0, mask.size - 1, 1))
    places = p.where(mask, counts - 1, -1)
    return scatter_rows(p.full((count,), 0, INT64), places, p.iota(mask.size), distinct=True)


def _unravel_index(positions: Tensor, shape: Shape) -> list[Tensor]:
    """Converts flat indices to a coordinate for each axis. An empty axis counts as 1 in divisors."""
    extents = [max(extent, 1) for extent in shape]
    return [
        p.elementwise("remainder", positions / dims.product(extents[axis + 1 :]), extent)
        for axis, extent in enumerate(extents)
    ]


@operator("NonZero", since=9)
def non_zero(x: Tensor) -> Tensor:
    positions = _true_positions(~p.equal(x, p.literal("" if x.dtype == dtypes.STRING else 0, x.dtype)))
    rows = [p.unsqueeze(coordinate, 0) for coordinate in _unravel_index(positions, x.shape)]
    return p.concat(rows, 0) if rows else p.full((0, positions.size), 0, INT64)


@operator("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    p.expect_type("the condition", condition, BOOL)
    p.expect_rank("the condition", condition, 1)
    x, axis = (_flat(x), 0) if axis is None else (x, p.normal_axis(axis, x.rank))
    # As in onnxruntime, a condition that is too long is cut short.
    return p.gather(x, _true_positions(p.narrow(condition, 0, 0, min(condition.size, x.shape[axis]))), axis)


def _sort_and_rank(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the last axis's argsort, a mask of where each distinct value starts in it, and dense ranks."""
    order, length = sort_order(keys), keys.shape[-1]
    if length == 0:
        return order, p.cast(order, BOOL), order
    position = p.iota(length, -1, keys.rank)
    ordered = gather_along(keys, order)
    before = p.gather(ordered, p.maximum(p.iota(length) - 1, 0), -1)
    # NaNs sort last, and count as one value.
    is_new = p.equal(position, 0) | (~p.equal(ordered, before) & p.equal(before, before))
    rows = flat_index(coordinates_along(order, -1), keys.shape)
    ranks = p.running_sum(p.cast(is_new, INT64)) - 1
    return order, is_new, scatter_rows(order, rows, ranks, leading=keys.rank, distinct=True)


def _slice_keys(x: Tensor, axis: int) -> Tensor:
    """Returns a key for each slice along `axis` that sorts as the slices do, by merging ranks pairwise."""
    count, width = x.shape[axis], int(dims.product(x.shape[:axis] + x.shape[axis + 1 :]))
    if width == 0:
        return p.full((count,), 0, INT64)
    keys = p.reshape(p.permute(x, [*range(axis), *range(axis + 1, x.rank), axis]), (width, count))
    while width > 1:
        _, _, ranks = _sort_and_rank(keys)
        major = np.arange(0, width, 2)
        minor = np.minimum(major + 1, width - 1)
        keys = p.gather(ranks, p.literal(major)) * count + p.gather(ranks, p.literal(minor))
        width = len(major)
    return _flat(keys)


@operator("Unique", since=11)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x, axis = (_flat(x), 0) if axis is None else (x, p.normal_axis(axis, x.rank))
    order, is_new, inverse = _sort_and_rank(_slice_keys(x, axis))
    starts = _true_positions(is_new)
    bounds = p.concat([starts, p.sizes([order.size])], 0)
    firsts, counts = p.gather(order, starts), p.narrow(bounds, 0, 1, starts.size) - starts
    if not sorted:
        by_first = sort_order(firsts)
        firsts, counts = p.gather(firsts, by_first), p.gather(counts, by_first)
        inverse = p.gather(sort_order(by_first), inverse)
    return p.gather(x, firsts, axis), firsts, inverse, counts


@operator("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    p.expect(center_point_box in (0, 1), f"center_point_box must be 0 or 1, not {center_point_box}")
    p.expect_rank("scores", scores, 3)
    p.expect_shape("boxes", boxes, (scores.shape[0], scores.shape[2], 4))
    boxes, scores = p.widen(boxes), p.widen(scores)
    p.expect_type("boxes", boxes, FLOAT32)
    (most,) = [0] if most_per_class is None else p.known_dims(p.reshape(most_per_class, ()))
    most = max(min(most, scores.shape[2]), 0)

    first, second = p.narrow(boxes, -1, 0, 2), p.narrow(boxes, -1, 2, 2)
    if center_point_box:
        corners = [first - second / 2, first + second / 2]
    else:
        corners = [p.minimum(first, second), p.maximum(first, second)]
    passes = p.equal(scores, scores) if score_threshold is None else scores > _float32_scalar(score_threshold)
    candidates = sort_order(p.where(passes, scores, -np.inf), descending=True)
    if score_threshold is not None:
        candidates = p.where(gather_along(passes, candidates), candidates, -1)
    threshold = p.literal(0, FLOAT32) if iou_threshold is None else _float32_scalar(iou_threshold)
    chosen = greedy_nms(p.concat(corners, -1), candidates, threshold, most)

    positions = _true_positions(chosen >= 0)
    columns = [*_unravel_index(positions, chosen.shape)[:2], p.gather(_flat(chosen), positions)]
    return p.concat([p.unsqueeze(column, 1) for column in columns], 1)


def _float32_scalar(threshold: Tensor) -> Tensor:
    return p.cast(p.reshape(threshold, ()), FLOAT32)
