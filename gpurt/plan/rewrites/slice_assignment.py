"""Rewrites a scatter that assigns one slice as a concat.

PyTorch exports `x[..., :2] = y` as a ScatterND, with a range for each axis, broadcast and stacked.
"""

import numpy as np

from gpurt import dims
from gpurt import prims as p
from gpurt.dims import Dim, Shape
from gpurt.plan.rewrites.affine_indices import AffineAnalysis
from gpurt.plan.rewrites.graph import RewriteGraph
from gpurt.plan.views import coalesce_axes
from gpurt.prims import Node, Tensor


def scatter_as_concat(node: Node, graph: RewriteGraph) -> Tensor | None:
    x, rows, updates = node.operands
    source = p.unreshaped(x)
    if source.node is None and source.constant is None:
        return None  # an input, such as a KV cache, which the scatter may update in place
    shape = x.shape[: node.attributes["leading"]]
    runs = _constant_runs(rows) if rows.constant is not None else _affine_runs(p.unreshaped(rows))
    if runs is None:
        return None
    first, count, length, pitch = runs
    for axis, extent in enumerate(shape):
        outer, inner = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
        has_every_run = dims.same(count, outer) and (dims.same(outer, 1) or dims.same(pitch, extent * inner))
        if (
            has_every_run
            and (span := _whole_steps((first, length), inner))
            and 0 <= span[0] <= extent - span[1]
        ):
            start, end = span[0], span[0] + span[1]
            middle = p.reshape(updates, (*x.shape[:axis], span[1], *x.shape[axis + 1 :]))
            return p.concat([p.narrow(x, axis, 0, start), middle, p.narrow(x, axis, end, extent - end)], axis)
    return None


def _whole_steps(offsets: Shape, step: Dim) -> Shape | None:
    """Returns the offsets as numbers of steps, or None unless they are whole in every run."""
    quotients = [dims.exact_quotient(each, step) for each in offsets]
    whole = tuple(each for each in quotients if each is not None)
    return whole if len(whole) == len(offsets) else None


def _affine_runs(rows: Tensor) -> Shape | None:
    """Describes rows that are evenly spaced runs of consecutive numbers: (first, runs, length, pitch)."""
    affine = AffineAnalysis().of(rows)
    if affine is None:
        return None
    sizes, (steps,) = coalesce_axes(affine.shape, [affine.strides])
    length = sizes.pop() if sizes and dims.same(steps[-1], 1) else 1
    if len(sizes) > 1:
        return None
    return (affine.offset, sizes[0], length, steps[0]) if sizes else (affine.offset, 1, length, 0)


def _constant_runs(rows: Tensor) -> Shape | None:
    """Like `_affine_runs`, for rows whose values are known."""
    values = p.known_value(rows)
    gaps = np.diff(values) != 1
    length = int(gaps.argmax()) + 1 if gaps.any() else values.size
    first, count = int(values[0]), values.size // length
    pitch = int(values[length]) - first if count > 1 else 0
    expected = first + pitch * np.arange(count)[:, None] + np.arange(length)
    return (first, count, length, pitch) if np.array_equal(values, expected.ravel()) else None
