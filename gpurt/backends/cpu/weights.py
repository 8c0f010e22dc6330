"""Constants in the form that BLAS reads fastest, as far as that takes no second copy of the model."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from gpurt import prims
from gpurt.dtypes import NDArray
from gpurt.plan.plan import Plan
from gpurt.prims import LazyConstant, Tensor
from gpurt.prims.convolutions import CONVOLVE
from gpurt.runtime.weights import WeightStore

_Layout: TypeAlias = Callable[[NDArray], NDArray]  # lays a weight out in memory
_Key: TypeAlias = tuple[bytes, _Layout]


class CpuWeights:
    def __init__(self) -> None:
        self._store: WeightStore[_Key, NDArray] = WeightStore()

    def of(self, plan: Plan) -> dict[Tensor, NDArray]:
        """Returns the array of each constant that the plan reads."""
        gemms = (node for node in plan.nodes if node.primitive in (prims.MATMUL, CONVOLVE))
        gemm_operands = {tensor for node in gemms for tensor in node.operands}
        tensors = [*(tensor for node in plan.nodes for tensor in node.operands), *plan.outputs]
        constants = {x: x.constant for x in tensors if x is not None and x.constant is not None}
        keys = {x: (each.key, _choose_layout(each, x in gemm_operands)) for x, each in constants.items()}
        arrays = self._store.get_or_create({keys[x]: each for x, each in constants.items()}, _evaluate)
        return {tensor: arrays[key] for tensor, key in keys.items()}


def _evaluate(constants: Mapping[_Key, LazyConstant]) -> dict[_Key, NDArray]:
    return {(key, layout): layout(constant.evaluate()) for (key, layout), constant in constants.items()}


def _choose_layout(constant: LazyConstant, is_gemm_operand: bool) -> _Layout:
    if not is_gemm_operand:
        return np.asarray
    return _dense if _is_view_of_model(constant) else _row_major


def _is_view_of_model(constant: LazyConstant) -> bool:
    """Whether the constant is a stored weight, or only a reshaped, transposed or sliced one."""
    while constant.primitive is not None and constant.primitive.is_view:
        source = constant.inputs[0]
        assert source is not None and source.constant is not None
        constant = source.constant
    return constant.primitive is None


def _dense(array: NDArray) -> NDArray:
    """Returns the array if it is row-major or column-major, as BLAS needs, and otherwise a copy."""
    is_dense = array.itemsize in array.strides[-2:] and min(array.strides) >= 0 and array.flags.aligned
    return array if is_dense else _row_major(array)


def _row_major(array: NDArray) -> NDArray:
    """Returns a computed weight in C order, which BLAS streams a third faster for a few rows."""
    is_repeated = 0 in array.strides  # a broadcast stays one
    return array if is_repeated else np.require(array, requirements=["C", "ALIGNED"])
