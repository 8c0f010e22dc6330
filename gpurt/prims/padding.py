"""Padding, built from slices, concats and gathers."""

from gpurt import dims, dtypes
from gpurt.dims import Dim
from gpurt.prims.checks import expect, normal_axis
from gpurt.prims.generic import concat, gather, iota
from gpurt.prims.pointwise import clip, elementwise, minimum
from gpurt.prims.tape import literal
from gpurt.prims.tensor import Tensor
from gpurt.prims.views import broadcast, narrow

MODES = ("constant", "edge", "reflect", "wrap")


def pad(
    x: Tensor, axis: int, before: Dim, after: Dim, mode: str = "constant", value: Tensor | None = None
) -> Tensor:
    """Pads one axis. Negative amounts crop, before anything is added. `value` is a scalar, 0 by default."""
    axis = normal_axis(axis, x.rank)
    length = x.shape[axis]
    total = before + length + after
    expect(total >= 0, f"the pads remove more than the {dims.traced_value(length)} elements of axis {axis}")
    # On a tie `min` and `max` return the plain 0, so a symbolic amount that crops nothing leaves no slice.
    start = min(max(0, -before), length)
    kept = max(length + min(0, after) - start, 0)
    x = narrow(x, axis, start, kept)
    if dims.same(total, kept):
        return x
    before = min(max(before, 0), total)

    def shape_with_length(count: Dim) -> dims.Shape:
        return (*x.shape[:axis], count, *x.shape[axis + 1 :])

    if mode == "constant":
        value = literal("" if x.dtype == dtypes.STRING else 0, x.dtype) if value is None else value
        head, tail = (broadcast(value, shape_with_length(count)) for count in (before, total - before - kept))
        return concat([head, x, tail], axis) if kept != 0 else broadcast(value, shape_with_length(total))
    expect(kept > 0, f"axis {axis} is empty, so {mode} padding has nothing to repeat")
    return gather(x, _source_indices(iota(total) - before, kept, mode), axis)


def _source_indices(positions: Tensor, length: Dim, mode: str) -> Tensor:
    """Maps positions that may lie outside an axis to the indices that edge, wrap or reflect padding reads."""
    if mode == "edge" or length == 1:
        return clip(positions, 0, length - 1)
    if mode == "wrap":
        return elementwise("modulo", positions, length)
    period = 2 * (length - 1)
    phase = elementwise("modulo", positions, period)
    return minimum(phase, -phase + period)
