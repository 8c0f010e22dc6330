"""Encodes tensor maps, within the driver's limits. The layout is that of `core/tensor_maps.h`."""

import ctypes
import struct

from .errors import DriverError, Status, Violation

_LAYOUT = struct.Struct("<Q 4s 4B 4Q 5I 5H 5B B 3h 3h")
_ELEMENT_BYTES = {
    "UINT8": 1,
    "UINT16": 2,
    "FLOAT16": 2,
    "BFLOAT16": 2,
    "FLOAT32": 4,
    "TFLOAT32": 4,
    "UINT64": 8,
}
_SWIZZLE_BYTES = (0, 32, 64, 128)
_CORNER_BITS = {3: 16, 4: 8, 5: 5}  # by rank


def cuTensorMapEncodeTiled(kind, rank, address, sizes, strides, box, steps, *options):
    _require(1 <= rank <= 5 and all(1 <= int(side) <= 256 for side in box), "a box has sides of 1 to 256")
    if any(int(step) != 1 for step in steps):
        raise Violation("a tiled tensor map with element strides is not modelled")
    return _encode(kind, rank, address, sizes, strides, box, steps, (), (), *options)


def cuTensorMapEncodeIm2col(
    kind, rank, address, sizes, strides, lower, upper, channels, pixels, steps, *options
):
    _require(rank in _CORNER_BITS, "im2col takes 3 to 5 axes")
    limit = 1 << (_CORNER_BITS[rank] - 1)
    _require(all(-limit <= corner < limit for corner in (*lower, *upper)), "a corner is out of range")
    extents = zip(sizes[1:-1], lower, upper, strict=True)
    _require(all(int(size) + last - first > 0 for size, first, last in extents), "the box is empty")
    _require(1 <= channels <= 256 and 1 <= pixels <= 1024, "too many channels or pixels")
    if int(steps[0]) != 1 or int(steps[-1]) != 1:
        raise Violation("element strides along channels or images are not modelled")
    return _encode(kind, rank, address, sizes, strides, (channels, pixels), steps, lower, upper, *options)


def _encode(kind, rank, address, sizes, strides, box, steps, lower, upper, interleave, swizzle, _, fill):
    from cuda.bindings import driver

    name = kind.name.removeprefix("CU_TENSOR_MAP_DATA_TYPE_")
    if name not in _ELEMENT_BYTES or interleave or fill or swizzle >= len(_SWIZZLE_BYTES):
        raise Violation("that type, interleaving, swizzle or fill of a tensor map is not modelled")
    sizes, strides, box, steps = ([int(each) for each in values] for values in (sizes, strides, box, steps))
    row_bytes, swizzle_bytes = box[0] * _ELEMENT_BYTES[name], _SWIZZLE_BYTES[swizzle]
    _require(len(sizes) == len(steps) == len(strides) + 1 == rank, "a list does not match the rank")
    _require(address % 16 == 0 and row_bytes % 16 == 0, "the address and a box's rows are multiples of 16")
    _require(all(1 <= size <= 1 << 32 for size in sizes), "a size is out of range")
    _require(all(stride % 16 == 0 and 0 <= stride < 1 << 40 for stride in strides), "a stride is unfit")
    _require(all(1 <= step <= 8 for step in steps), "an element stride is out of range")
    _require(row_bytes <= (swizzle_bytes or row_bytes), "a box's row is longer than the swizzle")
    if row_bytes < swizzle_bytes:
        raise Violation("a box whose rows are shorter than the swizzle is not modelled")
    packed = _LAYOUT.pack(
        *(address, b"tmap", rank, _ELEMENT_BYTES[name], name == "TFLOAT32", bool(lower)),
        *(*_filled(strides, 4), *_filled(sizes, 5), *_filled(box, 5), *_filled(steps, 5), swizzle_bytes),
        *(*_filled(lower, 3), *_filled(upper, 3)),
    )
    encoded = driver.CUtensorMap()
    ctypes.memmove(encoded.getPtr(), packed, len(packed))
    return encoded


def _filled(values, length):
    return [*values, *[0] * (length - len(values))]


def _require(condition, reason):
    if not condition:
        raise DriverError(Status.INVALID_VALUE, reason)
