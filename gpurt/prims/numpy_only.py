"""Steps that only numpy can take, on strings, maps and trees. They are for `host_only` operators."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gpurt.dtypes import DType, NDArray
from gpurt.prims.checks import broadcast_shapes
from gpurt.prims.host import Held, Host, on_host
from gpurt.prims.tape import record
from gpurt.prims.tensor import Primitive, Tensor, TensorType


class Map(dict[Any, Any]):
    """A map at run time. Its values are Python's numbers and strings, which do not tell their ONNX type."""

    def __init__(self, items: Iterable[tuple[Any, Any]], value_type: DType) -> None:
        super().__init__(items)
        self.value_type = value_type


def numpy_step(
    meaning: Callable[..., NDArray], operands: Sequence[Tensor], result: TensorType, /, **sizes: Any
) -> Tensor:
    """A step that calls `meaning` on the operands' arrays, with each of `sizes` as its value in that run.

    It is never folded, since nothing identifies what `meaning` closes over.
    """
    return record(Primitive(meaning.__name__.lstrip("_"), meaning), operands, [result], **sizes)[0]


def unshaped_step(meaning: Callable[[NDArray], Sequence[NDArray]], x: Tensor) -> tuple[Tensor, ...]:
    """The results of `meaning`, where only the data decides their shapes. The plan is split here."""

    def task(host: Host, array: Held) -> Sequence[NDArray]:
        return meaning(host.read(array))

    return on_host(task, [x])


def for_each(function: Callable[..., Any], dtype: DType, *operands: Tensor) -> Tensor:
    """`function` of each element, as a Python object. The operands broadcast."""

    def each(*arrays: NDArray) -> NDArray:
        arrays = np.broadcast_arrays(*arrays)
        results = map(function, *(array.ravel().tolist() for array in arrays))
        return np.fromiter(results, dtype, arrays[0].size).reshape(arrays[0].shape)

    return numpy_step(each, operands, (dtype, broadcast_shapes(*(operand.shape for operand in operands))))
