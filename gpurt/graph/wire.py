"""Splits the large weights out of a serialized model, so that protobuf never holds copies of them.

Parsing a whole model and reading its tensors would take three times its size in memory.
"""

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

# Field numbers on the way from ModelProto to a weight's bytes: graph, initializer, raw_data.
_PATH_TO_WEIGHTS = (7, 5, 9)
_LARGE = 1 << 16
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class Extent(NamedTuple):
    offset: int
    length: int


def split_weights(data: BinaryIO) -> tuple[bytes, dict[int, Extent]]:
    """The model without its large weights, and where in `data` each of those lies, by initializer index."""
    initializers: list[Extent | None] = []
    skeleton = _strip(data, 0, data.seek(0, os.SEEK_END), 0, initializers)
    return skeleton, {index: extent for index, extent in enumerate(initializers) if extent}


def _strip(data: BinaryIO, start: int, end: int, depth: int, initializers: list[Extent | None]) -> bytes:
    kept = []
    for tag, field_start, payload_start, field_end in _fields(data, start, end):
        is_on_path = tag == _PATH_TO_WEIGHTS[depth] << 3 | _DELIMITED
        if is_on_path and depth == 1:
            initializers.append(None)
        if not is_on_path or (depth > 0 and field_end - payload_start < _LARGE):
            data.seek(field_start)
            kept.append(data.read(field_end - field_start))
        elif depth == 2:
            initializers[-1] = Extent(payload_start, field_end - payload_start)
        else:
            payload = _strip(data, payload_start, field_end, depth + 1, initializers)
            kept += [_encode(tag), _encode(len(payload)), payload]
    return b"".join(kept)


def _fields(data: BinaryIO, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, start, payload start and end."""
    while position < end:
        start = position
        tag, payload = _decode(data, position, end)
        wire_type = tag & 7
        if tag >> 3 == 0 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise DecodeError(f"byte {start} does not start a protobuf field")
        if wire_type == _VARINT:
            _, position = _decode(data, payload, end)
        elif wire_type == _DELIMITED:
            length, payload = _decode(data, payload, end)
            position = payload + length
        else:
            position = payload + (8 if wire_type == _FIXED64 else 4)
        if position > end:
            raise DecodeError(f"the field at byte {start} is cut short, as in a truncated file")
        yield tag, start, payload, position


def _decode(data: BinaryIO, position: int, end: int) -> tuple[int, int]:
    value = 0
    data.seek(position)
    for index, byte in enumerate(data.read(min(10, end - position))):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError(f"the number at byte {position} is cut short, as in a truncated file")


def _encode(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])
