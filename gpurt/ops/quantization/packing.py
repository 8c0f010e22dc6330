"""Pack and Unpack: small integers as a stream of bits, the earliest in the lowest bits of the first word."""

from dataclasses import dataclass

from gpurt import dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import INT64, UINT8, UINT32
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.padding import pad


@dataclass(frozen=True)
class _BitPacking:
    """A packing scheme: `size` values are the digits, in base `radix`, of one field of `width` bits."""

    radix: int
    size: int

    @classmethod
    def from_attributes(cls, bits: int | None, radix: int | None, group_size: int | None) -> "_BitPacking":
        p.expect(
            (radix is None) == (group_size is None) == (bits is not None),
            "give either bits, or both radix and group_size",
        )
        if radix is None or group_size is None:
            p.expect(bits in range(1, 9), f"bits must be from 1 to 8, not {bits}")
            return cls(1 << (bits or 0), 1)
        p.expect(2 <= radix <= 256, f"radix must be from 2 to 256, not {radix}")
        fits = 1 <= group_size < 63 and radix**group_size < 2**63
        p.expect(fits, f"{group_size} digits in base {radix} are not a number that fits in int64")
        return cls(radix, group_size)

    @property
    def width(self) -> int:
        return int(self.radix**self.size - 1).bit_length()

    @property
    def place_values(self) -> Tensor:
        return p.literal([self.radix**place for place in range(self.size)], INT64)

    def group_count(self, value_count: Dim) -> Dim:
        """Returns how many packed numbers hold so many quantized values."""
        return (value_count + self.size - 1) // self.size

    def word_count(self, value_count: Dim, word_bits: int) -> Dim:
        return (self.group_count(value_count) * self.width + word_bits - 1) // word_bits


def _resplit_bits(fields: Tensor, width: int, new_width: int, count: Dim) -> Tensor:
    """Reads fields of `width` bits along the last axis as `count` fields of `new_width` bits, zero-padded."""
    starts = p.iota(count, 0, 2) * new_width
    most_overlapped = (new_width + 2 * width - 2) // width
    sources = starts / width + p.iota(most_overlapped)
    is_inside = sources < fields.shape[-1]
    pieces = p.cast(p.gather(fields, p.where(is_inside, sources, 0), -1), INT64)
    offsets = sources * width - starts
    pieces = p.elementwise("shift_right", pieces, p.maximum(-offsets, 0))
    pieces = p.elementwise("shift_left", pieces, p.maximum(offsets, 0)) & (2**new_width - 1)
    joined = p.reduce("sum", p.where(is_inside, pieces, 0), [-1])
    return p.reshape(joined, joined.shape[:-1])


@operator("Pack", since=29)
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = dtypes.to_onnx(UINT8),
    radix: int | None = None,
) -> Tensor:
    grouping, dtype = _BitPacking.from_attributes(bits, radix, group_size), dtypes.from_onnx(output_type)
    p.expect_type("the input", x, UINT8)
    p.expect(dtype in (UINT8, UINT32), f"cannot pack into {dtypes.type_name(dtype)}")
    rows = p.swap_axes(x, p.normal_axis(axis, x.rank))
    *outer, count = rows.shape
    if grouping.size > 1:
        groups = grouping.group_count(count)
        digits = p.reshape(pad(rows, -1, 0, groups * grouping.size - count), (*outer, groups, grouping.size))
        numbers = p.reduce("sum", p.cast(digits, INT64) * grouping.place_values, [-1])
        rows = p.reshape(numbers, (*outer, groups))
    word_bits = dtypes.bit_width(dtype)
    words = _resplit_bits(rows, grouping.width, word_bits, grouping.word_count(count, word_bits))
    return p.swap_axes(p.cast(words, dtype), axis)


@operator("Unpack", since=29)
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Tensor:
    grouping = _BitPacking.from_attributes(bits, radix, group_size)
    p.expect_type("the input", x, UINT8, UINT32)
    p.expect_type("count", count, INT64)
    p.expect_rank("count", count, 0)
    (value_count,), word_bits = p.known_dims(count), dtypes.bit_width(x.dtype)
    rows = p.swap_axes(x, p.normal_axis(axis, x.rank))
    *outer, words = rows.shape
    fits = value_count >= 0 and words == grouping.word_count(value_count, word_bits)
    p.expect(fits, f"count does not fit the {word_bits}-bit words along axis {axis}")
    if x.dtype == UINT8 and bits in (1, 2, 4, 8):  # no value spans two words
        return p.swap_axes(p.unpack_bits(rows, bits, value_count), axis)
    numbers = _resplit_bits(rows, word_bits, grouping.width, grouping.group_count(value_count))
    digits = p.elementwise("remainder", p.unsqueeze(numbers, -1) / grouping.place_values, grouping.radix)
    digits = p.reshape(p.cast(digits, UINT8), (*outer, numbers.shape[-1] * grouping.size))
    return p.swap_axes(p.narrow(digits, -1, 0, value_count), axis)
