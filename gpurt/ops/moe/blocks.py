"""Converts QMoE's weights to the block layout of MatMulNBits."""

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOATS, UINT8, UINT32
from gpurt.prims import Tensor

PREPACKED = "the weights are prepacked for onnxruntime's CUDA kernels; export with weights_prepacked=0"


def to_block_layout(
    name: str, weights: Tensor, scales: Tensor, zeros: Tensor | None, k: Dim, bits: int, block_size: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns weights [E, N, blocks, bytes], scales [E, N, blocks], and zero points packed by block."""
    p.expect_type(f"the weights of {name}", weights, UINT8)
    p.expect_type(f"the scales of {name}", scales, FLOATS)
    p.expect_rank(f"the scales of {name}", scales, 2, 3)
    (experts, columns, row_bytes), per_byte = weights.shape, 8 // bits
    if columns == k and row_bytes * per_byte == scales.shape[1] != k:
        raise errors.NotImplemented(PREPACKED)
    p.expect_shape(f"the weights of {name}", weights, (experts, scales.shape[1], k // per_byte))
    blocks = scales.shape[2] if scales.rank == 3 else 1
    size = k if blocks == 1 else block_size or k // max(blocks, 1)
    is_whole = size * blocks == k and (
        blocks == 1 or (size >= 16 and dims.next_power_of_two(int(size)) == size)
    )
    p.expect(is_whole, f"the scales of {name} are {dims.show(scales.shape)}, which does not fit block_size")
    if zeros is not None:
        p.expect_type(f"the zero points of {name}", zeros, UINT8)
        rows = (experts, -(-columns // per_byte))
        packed = rows if scales.rank == 2 else (experts, columns, -(-blocks // per_byte))
        p.expect_shape(f"the zero points of {name}", zeros, packed)
        if scales.rank == 2:
            zeros = p.unsqueeze(p.unpack_bits(zeros, bits, columns), 2)
    shape = (experts, columns, blocks)
    return p.reshape(weights, (*shape, size // per_byte)), p.reshape(scales, shape), zeros


def widen_three_bits(
    name: str, weights: Tensor, scales: Tensor, zeros: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Returns 3-bit weights and their zero points as 4-bit ones that stand for the same numbers."""
    for part, x in (("weights", weights), ("zero points", zeros)):
        if x is not None:
            p.expect_type(f"the {part} of {name}", x, UINT8)
            p.expect_rank(f"the {part} of {name}", x, 3)
    p.expect_rank(f"the scales of {name}", scales, 3)
    p.expect(
        weights.shape[2] % 3 == 0,
        f"the weights of {name} are {dims.show(weights.shape)}, not rows of 3-bit values",
    )
    if zeros is not None:
        blocks = scales.shape[2]
        p.expect_shape(f"the zero points of {name}", zeros, (*scales.shape[:2], (3 * blocks + 7) // 8))
        zeros = p.narrow(_three_bits_to_nibbles(zeros), 2, 0, (blocks + 1) // 2)
    return _three_bits_to_nibbles(weights), zeros


def _three_bits_to_nibbles(packed: Tensor) -> Tensor:
    """Repacks rows of 3-bit values, low bits first. Adding 4 moves their middle to that of 4-bit values."""
    *leading, length = packed.shape
    triples = (length + 2) // 3
    packed = p.concat([packed, p.full((*leading, 3 * triples - length), 0, UINT8)], -1)
    first, *others = (p.cast(p.narrow(packed, -1, i, triples, 3), UINT32) * 256**i for i in range(3))
    words, shifts = p.unsqueeze(sum(others, first), -1), p.literal([0, 6, 12, 18], UINT32)
    pairs = p.cast(p.elementwise("shift_right", words, shifts) & 63, UINT8)
    return p.reshape((pairs & 7) + (pairs & 56) * 2 + 0x44, (*leading, 4 * triples))
