"""Recognises affine index tensors. A gather by one is a view, and a comparison of two is a band mask.

Exporters spell a slice of position embeddings, or a mask's new axes, as ranges, arithmetic and gathers.
"""

from dataclasses import replace

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.plan.rewrites.graph import RewriteGraph
from gpurt.plan.rewrites.matching import commuted_operands, operands_if, part_under_slice, scalar_value
from gpurt.plan.views import Buffer, StridedView, coalesce_axes
from gpurt.prims import Node, Tensor

# An affine form is a view of the numbers 0, 1, 2...: each element is offset + dot(coordinates, strides).
_NUMBERS = Buffer(0)
_MOST_TENSORS = 96  # that are looked at in one analysis
_MAX_CONSTANT_SIZE = 1 << 16  # of constant indices that are read to see whether they are affine


class AffineAnalysis:
    """Affine analysis of integer tensors. A result that holds only for some sizes records a guard."""

    def __init__(self) -> None:
        self._known: dict[Tensor, StridedView | None] = {}

    def of(self, x: Tensor) -> StridedView | None:
        """Returns the offset and strides that generate `x` from its coordinates, or None if none do."""
        if x not in self._known:
            self._known[x] = None
            if x.dtype in dtypes.INDICES and len(self._known) <= _MOST_TENSORS and not dims.same(x.size, 0):
                affine = self._derive(x) or _fit_constant(x)
                low, high = dtypes.limits(x.dtype)
                if affine and (ends := _extremes(affine)):  # so nothing has wrapped around
                    fits = -dims.upper_bound(-ends[0]) >= low and dims.upper_bound(ends[1]) <= high
                    self._known[x] = affine if fits else None
        return self._known[x]

    def margin(self, condition: Tensor) -> StridedView | None:
        """Returns an affine form that is at least 0 exactly where the condition holds."""
        if negated := operands_if(condition, "not"):
            inner = self.margin(negated[0]) if operands_if(negated[0], "not") == [] else None
            return inner and _linear_combination(inner.shape, -1, (inner, -1))
        for op, slack in (("less", -1), ("less_equal", 0)):
            if pair := operands_if(condition, op):
                low, high = map(self.of, pair)
                return low and high and _linear_combination(condition.shape, slack, (high, 1), (low, -1))
        return None

    def uniform_value(self, condition: Tensor, depth: int = 4) -> bool | None:
        """Returns the condition's value if it is provably the same everywhere, and otherwise None."""
        if (constant := scalar_value(condition)) is not None:
            return bool(constant)
        if depth and (pair := operands_if(condition, "and")):
            return all(self.uniform_value(each, depth - 1) for each in pair) or None
        if (margin := self.margin(condition)) and (ends := _extremes(margin)):
            if dims.traced_value(ends[0]) >= 0:
                return ends[0] >= 0
            if dims.traced_value(ends[1]) < 0:
                return ends[1] >= 0
        return None

    def _derive(self, x: Tensor) -> StridedView | None:
        """Derives the affine form of `x` from those of its operands."""
        maker = x.node or x.constant
        if maker is None or maker.primitive is None:
            return None
        primitive, attributes = maker.primitive, maker.attributes
        inputs = [each for each in maker.inputs if each is not None]
        if primitive is p.IOTA:
            return StridedView.whole(_NUMBERS, dtypes.INT64, x.shape)
        if primitive is p.WHERE:
            is_true = self.uniform_value(inputs[0])
            return None if is_true is None else self._broadcast(inputs[1 if is_true else 2], x)
        if primitive is p.REQUIRE:
            always_passes = self.of(inputs[0]) and self.uniform_value(inputs[1])
            return self._broadcast(inputs[0], x) if always_passes else None
        if primitive is p.SLICE and (found := part_under_slice(inputs[0], **attributes)):
            part = self.of(found[0])
            return part and part.slice(attributes["axis"], found[1], attributes["count"])
        if primitive in (p.RESHAPE, p.PERMUTE, p.SLICE, p.BROADCAST):
            source = self.of(inputs[0])
            return source and getattr(source, primitive.name)(**attributes)
        if primitive is p.CAST:
            return self.of(inputs[0])
        for op, sign in (("add", 1), ("subtract", -1)):
            if operands_if(x, op):
                a, b = map(self.of, inputs)
                return a and b and _linear_combination(x.shape, 0, (a, 1), (b, sign))
        for a, b in (map(self.of, pair) for pair in commuted_operands(x, "multiply")):
            if a and b and dims.same(b.size, 1):
                return _linear_combination(x.shape, 0, (a, b.offset))
        return None

    def _broadcast(self, source: Tensor, like: Tensor) -> StridedView | None:
        """Returns the affine form of `source`, broadcast to the shape of `like`."""
        affine = self.of(source)
        return affine and affine.broadcast(like.shape)


def gather_as_view(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Rewrites a gather by affine indices as a strided slice."""
    (source, indices), axis = node.operands, node.attributes["axis"]
    affine = AffineAnalysis().of(indices)
    if affine is None:
        return None
    axes = zip(affine.shape, affine.strides, strict=True)
    moving = tuple(1 if dims.same(step, 0) else size for size, step in axes)
    sizes, (steps,) = coalesce_axes(moving, [affine.strides])
    count, step = (sizes[0], steps[0]) if sizes else (1, 1)
    if len(sizes) > 1 or not isinstance(step, int) or step < 0:
        return None
    # An index out of range must fail the run, and a negative one counts from the end.
    if affine.offset < 0 or affine.offset + (count - 1) * step >= source.shape[axis]:
        return None
    rows = p.narrow(source, axis, affine.offset, count, step)
    rows = p.reshape(rows, (*source.shape[:axis], *moving, *source.shape[axis + 1 :]))
    return p.broadcast(rows, node.outputs[0].shape)


def _linear_combination(shape: dims.Shape, constant: Dim, *terms: tuple[StridedView, Dim]) -> StridedView:
    """Returns a constant plus a weighted sum of affine forms."""
    strides: list[Dim] = [0] * len(shape)
    for affine, factor in terms:
        constant = constant + affine.offset * factor
        strides = [a + b * factor for a, b in zip(strides, affine.broadcast(shape).strides, strict=True)]
    return StridedView(_NUMBERS, dtypes.INT64, shape, tuple(strides), constant)


def _extremes(affine: StridedView) -> tuple[Dim, Dim] | None:
    """Returns the least and the greatest element, or None if the sign of a stride is unknown."""
    low = high = affine.offset
    for size, stride in zip(affine.shape, affine.strides, strict=True):
        if dims.upper_bound(-stride) <= 0:
            high = high + (size - 1) * stride
        elif dims.upper_bound(stride) <= 0:
            low = low + (size - 1) * stride
        else:
            return None
    return low, high


def _fit_constant(x: Tensor) -> StridedView | None:
    """Fits an affine form to a constant's values, such as stored position ids."""
    whole = StridedView.whole(_NUMBERS, dtypes.INT64, x.shape)
    if x.host is not None and x.host.size == 1:
        return replace(whole, offset=x.host.item())
    if x.constant is None or x.size > _MAX_CONSTANT_SIZE:
        return None
    values = x.constant.evaluate().reshape(-1)
    first, step = int(values[0]), int(values[1]) - int(values[0]) if values.size > 1 else 0
    if int(values[-1]) != first + step * (values.size - 1) or np.any(np.diff(values) != step):
        return None
    return _linear_combination(x.shape, first, (whole, step))
