"""Constants in the form that BLAS reads fastest, as far as that takes no second copy of the model."""

import numpy as np

from gpurt import prims
from gpurt.dtypes import NDArray
from gpurt.plan.plan import Plan
from gpurt.prims import Recipe, Tensor
from gpurt.prims.convolutions import CONVOLVE
from gpurt.runtime import WeightStore


class Weights:
    def __init__(self) -> None:
        self._plain: WeightStore[NDArray] = WeightStore(np.asarray)
        self._dense: WeightStore[NDArray] = WeightStore(_dense)
        self._row_major: WeightStore[NDArray] = WeightStore(_row_major)

    def of(self, plan: Plan) -> dict[Tensor, NDArray]:
        """The value of each constant that the plan reads."""
        multiplied = {
            tensor
            for node in plan.nodes
            if node.primitive in (prims.MATMUL, CONVOLVE)
            for tensor in node.operands
        }
        tensors = dict.fromkeys([*(tensor for node in plan.nodes for tensor in node.operands), *plan.outputs])
        return {
            tensor: self._store(tensor.constant, tensor in multiplied).get(tensor.constant)
            for tensor in tensors
            if tensor is not None and tensor.constant is not None
        }

    def _store(self, recipe: Recipe, is_multiplied: bool) -> WeightStore[NDArray]:
        if not is_multiplied:
            return self._plain
        return self._dense if _is_view_of_model(recipe) else self._row_major


def _is_view_of_model(recipe: Recipe) -> bool:
    while recipe.primitive is not None and recipe.primitive.is_view:
        source = recipe.inputs[0]
        assert source is not None and source.constant is not None
        recipe = source.constant
    return recipe.primitive is None


def _dense(array: NDArray) -> NDArray:
    """BLAS takes a matrix by rows or by columns. numpy would copy any other on every run."""
    is_dense = array.itemsize in array.strides[-2:] and min(array.strides) >= 0 and array.flags.aligned
    return array if is_dense else _row_major(array)


def _row_major(array: NDArray) -> NDArray:
    """For weights that are computed anyway. With few rows, BLAS streams these a third faster than columns."""
    is_repeated = 0 in array.strides  # a broadcast stays one
    return array if is_repeated else np.require(array, requirements=["C", "ALIGNED"])
