"""The device layouts of a convolution's weights. Constant ones are prepacked once, at load time."""

from gpurt import dims, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.conv.operands import ConvOperands
from gpurt.dims import Shape
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.views import StridedView
from gpurt.prims import Tensor
from gpurt.prims.padding import pad


def for_implicit_gemm(
    builder: StepBuilder, conv: ConvOperands, *, vectors_of_taps: bool = False
) -> StridedView:
    """Returns the weights as [groups, outputs, taps..., inputs, a vector], which is [N, K] for each group.

    The inputs, or else the last axis's taps, are counted in 16-byte vectors and end in zeros.
    """
    shape = [conv.groups, conv.outputs, conv.inputs, *conv.window.kernel]
    axis, vector = len(shape) - 1 if vectors_of_taps else 2, ALIGNMENT // conv.weights.dtype.itemsize
    length, vectors = shape[axis], dims.ceil_div(shape[axis], vector)
    padding = vectors * vector - length
    cut = (*shape[:axis], vectors, vector, *shape[axis + 1 :])
    _, _, inputs, *taps = (each for each in range(len(cut)) if each != axis + 1)
    order = (0, 1, *taps, inputs, axis + 1)
    if conv.weights.constant is not None:
        padded = pad(_grouped_constant(conv), axis, 0, padding)
        return builder.dense(prims.permute(prims.reshape(padded, cut), order))
    view = _grouped_view(builder, conv)
    if padding:
        room = builder.scratch(view.dtype, (*shape[:axis], length + padding, *shape[axis + 1 :]))
        builder.copy(room.slice(axis, 0, length), view)
        builder.copy(room.slice(axis, length, padding), builder.view(prims.literal(0, view.dtype)))
        view = room
    view = builder.reshaped(view, cut).permute(order)
    return view if view.is_dense_and_aligned else builder.copied(view)


def for_direct(builder: StepBuilder, conv: ConvOperands) -> StridedView:
    """Returns the weights as [groups, outputs, inputs, taps...]. Constants are stored channels last."""
    if conv.weights.constant is None:
        return _grouped_view(builder, conv)
    k_axes = range(conv.window.rank + 1)
    stored = builder.dense(prims.permute(_grouped_constant(conv), (*(2 + axis for axis in k_axes), 0, 1)))
    return stored.permute((len(k_axes), len(k_axes) + 1, *k_axes))


def _grouped_constant(conv: ConvOperands) -> Tensor:
    """Returns constant weights as a lazy constant of [groups, outputs, inputs, taps...]."""
    return prims.permute(prims.reshape(conv.weights, _grouped_shape(conv)), _outputs_first_order(conv))


def _grouped_view(builder: StepBuilder, conv: ConvOperands) -> StridedView:
    """Returns weights that are computed at run time as a view of [groups, outputs, inputs, taps...]."""
    grouped = builder.reshaped(builder.view(conv.weights), _grouped_shape(conv))
    return grouped.permute(_outputs_first_order(conv))


def _grouped_shape(conv: ConvOperands) -> Shape:
    return (conv.groups, conv.weights.shape[0] // conv.groups, *conv.weights.shape[1:])


def _outputs_first_order(conv: ConvOperands) -> tuple[int, ...]:
    """Returns the permutation that puts outputs before inputs, which ConvTranspose stores the other way."""
    return (0, *((2, 1) if conv.transposed else (1, 2)), *range(3, conv.weights.rank + 1))
