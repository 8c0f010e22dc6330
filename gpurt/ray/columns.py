"""Arrow columns to arrays and back. A tensor is a list in a list, to the depth of its rank."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpurt import dtypes
from gpurt.dtypes import NDArray
from gpurt.ray.errors import BatchError

_RAY_TENSORS = {f"ray.data.arrow_{name}" for name in ("tensor", "tensor_v2", "variable_shaped_tensor")}


def to_numpy(column: pa.Array) -> NDArray:
    """Converts a column to one array, or to an object array of rows if they are ragged or null."""
    if (whole := _to_dense_array(column)) is not None:
        return whole
    rows = np.empty(len(column), object)
    for index in range(len(column)):
        row = _to_dense_array(column.slice(index, 1))
        rows[index] = column[index].as_py() if row is None else row[0]
    return rows


def to_arrow(column: NDArray, declared: Sequence[int | str | None]) -> pa.Array:
    """Converts an output to a column, typed by its `declared` shape so that all parts agree."""
    if column.dtype == object and isinstance(column.flat[0] if column.size else None, np.ndarray):
        return pa.concat_arrays([to_arrow(row[None], declared) for row in column])
    if column.dtype == dtypes.STRING or column.dtype.kind == "U":
        array = pa.array(column.ravel(), pa.string())
    else:
        array = pa.array(column.ravel() if column.dtype.isbuiltin == 1 else column.ravel().astype(np.float32))
    for axis in reversed(range(1, column.ndim)):
        size, count = column.shape[axis], math.prod(column.shape[:axis])
        if size and len(declared) == column.ndim and declared[axis] == size:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:
            array = pa.LargeListArray.from_arrays(np.arange(count + 1) * size, array)
    return array


def _to_dense_array(column: pa.Array) -> NDArray | None:
    """Converts a column to one dense array, or returns None if it is ragged or holds a null."""
    shape = [len(column)]
    while not column.null_count:
        kind = column.type
        if isinstance(kind, pa.FixedShapeTensorType):
            if (order := kind.permutation) and order != np.argsort(order).tolist():
                # pyarrow writes the inverse of what the format says, and only here do the two differ.
                raise BatchError(f"the tensors' permutation {order} is ambiguous; store them in C order")
            return _stack_tensors(column.to_numpy_ndarray(), shape)
        if isinstance(kind, pa.BaseExtensionType):
            if kind.extension_name in _RAY_TENSORS:
                return _stack_tensors(column.to_numpy(zero_copy_only=False), shape)
            column = column.storage
        elif isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            lengths = pc.unique(pc.list_value_length(column)).to_pylist() or [0]
            if len(lengths) > 1:
                return None
            shape += lengths
            column = column.flatten()
        else:
            return np.asarray(column.to_numpy(zero_copy_only=False)).reshape(shape)
    return None


def _stack_tensors(tensors: NDArray, leading: Sequence[int]) -> NDArray | None:
    if tensors.dtype == object and tensors.ndim == 1:  # each has a shape of its own
        if len({each.shape for each in tensors}) != 1:
            return None
        tensors = np.stack(tensors.tolist())
    return tensors.reshape(*leading, *tensors.shape[1:])
