"""Primitives that call arbitrary numpy code, for `host_only` operators on strings, maps and trees."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gpurt.dtypes import DType, NDArray
from gpurt.prims.checks import broadcast_shapes
from gpurt.prims.host_tasks import TaskArray, TaskRuntime, run_on_host
from gpurt.prims.tape import record
from gpurt.prims.tensor import Primitive, Tensor, TensorType


class OnnxMap(dict[Any, Any]):
    """An ONNX map at run time. It records the ONNX type of its values, which are plain Python objects."""

    def __init__(self, items: Iterable[tuple[Any, Any]], value_type: DType) -> None:
        super().__init__(items)
        self.value_type = value_type


def numpy_step(
    function: Callable[..., NDArray], operands: Sequence[Tensor], result: TensorType, /, **sizes: Any
) -> Tensor:
    """Records a call of `function` on the operands' arrays, with `sizes` evaluated for each run.

    It is never folded, since nothing identifies what `function` closes over.
    """
    return record(Primitive(function.__name__.lstrip("_"), function), operands, [result], **sizes)[0]


def data_dependent_step(function: Callable[[NDArray], Sequence[NDArray]], x: Tensor) -> tuple[Tensor, ...]:
    """Calls `function` on the value of `x`, for results whose shapes depend on data. It breaks the graph."""

    def task(host: TaskRuntime, array: TaskArray) -> Sequence[NDArray]:
        return function(host.read(array))

    return run_on_host(task, [x])


def map_python(function: Callable[..., Any], dtype: DType, *operands: Tensor) -> Tensor:
    """Applies a Python function to each element. The operands broadcast."""

    def each(*arrays: NDArray) -> NDArray:
        arrays = np.broadcast_arrays(*arrays)
        results = map(function, *(array.ravel().tolist() for array in arrays))
        return np.fromiter(results, dtype, arrays[0].size).reshape(arrays[0].shape)

    return numpy_step(each, operands, (dtype, broadcast_shapes(*(operand.shape for operand in operands))))
