"""Tells which operands are in the caller's memory, whose address and size a CUDA graph must not freeze."""

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.plan.plan import Plan, view_source
from gpurt.plan.views import Buffer, StridedView
from gpurt.prims import Tensor


def has_room_for_more_rows(matrix: StridedView) -> bool:
    """Whether extra rows would lie past the buffer's data, and within its size at the upper bounds."""
    (rows, columns), (stride, step) = matrix.shape[-2:], matrix.strides[-2:]
    return (
        dims.is_static((columns, stride, step, matrix.offset))
        and (step == 1 or columns == 1)
        and matrix.offset + columns <= stride
        and dims.same(rows * stride * matrix.dtype.itemsize, matrix.buffer.nbytes)
    )


def in_reusable_memory(builder: StepBuilder, matrix: StridedView) -> StridedView:
    """Returns the matrix, or a copy if a CUDA graph that froze its address would serve only one size."""
    if dims.is_static((matrix.shape, matrix.strides, matrix.offset)):
        return matrix
    has_room = has_room_for_more_rows(matrix) and matrix.buffer not in callers_inputs(builder)
    return matrix if has_room else builder.copied(matrix)


def callers_inputs(builder: StepBuilder) -> set[Buffer]:
    """Returns the input buffers that are the caller's own device memory."""
    locations = zip(builder.inputs, builder.plan.bindings.inputs, strict=True)
    return {view.buffer for view, location in locations if location != "cpu"}


def is_callers_output(plan: Plan, tensor: Tensor) -> bool:
    """Whether the tensor's kernel is likely to write into the caller's device memory."""
    locations = zip(plan.outputs, plan.bindings.outputs, strict=True)
    outputs = (output for output, location in locations if output is not None and location != "cpu")
    return any(view_source(output) is tensor for output in outputs)
