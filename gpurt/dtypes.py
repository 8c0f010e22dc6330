"""Element types and their ONNX codes. Inside gpurt they are numpy dtypes; strings are object arrays."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt
import onnx

from gpurt import errors

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
UINT16: DType = np.dtype(np.uint16)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOAT8_E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8_E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
FLOAT4: DType = np.dtype(ml_dtypes.float4_e2m1fn)
STRING: DType = np.dtype(object)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8))
INDICES = frozenset({INT32, INT64})
NUMBERS = FLOATS | INTEGERS
ARITHMETIC = NUMBERS | {BOOL}

# The narrow types are storage types, one element to a byte. They are moved and cast, but have no arithmetic.
FLOAT8S = frozenset(np.dtype(f"float8_{form}") for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"))
NARROW_FLOATS = FLOAT8S | {FLOAT8_E8M0, FLOAT4, np.dtype("float6_e2m3fn"), np.dtype("float6_e3m2fn")}
NARROW_INTEGERS = frozenset(map(np.dtype, ("int4", "uint4", "int2", "uint2")))
NARROW = NARROW_FLOATS | NARROW_INTEGERS

_BY_CODE: dict[int, DType] = {
    code: onnx.helper.tensor_dtype_to_np_dtype(code) for code in onnx.helper.get_all_tensor_dtypes()
}
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}


def from_onnx(code: int) -> DType:
    if code not in _BY_CODE:
        raise errors.InvalidArgument(f"{code} is not an ONNX element type")
    return _BY_CODE[code]


def to_onnx(dtype: DType) -> int:
    if dtype not in _CODES:
        raise errors.InvalidArgument(f"ONNX has no element type for numpy's {dtype}")
    return _CODES[dtype]


def from_type_name(name: str) -> DType:
    """The inverse of `type_name`."""
    return from_onnx(onnx.TensorProto.DataType.Value(name.removeprefix("tensor(").removesuffix(")").upper()))


def type_name(dtype: DType) -> str:
    """Returns onnxruntime's name for the dtype, such as `tensor(float)`."""
    return f"tensor({onnx.TensorProto.DataType.Name(to_onnx(dtype)).lower()})"


def widened(dtype: DType) -> DType:
    """Returns the dtype that arithmetic on `dtype` uses: float32 for half precision, otherwise itself."""
    return FLOAT32 if dtype in HALVES else dtype


def try_cast(array: NDArray, dtype: DType) -> NDArray | None:
    """Casts the array, or returns None if that would lose more than a float's last digits."""
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    pair = map(np.isfinite, (array, result)) if "float" in dtype.name else (array, result)
    return result if np.array_equal(*pair) else None


def bit_width(dtype: DType) -> int:
    """Returns the bits of one element in a model's file. In memory each has at least a byte."""
    if dtype not in NARROW:
        return 8 * dtype.itemsize
    return int((ml_dtypes.iinfo(dtype) if dtype in NARROW_INTEGERS else ml_dtypes.finfo(dtype)).bits)


def finite_limits(dtype: DType) -> tuple[float, float]:
    """The lowest and highest finite values of a number type, narrow or not."""
    if dtype in INTEGERS or dtype in NARROW_INTEGERS:
        return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and highest values of an arithmetic type, infinities included."""
    if dtype in INTEGERS:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)
