"""MatMulBnb4: weights in the FP4 and NF4 formats of bitsandbytes."""

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, UINT8
from gpurt.ops.linear import matmul
from gpurt.ops.quantization.blocks import check_packing
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.codebook import dequantize_codebook

# FP4 has a sign bit, and these magnitudes. NF4's levels are quantiles of the normal distribution.
_FP4 = tuple(sign * size / 12 for sign in (1.0, -1.0) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,  # only keeps onnxruntime from reusing its own table
) -> Tensor:
    """Multiplies by FP4 or NF4 weights [N, K], whose blocks run on from one row into the next."""
    check_packing(4, block_size)
    p.expect(quant_type in (0, 1), f"quant_type must be 0 for FP4 or 1 for NF4, not {quant_type}")
    p.expect(min(K, N) >= 0, f"K and N cannot be {K} and {N}")
    p.expect_type("A", a, dtypes.HALVES | {FLOAT32})
    p.expect_type("B", b, UINT8)
    p.expect_type("absmax", absmax, a.dtype)

    def vector(name: str, x: Tensor, length: int) -> Tensor:
        p.expect(x.size >= length, f"{name} has shape {dims.show(x.shape)}, but needs {length} elements")
        return p.narrow(p.reshape(x, (x.size,)), 0, 0, length)

    packed = vector("B", b, dims.ceil_div(N * K, 2))
    scales = vector("absmax", absmax, dims.ceil_div(N * K, block_size))
    levels = p.literal(_NF4 if quant_type else _FP4, FLOAT32)
    weights = p.reshape(dequantize_codebook(packed, scales, levels, N * K, block_size), (N, K))
    return matmul(a, p.swap_axes(weights) if transB else weights)
