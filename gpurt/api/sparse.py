"""What a run returns for an output that the model declares as a sparse tensor."""

import enum
from dataclasses import dataclass

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import DType, NDArray


class OrtSparseFormat(enum.IntEnum):
    ORT_SPARSE_UNDEFINED = 0
    ORT_SPARSE_COO = 1
    ORT_SPARSE_CSRC = 2
    ORT_SPARSE_BLOCK_SPARSE = 4


@dataclass(frozen=True)
class SparseCooView:
    _indices: NDArray

    def indices(self) -> NDArray:
        """The position of each value in the dense tensor, in C order."""
        return self._indices


class SparseTensor:
    """The elements of a tensor that are not zero. `numpy.asarray` gives the dense tensor."""

    format = OrtSparseFormat.ORT_SPARSE_COO

    def __init__(self, dense: NDArray) -> None:
        self._dense = dense
        self._view = SparseCooView(np.flatnonzero(dense))

    def values(self) -> NDArray:
        return self._dense.reshape(-1)[self._view.indices()]

    def get_coo_data(self) -> SparseCooView:
        return self._view

    as_coo_view = get_coo_data  # onnxruntime has two such classes, with a name each

    def dense_shape(self) -> list[int]:
        return list(self._dense.shape)

    def data_type(self) -> str:
        return f"sparse_{dtypes.type_name(self._dense.dtype)}"

    def device_name(self) -> str:
        return "cpu"

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> NDArray:
        return np.array(self._dense, dtype, copy=copy)
