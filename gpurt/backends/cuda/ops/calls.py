"""Lowers a custom kernel to a step of the plan, so that it is captured in the CUDA graph."""

from typing import Any

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.plan.plan import count_readers
from gpurt.plan.views import StridedView
from gpurt.prims import Node, Tensor
from gpurt.prims.custom_call import CUSTOM_CALL, CustomCallTarget


@lowers(CUSTOM_CALL)
def lower_call(builder: StepBuilder, node: Node) -> None:
    opaque: CustomCallTarget = node.attributes["opaque"]
    operands = [None if tensor is None else builder.dense(tensor) for tensor in node.inputs]
    results = [builder.result(tensor) for tensor in node.outputs]
    pointers = list(map(reads, operands))
    if opaque.overwrites_first_input and node.inputs and node.inputs[0] is not None:
        operands[0] = first = _overwritable(builder, node.inputs[0])
        pointers[0] = writes(first)
        if first.size * first.dtype.itemsize == results[0].buffer.nbytes:
            results[0] = StridedView.whole(first.buffer, results[0].dtype, results[0].shape)
            builder.alias(node.outputs[0], results[0])
    types = [
        None if view is None else (tuple(map(int, view.shape)), view.dtype) for view in (*operands, *results)
    ]

    def call(stream: int, *addresses: Any) -> None:
        # Lowering itself needs no CuPy. The stream is CuPy's current one already.
        import cupy

        from gpurt.backends.cuda.driver.memory import array_at, copy_bytes

        arrays = [
            None if each is None else array_at(at, *each) for each, at in zip(types, addresses, strict=True)
        ]
        given = opaque.function(arrays[: len(operands)], (cupy.ndarray,))
        # The first result goes last, since it may overwrite an operand of which another result is a view.
        for array, target in reversed(list(zip(given, arrays[len(operands) :], strict=True))):
            source = cupy.asarray(array, order="C")
            if target is not None and source.data.ptr != target.data.ptr:
                copy_bytes(target.data.ptr, source.data.ptr, source.nbytes, stream)

    builder.call(f"custom {opaque.name}", call, *pointers, *map(writes, results))


def _overwritable(builder: StepBuilder, tensor: Tensor) -> StridedView:
    """Returns the tensor in a buffer that may be overwritten, copying it if anything else reads it."""
    view, plan = builder.dense(tensor), builder.plan
    is_computed = tensor.node is not None and not tensor.node.primitive.is_view
    is_whole = dims.same(view.size * view.dtype.itemsize, view.buffer.nbytes)
    if is_computed and is_whole and count_readers(plan.nodes, plan.outputs)[tensor] == 1:
        return view
    return builder.copied(view)
