"""QMoE's float8, MXFP4 and NVFP4 experts, which stay narrow."""

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT4, FLOAT8_E4M3, FLOAT8_E8M0, FLOAT32, UINT8
from gpurt.ops.quantization.affine import required
from gpurt.prims import Tensor
from gpurt.prims.gemm import pack_nibbles
from gpurt.prims.minifloats import MinifloatWeights

# By `quant_type`: the values in a block, and the type of its scale.
_FLOAT4_BLOCKS = {"fp4": (32, FLOAT8_E8M0), "wfp4afp8": (32, FLOAT8_E8M0), "nvfp4": (16, FLOAT8_E4M3)}
MINIFLOAT_QUANT_TYPES = ("fp8", *_FLOAT4_BLOCKS)


def float8_experts(
    name: str, weights: Tensor, scales: Tensor | None, global_scales: Tensor | None, block_size: int
) -> MinifloatWeights:
    """Checks [experts, N, K] weights with a scale for each square block or, without blocks, each expert."""
    p.expect_type(f"the weights of {name}", weights, FLOAT8_E4M3)
    experts, columns, k = map(int, weights.shape)
    if block_size <= 0:
        scales = p.broadcast(_checked_global_scales(name, global_scales, experts), (experts, columns, 1))
        return MinifloatWeights(weights, FLOAT8_E4M3, scales, max(k, 1))
    scales = required(f"{name}_scales", scales)
    p.expect_type(f"{name}_scales", scales, FLOAT32, dtypes.HALVES)
    p.expect_shape(
        f"{name}_scales", scales, (experts, *(dims.ceil_div(each, block_size) for each in (columns, k)))
    )
    by_row = p.gather(scales, p.iota(columns) / block_size, 1)
    return MinifloatWeights(weights, FLOAT8_E4M3, by_row, min(block_size, max(k, 1)))


def float4_experts(
    name: str,
    packed: Tensor,
    scales: Tensor | None,
    global_scales: Tensor | None,
    quant_type: str,
    *,
    is_row_major: bool,
) -> MinifloatWeights:
    """Checks weights of shape [experts, K, N / 2], and repacks them along K unless `is_row_major`."""
    block_size, scale_type = _FLOAT4_BLOCKS[quant_type]
    p.expect_type(f"the weights of {name}", packed, UINT8)
    experts, k, columns = packed.shape[0], packed.shape[1], packed.shape[2] * 2
    p.expect(
        k % block_size == 0,
        f"the weights of {name} are {dims.show(packed.shape)}, but need blocks of {block_size} rows",
    )
    scales = required(f"{name}_scales", scales)
    p.expect_type(f"{name}_scales", scales, scale_type)
    p.expect_shape(f"{name}_scales", scales, (experts, columns, k // block_size))
    if is_row_major:
        packed = p.reshape(packed, (experts, columns, k // 2))
    else:
        packed = pack_nibbles(p.swap_axes(p.unpack_bits(packed, 4, columns)))
    return MinifloatWeights(
        packed, FLOAT4, scales, block_size, _checked_global_scales(name, global_scales, experts)
    )


def _checked_global_scales(name: str, scales: Tensor | None, experts: Dim) -> Tensor:
    scales = required(f"{name}_global_scale", scales)
    p.expect_type(f"{name}_global_scale", scales, FLOAT32)
    p.expect_shape(f"{name}_global_scale", scales, (experts,))
    return p.reshape(scales, (experts, 1, 1))
