"""Traces a custom kernel into a plan, which is then specialised to the exact shapes of its inputs.

If an output's shape depends on data, the kernel runs at a graph break instead.
"""

from collections.abc import Sequence
from typing import Any, cast

import onnx_ir as ir

from gpurt import prims
from gpurt.ep import Array
from gpurt.ep.arrays import read_only
from gpurt.prims import Tensor, host_tasks
from gpurt.prims.custom_call import CustomCallTarget, custom_call
from gpurt.prims.tensor import TensorType
from gpurt.runtime.custom.kernel import BoundKernel
from gpurt.trace import OperatorCall


def bind_custom(node: ir.Node, bound: BoundKernel) -> OperatorCall:
    """Wraps a node's custom kernel as an operator call that the tracer can run."""
    node_info = bound.node_info

    def operator(*tensors: Tensor | None) -> tuple[Tensor, ...]:
        shapes = tuple(None if tensor is None else tuple(map(int, tensor.shape)) for tensor in tensors)
        on_host = {
            index: read_only(prims.known_value(tensor))
            for index, tensor in enumerate(tensors)
            if tensor is not None and index in bound.host_inputs
        }
        kernel, output_shapes = bound.prepare(shapes, [on_host.get(index) for index in range(len(tensors))])
        assert output_shapes is not None, "a kernel with no shape inferrer is never fused"
        operands = [None if index in on_host else tensor for index, tensor in enumerate(tensors)]
        wanted = [(each, shape) for each, shape in zip(node_info.outputs, output_shapes, strict=True) if each]
        if any(shape is None or None in shape for _, shape in wanted):
            given = [index for index, tensor in enumerate(operands) if tensor is not None]

            def task(_: host_tasks.TaskRuntime, *arrays: Any) -> Sequence[Array]:
                inputs = on_host | dict(zip(given, arrays, strict=True))
                ordered = list(map(inputs.get, range(len(shapes))))
                return bound.call_at_graph_break(kernel, ordered, output_shapes)

            return host_tasks.run_on_host(task, [tensor for tensor in operands if tensor is not None])

        def function(arrays: Sequence[Any], kinds: tuple[type, ...]) -> list[Any]:
            results = kernel(*(on_host.get(index, array) for index, array in enumerate(arrays)))
            checked = bound.check_results(results, kinds, node_info.output_types, output_shapes)
            return [array for array in checked if array is not None]

        results = [cast(TensorType, (output.dtype, shape)) for output, shape in wanted]
        target = CustomCallTarget(node_info.op_type, function, bound.overwrites_first_input)
        return custom_call(target, operands, results)

    outputs = tuple(value for value in node.outputs if value.name)
    return OperatorCall(node_info.label, operator, tuple(node.inputs), outputs, {})
