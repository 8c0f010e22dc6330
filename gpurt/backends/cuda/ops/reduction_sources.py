"""A reduction's input, stored or computed by a fused prologue. See `kernels/reductions/sources.cuh`."""

from collections.abc import Sequence
from typing import NamedTuple

from gpurt import dims, dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import c_type
from gpurt.backends.cuda.ops import elementwise
from gpurt.backends.cuda.steps import Argument, reads
from gpurt.dims import Shape
from gpurt.dtypes import FLOAT16, FLOAT32, HALVES, UINT64, DType
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.elementwise_fusion import ElementwiseChain
from gpurt.plan.views import StridedView
from gpurt.prims import Node, Tensor
from gpurt.prims.views import is_broadcast

_HEADER = '#include "reductions/sources.cuh"'
_WIDEST_RANKS = 4  # of one load; each takes two registers


class SourceType(NamedTuple):
    """The C++ type through which a reduction kernel reads its input."""

    code: str  # defines `Source`
    dtype: DType
    vector: int  # the elements of a wide load


class ReductionSource(NamedTuple):
    """A reduction's input, as the kernel's type, argument and shape."""

    type: SourceType
    argument: Argument
    shape: Shape  # [outer, reduced, inner]
    itemsize: int  # in memory
    has_vectors: bool


class _ReductionAxes(NamedTuple):
    """The tensor's axes that make up the kernel's outer, reduced and inner axes."""

    outer: Sequence[int]
    reduced: Sequence[int]
    inner: Sequence[int]

    def arrange(self, view: StridedView) -> StridedView:
        return view.permute([*self.outer, *self.reduced, *self.inner])


def stored_type(dtype: DType) -> SourceType:
    """Returns the type that reads a dense tensor. Only common floats get vector loads."""
    vector = ALIGNMENT // dtype.itemsize if dtypes.widened(dtype) == FLOAT32 else 1
    return SourceType(f"{_HEADER}\nusing Source = Stored<T>;", dtype, vector)


def source_of(builder: StepBuilder, node: Node) -> ReductionSource:
    """Returns a reduce node's input: its fused prologue if it has one, and otherwise its operand."""
    if "prologue" in node.attributes:
        return _prologue_source(builder, node.attributes["prologue"], node.attributes["axes"])
    return _stored_source(builder, node.operands[0], node.attributes["axes"])


def arg_reduce_source_of(builder: StepBuilder, node: Node) -> ReductionSource:
    """Returns the input of an argmax or argmin, as 64-bit keys that pack each value with its index."""
    x = _stored_source(builder, node.operands[0], node.attributes["axes"])
    flags = ", ".join(str(each).lower() for each in (node.attributes["op"] == "max", node.attributes["last"]))
    code = f"{_HEADER}\nusing Source = Ranked<{c_type(x.type.dtype)}, {flags}>;"
    return x._replace(type=SourceType(code, UINT64, min(x.type.vector, _WIDEST_RANKS)))


def _stored_source(builder: StepBuilder, tensor: Tensor, reduced: Sequence[int]) -> ReductionSource:
    """Returns a tensor in memory as a reduction's input, copying it if no arrangement is dense."""
    axes = _axes_for(builder.view(tensor), reduced)
    view, shape = axes.arrange(builder.view(tensor)), _merged(tensor.shape, axes)
    if not view.is_dense_and_aligned:
        is_c_order = [*axes.outer, *axes.reduced, *axes.inner] == list(range(tensor.rank))
        view = builder.dense(tensor) if is_c_order else builder.copied(view)
    kind = stored_type(tensor.dtype)
    has_vectors = kind.vector > 1 and dims.always_multiple(shape[_vector_axis(shape)], kind.vector)
    return ReductionSource(kind, reads(view), shape, tensor.dtype.itemsize, has_vectors)


def _prologue_source(
    builder: StepBuilder, chain: ElementwiseChain, reduced: Sequence[int]
) -> ReductionSource:
    """Returns a fused prologue as a reduction's input, which the kernel computes as it reads."""
    result = chain.result
    itemsize = (FLOAT32 if HALVES.isdisjoint(x.dtype for x in chain.operands) else FLOAT16).itemsize
    vector = ALIGNMENT // itemsize
    views = dict(elementwise.loaded_operands(builder, chain, result.shape))
    whole = (view for x, view in views.items() if not is_broadcast(x, result))
    axes = _axes_for(next(whole, builder.scratch(FLOAT32, result.shape)), reduced)
    shape = _merged(result.shape, [axes.outer[:-1], axes.outer[-1:], axes.reduced, axes.inner])
    views = {x: builder.reshaped(axes.arrange(view), shape) for x, view in views.items()}
    strides, unstored = [view.strides for view in views.values()], (0,) * len(shape)
    output = builder.scratch(FLOAT32, shape)
    generated = elementwise.generate_chain(builder, chain, views, output, [*strides, unstored], ())
    assert isinstance(generated.argument, tuple)
    along = _vector_axis(shape)
    code = f"{_HEADER}\n{generated.source}\nusing Source = Computed<Chain, {along}>;"
    return ReductionSource(
        SourceType(code, FLOAT32, vector),
        (*generated.argument[:-1], (None, unstored), shape[1]),
        _merged(result.shape, axes),
        itemsize,
        all(_is_vectorizable(view, along, vector) for view in views.values()),
    )


def _axes_for(view: StridedView, reduced: Sequence[int]) -> _ReductionAxes:
    """Splits the axes so that the view is dense, or else so that copying it is cheapest."""
    kept = [axis for axis in range(len(view.shape)) if axis not in reduced]
    choices = [_ReductionAxes(kept[:cut], reduced, kept[cut:]) for cut in range(len(kept) + 1)]
    are_adjacent = reduced[-1] - reduced[0] + 1 == len(reduced)
    dense = (axes for axes in reversed(choices) if axes.arrange(view).is_dense_and_aligned)
    return next(dense, choices[reduced[0] if are_adjacent else -1])


def _merged(shape: Shape, groups: Sequence[Sequence[int]]) -> Shape:
    """Returns the product of the sizes in each group of axes."""
    return tuple(dims.product(shape[axis] for axis in group) for group in groups)


def _vector_axis(shape: Shape) -> int:
    """Returns the axis of vector loads: the inner one, or the reduced one if that is the last."""
    return len(shape) - 1 - dims.same(shape[-1], 1)


def _is_vectorizable(view: StridedView, axis: int, width: int) -> bool:
    """Whether the view is broadcast along the axis, or has aligned vectors of `width` there."""
    if not dims.always_multiple(view.shape[axis], width):
        return False
    others = (view.strides[each] for each, size in enumerate(view.shape) if each != axis and size != 1)
    is_aligned = all(dims.always_multiple(start, width) for start in (view.offset, *others))
    return dims.same(view.strides[axis], 0) or (dims.same(view.strides[axis], 1) and is_aligned)
