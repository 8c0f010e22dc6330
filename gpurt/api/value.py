"""OrtValue: a tensor on the host or on a GPU."""

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpurt import dtypes, errors
from gpurt.api import dlpack
from gpurt.api.sparse import SparseTensor
from gpurt.dtypes import DType, NDArray
from gpurt.ep import HOST, Array, DeviceArray, DeviceMemory, copy, copy_to, span_of, to_host
from gpurt.ep.devices import OrtMemoryInfo
from gpurt.providers import registry


class OrtValue:
    """A tensor on the host or on a GPU."""

    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, array: NDArray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        """Wraps a contiguous array without a copy on the CPU, or copies it to a GPU."""
        if not isinstance(getattr(array, "dtype", None), np.dtype):
            cure = "OrtValue.from_dlpack(x)" if hasattr(array, "__dlpack__") else "np.asarray(x, dtype)"
            raise TypeError(f"expected a numpy array, not {type(array).__name__}; use `{cure}`")
        dtype = _checked_dtype(array.dtype, device_type)
        array = np.require(array, dtype, ["C", "A", "E"])
        memory = registry.memory_of(device_type, device_id)
        return cls(array if memory is HOST else copy_to(array, memory))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, array: NDArray, /, onnx_element_type: int) -> "OrtValue":
        """Reinterprets an array's bytes as another type of the same size."""
        dtype = dtypes.from_onnx(onnx_element_type)
        if dtype.itemsize != array.itemsize:
            raise errors.InvalidArgument(f"{array.dtype} and {dtypes.type_name(dtype)} differ in size")
        return cls.ortvalue_from_numpy(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,  # the device type settles it
        memory_info: OrtMemoryInfo | None = None,
    ) -> "OrtValue":
        """Allocates an uninitialized value. `element_type` is a numpy type or an ONNX code."""
        memory = (
            registry.memory_for(memory_info) if memory_info else registry.memory_of(device_type, device_id)
        )
        try:
            return cls(memory.allocate(_checked_shape(shape), _checked_dtype(element_type, memory.location)))
        except MemoryError as error:
            raise errors.Fail(f"out of host memory: {error}") from None

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: SparseTensor) -> "OrtValue":
        """Returns the dense tensor, which a sparse input takes too."""
        return cls(np.asarray(sparse_tensor))

    @classmethod
    def from_dlpack(cls, data: Any, /, is_bool_tensor: bool = False) -> "OrtValue":
        """Shares the memory of a contiguous array or a capsule. Old producers export bool as uint8."""
        return cls(dlpack.import_array(data, "the array", is_bool=is_bool_tensor))

    def __dlpack__(
        self,
        *,
        stream: Any = None,  # it need not wait, but the memory is not reused until it has finished
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export_capsule(self._array, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._array)

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def numpy(self) -> NDArray:
        """The value's own memory on the CPU, or a copy of it from a GPU."""
        return to_host(self._array)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> NDArray:
        return np.array(self.numpy(), dtype, copy=copy)

    def update_inplace(self, data: "NDArray | OrtValue", *, prefix: bool = False) -> None:
        """Overwrites the value. With `prefix`, `data` may have fewer rows, and replaces the first ones."""
        source = data._array if isinstance(data, OrtValue) else self.ortvalue_from_numpy(data)._array
        target = self._array
        if prefix and source.shape[1:] == target.shape[1:] and () < source.shape[:1] < target.shape[:1]:
            if isinstance(target, DeviceArray):
                target = DeviceArray(target.memory, self.data_ptr(), source.shape, target.dtype, owner=target)
            else:
                target = target[: source.shape[0]]
        if source.dtype != target.dtype or math.prod(source.shape) != math.prod(target.shape):
            raise errors.InvalidArgument(
                f"cannot update {target.dtype}{list(target.shape)} from {source.dtype}{list(source.shape)}"
            )
        copy(target, source if isinstance(source, DeviceArray) else source.reshape(target.shape))

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return dtypes.type_name(self._array.dtype)

    def element_type(self) -> int:
        return dtypes.to_onnx(self._array.dtype)

    def device_name(self) -> str:
        return self._array.memory.device_type if isinstance(self._array, DeviceArray) else "cpu"

    def data_ptr(self) -> int:
        return span_of(self._array).address

    def tensor_size_in_bytes(self) -> int:
        return span_of(self._array).nbytes

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the contents, which are loaded onto the same device."""
        device_id = self._array.memory.info.device_id if isinstance(self._array, DeviceArray) else 0
        return OrtValue.ortvalue_from_numpy, (self.numpy(), self.device_name(), device_id)

    def __repr__(self) -> str:
        return f"OrtValue({self.data_type()}, {self.shape()}, {self.device_name()})"


def array_at(
    address: int, shape: Sequence[int], element_type: Any, device_type: str, device_id: int
) -> Array:
    """Wraps a raw pointer as an array. The caller owns the memory, and keeps it alive."""
    if not isinstance(address, int | np.integer):
        raise TypeError(
            f"buffer_ptr is an address, not {type(address).__name__}: pass `x.ctypes.data` for numpy, "
            "`x.data_ptr()` for PyTorch or `x.data.ptr` for CuPy"
        )
    memory = registry.memory_of(device_type, device_id)
    extents, dtype = _checked_shape(shape), _checked_dtype(element_type, "a raw pointer")
    nbytes = math.prod(extents) * dtype.itemsize
    if nbytes and not address:
        raise errors.InvalidArgument(f"the pointer to a buffer of shape {list(extents)} is null")
    if isinstance(memory, DeviceMemory):
        return DeviceArray(memory, address, extents, dtype)
    return np.ndarray(extents, dtype, memoryview((ctypes.c_char * nbytes).from_address(address)))


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    extents = tuple(map(operator.index, shape))
    if extents and min(extents) < 0:
        raise errors.InvalidArgument(f"the shape {list(extents)} has a negative size")
    return extents


def _checked_dtype(element_type: Any, location: str) -> DType:
    dtype = dtypes.from_onnx(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    dtype = dtypes.STRING if dtype.kind in "UT" else dtype if dtype.isnative else dtype.newbyteorder("=")
    dtypes.to_onnx(dtype)
    if dtype == dtypes.STRING and location.lower() != "cpu":
        raise errors.InvalidArgument(f"strings cannot be stored in {location}")
    return dtype
