"""MatMulFpQ4, the forerunner of MatMulNBits, whose weights, scales and zero points share one blob."""

from gpurt import dims
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, UINT8
from gpurt.ops.quantization.block_bytes import BlockBytes
from gpurt.ops.quantization.blocks import matmul_n_bits
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.gemm import pack_nibbles

# By `blk_quant_type`: the values in a block, and whether it has a zero point.
_BLOCK_TYPES = {0: (32, False), 1: (32, True), 2: (64, False)}


@operator("MatMulFpQ4", domain=MICROSOFT)
def matmul_fp_q4(a: Tensor, b: Tensor, b_shape: Tensor, *, blk_quant_type: int = 1) -> Tensor:
    """Multiplies by 4-bit weights [K, N], which are repacked for MatMulNBits.

    Each column is a run of blocks: a float32 scale, an optional byte of zero point, and the values. Of each
    32 values, the first 16 are in the low nibbles.
    """
    p.expect(blk_quant_type in _BLOCK_TYPES, f"blk_quant_type must be 0, 1 or 2, not {blk_quant_type}")
    p.expect_type("A", a, FLOAT32)
    p.expect_type("B", b, UINT8)
    p.expect_shape("B_shape", b_shape, (2,))
    k, columns = p.known_ints(b_shape)
    p.expect(min(k, columns) >= 0, f"B_shape cannot be {[k, columns]}")
    block_size, has_zero = _BLOCK_TYPES[blk_quant_type]
    blocks, header = dims.ceil_div(k, block_size), FLOAT32.itemsize + has_zero
    shape = columns * blocks, header + block_size // 2
    p.expect_shape("B", b, (dims.product(shape),))
    fields = BlockBytes(p.reshape(b, shape))

    values = p.reshape(fields.unpack(header, block_size // 2, 4, run=16), (columns, blocks, block_size))
    scales, zeros = p.reshape(fields.float_at(0, FLOAT32), (columns, blocks)), None
    if has_zero:
        zeros = p.reshape(fields.bytes(FLOAT32.itemsize, 1), (columns, blocks))
        zeros = p.require(zeros, zeros < 16, "a zero point in B does not fit 4 bits")
        zeros = pack_nibbles(p.concat([zeros, p.full((columns, blocks % 2), 0, UINT8)], 1))
    return matmul_n_bits(a, pack_nibbles(values), scales, zeros, K=k, N=columns, block_size=block_size)
