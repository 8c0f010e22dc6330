"""The inputs and outputs that a model declares as sparse tensors. They are held dense."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gpurt import dtypes, errors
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

    @classmethod
    def sparse_coo_from_numpy(
        cls, dense_shape: Sequence[int], values: NDArray, coo_indices: NDArray, ort_device: object = None
    ) -> Self:
        """Makes a tensor from each value's position in C order, or from a row of its coordinates."""
        shape, values, indices = tuple(map(int, dense_shape)), np.asarray(values), np.asarray(coo_indices)
        is_flat = indices.shape == values.shape
        if values.ndim != 1 or not (is_flat or indices.shape == (len(values), len(shape))):
            raise errors.InvalidArgument(f"indices {indices.shape} do not fit sparse values {values.shape}")
        bounds = math.prod(shape) if is_flat else shape
        if (
            indices.dtype.kind not in "iu"
            or min(shape, default=0) < 0
            or np.any((indices < 0) | (indices >= bounds))
        ):
            raise errors.InvalidArgument(f"sparse indices must be integers within the shape {list(shape)}")
        dense = np.full(shape, "", object) if values.dtype.kind in "OU" else np.zeros(shape, values.dtype)
        dense.put(indices if is_flat else np.ravel_multi_index(tuple(indices.T), shape), values)
        return cls(dense)

    @classmethod
    def sparse_csr_from_numpy(
        cls,
        dense_shape: Sequence[int],
        values: NDArray,
        inner_indices: NDArray,
        outer_indices: NDArray,
        ort_device: object = None,
    ) -> Self:
        """Makes a matrix from each value's column, and the offsets at which the rows start and end."""
        columns, offsets = np.ravel(inner_indices), np.ravel(outer_indices)
        fits = len(dense_shape) == 2 and offsets.dtype.kind in "iu" and len(offsets) == dense_shape[0] + 1 > 0
        if not fits or offsets[0] != 0 or offsets[-1] != len(columns) or np.any(offsets[1:] < offsets[:-1]):
            raise errors.InvalidArgument("outer_indices must rise from 0 to the number of values, row by row")
        rows = np.repeat(np.arange(dense_shape[0]), np.diff(offsets).astype(np.int64))
        return cls.sparse_coo_from_numpy(dense_shape, values, np.stack([rows, columns], 1), ort_device)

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
