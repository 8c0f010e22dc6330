"""Encodes the tensor maps through which Hopper's copy engine (TMA) reads boxes of an array."""

import ctypes

from cuda.bindings import driver

from gpurt import dims
from gpurt.backends.cuda.driver.launch import checked
from gpurt.backends.cuda.steps import TensorMap

_MAP_BYTES = 128
_Type = driver.CUtensorMapDataType
_Swizzle = driver.CUtensorMapSwizzle
_BY_ITEM_SIZE = {
    2: _Type.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: _Type.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
    8: _Type.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}


def encode(tensor: TensorMap, address: int) -> bytes:
    """Returns the 128 bytes of a `CUtensorMap` for an array at `address`."""
    kind = _Type.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 if tensor.rounds_to_tf32 else _BY_ITEM_SIZE[tensor.itemsize]
    # The driver lists axes from the innermost.
    sizes = [driver.cuuint64_t(max(dims.upper_bound(size), 1)) for size in reversed(tensor.shape)]
    strides = [driver.cuuint64_t(stride) for stride in reversed(tensor.row_strides)]
    array = kind, len(sizes), address, sizes, strides
    options = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        _Swizzle.CU_TENSOR_MAP_SWIZZLE_128B if tensor.is_swizzled else _Swizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if tensor.windows:
        lower, upper, steps = map(list, zip(*reversed(tensor.windows), strict=True))
        pixels, channels = tensor.box
        status, encoded = driver.cuTensorMapEncodeIm2col(
            *array, lower, upper, channels, pixels, _uint32s(1, *steps, 1), *options
        )
    else:
        box, steps = _uint32s(*reversed(tensor.box)), _uint32s(*[1] * len(sizes))
        status, encoded = driver.cuTensorMapEncodeTiled(*array, box, steps, *options)
    checked(status)
    return ctypes.string_at(encoded.getPtr(), _MAP_BYTES)


def _uint32s(*values: int) -> list[object]:
    return list(map(driver.cuuint32_t, values))
