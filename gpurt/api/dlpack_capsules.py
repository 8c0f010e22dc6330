"""DLPack's capsules, and the C structures inside them."""

import ctypes
import math
import weakref
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gpurt.dtypes import DType, NDArray

VERSION = (1, 1)
_READ_ONLY = 1

# DLPack's code for each type. The width in bits tells those of one code apart.
_CODES: dict[DType, int] = {
    np.dtype(kind): code
    for code, kinds in {
        0: (np.int8, np.int16, np.int32, np.int64),
        1: (np.uint8, np.uint16, np.uint32, np.uint64),
        2: (np.float16, np.float32, np.float64),
        4: (ml_dtypes.bfloat16,),
        5: (np.complex64, np.complex128),
        6: (np.bool_,),
        10: (ml_dtypes.float8_e4m3fn,),
        11: (ml_dtypes.float8_e4m3fnuz,),
        12: (ml_dtypes.float8_e5m2,),
        13: (ml_dtypes.float8_e5m2fnuz,),
        14: (ml_dtypes.float8_e8m0fnu,),
    }.items()
    for kind in kinds
}
_TYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _DLManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", _DLTensor), ("manager", ctypes.c_void_p), ("deleter", ctypes.c_void_p))
    major, flags = VERSION[0], 0


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


# By a capsule's name: its content, and its name once it is used. A capsule does not copy its name.
_KINDS: dict[bytes, tuple[Any, bytes]] = {
    b"dltensor": (_DLManagedTensor, b"used_dltensor"),
    b"dltensor_versioned": (_DLManagedTensorVersioned, b"used_dltensor_versioned"),
}


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_named = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)
_rename = _capsule_function("PyCapsule_SetName", ctypes.c_int)


class SharedTensor(NamedTuple):
    """A tensor whose memory gpurt and another library both use."""

    device: tuple[int, int]  # DLPack's type of device, and its ordinal
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None for C order
    dtype: DType
    is_read_only: bool
    owner: object  # keeps the memory alive

    @property
    def is_contiguous(self) -> bool:
        if self.strides is None or 0 in self.shape:
            return True
        return all(
            self.shape[axis] == 1 or stride == self.dtype.itemsize * math.prod(self.shape[axis + 1 :])
            for axis, stride in enumerate(self.strides)
        )

    def as_bits(self) -> NDArray:
        """Returns a numpy view with a built-in dtype of the same size. Never read one of GPU memory."""
        size = self.dtype.itemsize
        interface = {
            "version": 3,
            "data": (self.address or size, self.is_read_only),  # an empty tensor may have no address
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"=u{size}" if size <= 8 else f"=c{size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))


class _ImportedMemory:
    """Owns imported memory. The producer's deleter runs when this is collected."""


def unpack(capsule: object) -> SharedTensor:
    """Consumes a DLPack capsule, and returns its tensor."""
    managed, used_name = _managed_tensor(capsule)
    if managed.major != VERSION[0]:
        raise BufferError(f"it is of DLPack {managed.major}, and not {VERSION[0]}")
    tensor = managed.tensor
    dtype = _TYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise BufferError(f"its type is unknown: code {tensor.code}, {tensor.lanes} x {tensor.bits} bits")
    loan = _ImportedMemory()
    _rename(capsule, used_name)
    if managed.deleter:
        weakref.finalize(loan, _Deleter(managed.deleter), ctypes.addressof(managed)).atexit = False
    return SharedTensor(
        (tensor.device_type, tensor.device_id),
        tensor.data + tensor.byte_offset,
        tuple(tensor.shape[: tensor.ndim]),
        tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None,
        dtype,
        bool(managed.flags & _READ_ONLY),
        loan,
    )


def pack(shared: SharedTensor, max_version: tuple[int, int] | None) -> Any:
    """Returns a capsule for the tensor. numpy makes it, since its deleter is C that any thread may call."""
    if shared.dtype not in _CODES:
        raise BufferError(f"{shared.dtype} cannot be shared through DLPack")
    capsule = shared.as_bits().__dlpack__(max_version=max_version)
    tensor = _managed_tensor(capsule)[0].tensor
    tensor.data, tensor.code = shared.address, _CODES[shared.dtype]
    tensor.device_type, tensor.device_id = shared.device
    return capsule


def _managed_tensor(capsule: object) -> tuple[Any, bytes]:
    """Returns the C structure in an unused capsule, and the name that marks the capsule as used."""
    for name, (structure, used_name) in _KINDS.items():
        if _is_named(capsule, name):
            return structure.from_address(_pointer(capsule, name)), used_name
    raise BufferError("it has no __dlpack__, and is not an unused DLPack capsule")
