"""QMoE's float8, MXFP4 and NVFP4 experts, which stay narrow and are dequantized on each run."""

from dataclasses import dataclass

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT4, FLOAT8_E4M3, FLOAT8_E8M0, FLOAT32, UINT8, DType
from gpurt.ops.quantization.affine import required
from gpurt.prims import Tensor
from gpurt.prims.experts import expert_matmul
from gpurt.prims.gemm import pack_nibbles
from gpurt.prims.minifloats import dequantize_minifloats

# By `quant_type`: the values in a block, and the type of its scale.
_FLOAT4_BLOCKS = {"fp4": (32, FLOAT8_E8M0), "nvfp4": (16, FLOAT8_E4M3)}
MINIFLOAT_QUANT_TYPES = ("fp8", *_FLOAT4_BLOCKS)


@dataclass(frozen=True)
class MinifloatExperts:
    """One projection's weights for all experts, as `dequantize_minifloats` takes each expert's."""

    packed: Tensor  # [experts, N, bytes in a row]
    scales: Tensor  # [experts, N, blocks]
    global_scales: Tensor  # [experts]
    stored: DType
    block_size: int

    def project(self, rows: Tensor, choices: Tensor, bias: Tensor | None) -> Tensor:
        """Like `expert_matmul`. With fewer choices than experts, only the chosen ones are dequantized."""
        tables = [self.packed, self.scales, self.global_scales]
        if choices.size < self.packed.shape[0]:
            chosen = p.reshape(choices, (choices.size,))
            if bias is not None:
                p.expect_shape("the bias", bias, self.packed.shape[:2])
                bias = p.gather(bias, chosen)
            tables = [p.gather(table, chosen) for table in tables]
            choices = p.reshape(p.iota(choices.size), choices.shape)
        packed, scales, global_scales = tables
        experts, columns, _ = packed.shape
        weights = dequantize_minifloats(
            p.reshape(packed, (experts * columns, packed.shape[2])),
            p.reshape(scales, (experts * columns, scales.shape[2])),
            p.reshape(p.broadcast(p.unsqueeze(global_scales, 1), (experts, columns)), (experts * columns,)),
            stored=self.stored,
            block_size=self.block_size,
            dtype=rows.dtype,
        )
        return expert_matmul(rows, choices, p.reshape(weights, (experts, columns, weights.shape[1])), bias)


def float8_experts(
    name: str, weights: Tensor, scales: Tensor | None, global_scales: Tensor | None, block_size: int
) -> MinifloatExperts:
    """Checks [experts, N, K] weights with a scale for each square block or, without blocks, each expert."""
    p.expect_type(f"the weights of {name}", weights, FLOAT8_E4M3)
    experts, columns, k = map(int, weights.shape)
    if block_size <= 0:
        ones = p.full((experts, columns, 1), 1, FLOAT32)
        return MinifloatExperts(
            weights, ones, _checked_global_scales(name, global_scales, experts), FLOAT8_E4M3, max(k, 1)
        )
    scales = required(f"{name}_scales", scales)
    p.expect_type(f"{name}_scales", scales, FLOAT32, dtypes.HALVES)
    p.expect_shape(
        f"{name}_scales", scales, (experts, *(dims.ceil_div(each, block_size) for each in (columns, k)))
    )
    by_row = p.gather(scales, p.iota(columns) / block_size, 1)
    return MinifloatExperts(
        weights, by_row, p.full((experts,), 1, FLOAT32), FLOAT8_E4M3, min(block_size, max(k, 1))
    )


def float4_experts(
    name: str,
    packed: Tensor,
    scales: Tensor | None,
    global_scales: Tensor | None,
    quant_type: str,
    *,
    is_row_major: bool,
) -> MinifloatExperts:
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
    return MinifloatExperts(
        packed, scales, _checked_global_scales(name, global_scales, experts), FLOAT4, block_size
    )


def _checked_global_scales(name: str, scales: Tensor | None, experts: Dim) -> Tensor:
    scales = required(f"{name}_global_scale", scales)
    p.expect_type(f"{name}_global_scale", scales, FLOAT32)
    p.expect_shape(f"{name}_global_scale", scales, (experts,))
    return scales
