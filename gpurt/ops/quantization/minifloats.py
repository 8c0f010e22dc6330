"""Matmuls with float8 and float4 operands. Kernels widen them as they read, so any GPU can run them."""

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT4, FLOAT8_E4M3, FLOAT32, UINT8, DType
from gpurt.ops.activations import gelu, relu
from gpurt.ops.linear import finish_gemm
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.conversions import reinterpret
from gpurt.prims.minifloats import MinifloatWeights

_FLOAT8S = {FLOAT8_E4M3, np.dtype("float8_e5m2")}
_REALS = dtypes.HALVES | {FLOAT32}


@operator("GemmFloat8", domain=MICROSOFT)
def gemm_float8(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_y: Tensor | None = None,
    *,
    activation: str = "NONE",
    alpha: float = 1.0,
    beta: float = 0.0,
    dtype: int = dtypes.to_onnx(FLOAT32),
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """Computes `scale_y * activation(alpha * (scale_a * A) @ (scale_b * B) + beta * C)` in float32."""
    p.expect_one_of("activation", activation, ("NONE", "RELU", "GELU"))
    result_type = dtypes.from_onnx(dtype)
    p.expect(result_type in _FLOAT8S | _REALS, f"the result cannot be {dtypes.type_name(result_type)}")
    for name, matrix in (("A", a), ("B", b)):
        p.expect_type(name, matrix, _FLOAT8S, _REALS)
        p.expect_rank(name, matrix, 2)
    if c is not None:
        p.expect_type("C", c, _REALS)
    a = p.convert(p.swap_axes(a) if transA else a, FLOAT32) * _scalar_scale("scaleA", scale_a)
    y = _multiply_by_rows(a, b if transB else p.swap_axes(b)) * _scalar_scale("scaleB", scale_b)
    y = finish_gemm(y, c, alpha, beta, FLOAT32)
    if activation != "NONE":  # cuBLASLt defines the operator, and its GELU is the tanh form
        y = relu(y) if activation == "RELU" else gelu(y, approximate="tanh")
    return p.convert(y if scale_y is None else y * _scalar_scale("scaleY", scale_y), result_type)


def _multiply_by_rows(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b.T` in float32. Float8 weights stay narrow."""
    if b.constant is None or b.dtype not in _FLOAT8S:
        return p.matmul(a, p.swap_axes(p.convert(b, FLOAT32)))
    columns, k = map(int, b.shape)
    _expect_rows_of(a, k)
    return MinifloatWeights(b, b.dtype, p.full((columns, 1), 1, FLOAT32), max(k, 1)).matmul(a)


def _expect_rows_of(a: Tensor, k: Dim) -> None:
    fits = a.rank > 0 and a.shape[-1] == k
    p.expect(fits, f"A has shape {dims.show(a.shape)}, but B has rows of {dims.traced_value(k)} values")


@operator("MatMulBlockQuantizedFp8Weight", domain=MICROSOFT)
def matmul_block_quantized_fp8_weight(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    a_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    block_size: int = 128,
) -> Tensor:
    p.expect_type("B", b, FLOAT8_E4M3)
    p.expect_type("b_scale", b_scale, FLOAT32)
    if a_scale is not None:
        scale = _scalar_scale("a_scale", a_scale)
        rounded = p.convert(p.convert(p.cast(a, FLOAT32) / scale, FLOAT8_E4M3), FLOAT32)
        a = p.cast(rounded * scale, a.dtype)
    return _block_scaled_matmul(a, b, b_scale, None, bias, FLOAT8_E4M3, block_size)


@operator("MatMulBlockQuantizedFp4Weight", domain=MICROSOFT)
def matmul_block_quantized_fp4_weight(
    a: Tensor,
    b: Tensor,
    weight_scale: Tensor,
    weight_scale_2: Tensor,
    input_scale: Tensor | None = None,  # only for kernels that quantize the activations
    bias: Tensor | None = None,
    *,
    block_size: int = 16,
) -> Tensor:
    """Multiplies by NVFP4 weights, whose block scales are the bytes of float8 values."""
    p.expect_type("B", b, UINT8)
    p.expect_type("weight_scale", weight_scale, UINT8)
    scales, global_scale = (
        reinterpret(weight_scale, FLOAT8_E4M3),
        _scalar_scale("weight_scale_2", weight_scale_2),
    )
    return _block_scaled_matmul(a, b, scales, global_scale, bias, FLOAT4, block_size)


def _block_scaled_matmul(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    bias: Tensor | None,
    stored: DType,
    block_size: int,
) -> Tensor:
    """Returns `a @ weights.T + bias`, for [N, K] weights."""
    p.expect(0 < block_size < 2**31, f"block_size must be a positive int32, not {block_size}")
    p.expect_type("A", a, dtypes.HALVES)
    p.expect_rank("B", packed, 2)
    weights, columns = MinifloatWeights(packed, stored, scales, block_size, global_scale), packed.shape[0]
    _expect_rows_of(a, weights.k)
    p.expect_shape("the tensor of block scales", scales, (columns, dims.ceil_div(int(weights.k), block_size)))
    y = p.reshape(weights.matmul(p.unsqueeze(a, 0) if a.rank == 1 else a), (*a.shape[:-1], columns))
    if bias is None:
        return y
    p.expect_shape("bias", bias, (columns,))
    return y + bias


def _scalar_scale(name: str, scale: Tensor | None) -> Tensor:
    """Returns a checked per-tensor scale as a float32 scalar, or 1 if it is missing."""
    if scale is None:
        return p.scalar(1, FLOAT32)
    p.expect_type(name, scale, FLOAT32)
    p.expect_shape(name, scale, (), (1,))
    return p.reshape(scale, ())
