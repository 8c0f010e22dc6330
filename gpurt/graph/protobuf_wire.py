"""Splits the large weights out of a serialized model, so that protobuf never holds copies of them.

Parsing a whole model and reading its tensors would take three times its size in memory.
"""

import itertools
import os
import uuid
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from onnx import TensorProto

# The fields of each message that lead to tensors, by their numbers in onnx.proto.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA, _DOUBLE_DATA = 2, 4, 9, 10  # of TensorProto
# A packed list of floats has the same bytes as raw_data. Integers are varints, and do not.
_PACKED_DATA: dict[int, int] = {
    TensorProto.FLOAT: _FLOAT_DATA,
    TensorProto.COMPLEX64: _FLOAT_DATA,
    TensorProto.DOUBLE: _DOUBLE_DATA,
    TensorProto.COMPLEX128: _DOUBLE_DATA,
}
_LARGE = 1 << 13
_MAX_DEPTH = 100  # protobuf refuses what is nested deeper
_MAX_FIELDS = 64  # an attribute or a tensor with more is an unpacked list, which is too slow to walk here
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class ByteRange(NamedTuple):
    offset: int
    length: int


class _WireField(NamedTuple):
    """One protobuf field's number and byte offsets."""

    number: int
    wire_type: int
    start: int
    payload: int
    end: int

    @property
    def is_large(self) -> bool:
        return self.end - self.payload >= _LARGE


def split_weights(data: BinaryIO) -> tuple[bytes, dict[str, ByteRange]]:
    """Returns the model with its large tensors made external, and each one's byte range in `data`."""
    splitter = _WeightSplitter(data)
    return splitter.strip("model", 0, data.seek(0, os.SEEK_END), 0), splitter.extents


class _WeightSplitter:
    def __init__(self, data: BinaryIO) -> None:
        self._data = data
        self._prefix = uuid.uuid4().hex  # so that no location of the model's own is taken for one of these
        self.extents: dict[str, ByteRange] = {}

    def strip(self, message: str, start: int, end: int, depth: int) -> bytes:
        """Returns the message in this byte range, with its large tensors' data replaced by references."""
        fields = _scan_fields(self._data, start, end)
        if message in ("attribute", "tensor"):
            first = list(itertools.islice(fields, _MAX_FIELDS))
            if first[-1].end < end:
                return self._read(start, end)
            if message == "tensor":
                return self._strip_tensor(first)
            fields = iter(first)
        pieces, position = [], start
        for field in fields:
            child = _CHILDREN[message].get(field.number)
            if child and field.is_large and depth < _MAX_DEPTH:
                payload = self.strip(child, field.payload, field.end, depth + 1)
                tag = _encode_varint(field.number << 3 | _DELIMITED)
                pieces += [self._read(position, field.start), tag, _encode_varint(len(payload)), payload]
                position = field.end
        return b"".join([*pieces, self._read(position, end)])

    def _strip_tensor(self, fields: Sequence[_WireField]) -> bytes:
        start, end = fields[0].start, fields[-1].end
        data_type = 0
        for field in fields:
            if (field.number, field.wire_type) == (_DATA_TYPE, _VARINT):
                data_type, _ = _read_varint(self._data, field.payload, field.end)
        match [field for field in fields if field.number in (_RAW_DATA, _PACKED_DATA.get(data_type))]:
            case [values] if values.is_large:
                location = f"{self._prefix}-{len(self.extents)}"
                self.extents[location] = ByteRange(values.payload, values.end - values.payload)
                reference = TensorProto(data_location=TensorProto.EXTERNAL)
                reference.external_data.add(key="location", value=location)
                rest = self._read(start, values.start) + self._read(values.end, end)
                return b"".join([rest, reference.SerializeToString()])
        return self._read(start, end)

    def _read(self, start: int, end: int) -> bytes:
        self._data.seek(start)
        return self._data.read(end - start)


def _scan_fields(data: BinaryIO, position: int, end: int) -> Iterator[_WireField]:
    while position < end:
        start = position
        tag, payload = _read_varint(data, position, end)
        wire_type = tag & 7
        if tag >> 3 == 0 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise DecodeError(f"byte {start} does not start a protobuf field")
        if wire_type == _VARINT:
            _, position = _read_varint(data, payload, end)
        elif wire_type == _DELIMITED:
            length, payload = _read_varint(data, payload, end)
            position = payload + length
        else:
            position = payload + (8 if wire_type == _FIXED64 else 4)
        if position > end:
            raise DecodeError(f"the field at byte {start} is cut short, as in a truncated file")
        yield _WireField(tag >> 3, wire_type, start, payload, position)


def _read_varint(data: BinaryIO, position: int, end: int) -> tuple[int, int]:
    """Returns the varint at `position`, and the position after it."""
    value = 0
    data.seek(position)
    for index, byte in enumerate(data.read(min(10, end - position))):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError(f"the number at byte {position} is cut short, as in a truncated file")


def _encode_varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])
