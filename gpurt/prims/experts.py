"""Mixture-of-experts matmuls: each token chooses its weight matrices, and only those are read."""

from typing import Any

import numpy as np

from gpurt import dims, dtypes
from gpurt.dtypes import FLOAT32, INT64, DType, NDArray
from gpurt.prims.checks import common_type, expect, expect_rank, expect_shape, expect_type
from gpurt.prims.gemm import dequantize, matmul
from gpurt.prims.generic import gather
from gpurt.prims.pointwise import cast, widen
from gpurt.prims.tape import record
from gpurt.prims.tensor import Primitive, Tensor
from gpurt.prims.views import reshape, swap_axes, unsqueeze


def _expert_matmul_reference(
    x: NDArray,
    choices: NDArray,
    bias: NDArray | None,
    weights: NDArray,
    scales: NDArray | None,
    zeros: NDArray | None,
    *,
    bits: int,
    minifloat: DType | None,
) -> NDArray:
    wide = dtypes.widened(x.dtype)
    result = np.empty((*choices.shape, weights.shape[1]), x.dtype)
    for expert in np.unique(choices).tolist():
        token, slot = np.nonzero(choices == expert)
        rows = x[token, slot % x.shape[1]].astype(wide, copy=False)
        if scales is None:
            matrix = weights[expert].astype(wide, copy=False)
        else:
            parts = weights[expert], scales[expert], None if zeros is None else zeros[expert]
            matrix = _dequantize_expert(*parts, bits, minifloat)[:, : x.shape[2]]
        product = rows @ matrix.T
        result[token, slot] = product if bias is None else product + bias[expert].astype(wide)
    return result


def _dequantize_expert(
    packed: NDArray, scales: NDArray, zeros: NDArray | None, bits: int, minifloat: DType | None
) -> Any:
    columns, blocks = scales.shape
    codes, scales = _unpack_bits_array(packed, bits), scales.astype(FLOAT32)
    if minifloat is None:
        weights = codes.astype(FLOAT32)
        weights -= 2 ** (bits - 1) if zeros is None else _unpack_bits_array(zeros, bits)[:, :blocks, None]
    else:
        weights = np.arange(2**bits, dtype=np.uint8).view(minifloat).astype(FLOAT32).take(codes)
        scales = scales if zeros is None else scales * zeros
    weights *= scales[..., None]
    return weights.reshape(columns, blocks * weights.shape[2])


def _unpack_bits_array(packed: NDArray, bits: int) -> NDArray:
    per_byte = 8 // bits
    values = np.empty((*packed.shape[:-1], packed.shape[-1] * per_byte), packed.dtype)
    for index in range(per_byte):
        values[..., index::per_byte] = packed >> index * bits & 2**bits - 1
    return values


def _decompose_by_gather(
    x: Tensor,
    choices: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    **form: Any,
) -> Tensor:
    shape, k = (*choices.shape, weights.shape[1]), x.shape[2]

    def gather_chosen(per_expert: Tensor) -> Tensor:
        return reshape(gather(per_expert, choices), (dims.product(shape), *per_expert.shape[2:]))

    matrices = gather_chosen(weights)
    if scales is not None:
        zeros = None if zeros is None else gather_chosen(zeros)
        matrices = dequantize(matrices, gather_chosen(scales), zeros, k=k, **form)
    product = matmul(unsqueeze(widen(x), 2), swap_axes(reshape(widen(matrices), (*shape, k))))
    product = reshape(product, shape)
    return cast(product if bias is None else product + widen(gather(bias, choices)), x.dtype)


EXPERT_MATMUL = Primitive("expert_matmul", _expert_matmul_reference, decomposition=_decompose_by_gather)


def expert_matmul(x: Tensor, choices: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies each token's rows by its chosen experts' transposed weights, and adds their biases.

    `x` is [T, 1 or top_k, K], `weights` [E, N, K], `bias` [E, N] and the result [T, top_k, N]. `choices` is
    int64 [T, top_k], which the caller keeps from 0 to E - 1. Half precision sums in float32.
    """
    common_type([x, weights])
    expect_rank("the weights", weights, 3)
    return _record_expert_matmul(x, choices, bias, weights, None, None, bits=0, k=weights.shape[2])


def quantized_expert_matmul(
    x: Tensor,
    choices: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    *,
    bits: int,
    minifloat: DType | None = None,
    k: dims.Dim | None = None,
) -> Tensor:
    """Like `expert_matmul`, with weights as for `quantized_matmul`. Any zero points are packed.

    K fills whole blocks, unless it is given.
    """
    if minifloat is None:
        common_type([x, scales])
    _, _, blocks, block_bytes = packed.shape
    k = blocks * block_bytes * (8 // bits) if k is None else k
    return _record_expert_matmul(x, choices, bias, packed, scales, zeros, bits=bits, minifloat=minifloat, k=k)


def _record_expert_matmul(
    x: Tensor,
    choices: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    *,
    bits: int,
    k: dims.Dim,
    minifloat: DType | None = None,
) -> Tensor:
    expect_type("the input", x, dtypes.FLOATS)
    expect_type("the choices", choices, INT64)
    expect_rank("the choices", choices, 2)
    tokens, slots = choices.shape
    expect_shape("the experts' input", x, (tokens, 1, k), (tokens, slots, k))
    if bias is not None:
        common_type([x, bias])
        expect(bias.shape == weights.shape[:2], f"a bias {dims.show(bias.shape)} does not fit its weights")
    result = x.dtype, (tokens, slots, weights.shape[1])
    inputs = [x, choices, bias, weights, scales, zeros]
    return record(EXPERT_MATMUL, inputs, [result], bits=bits, minifloat=minifloat)[0]
