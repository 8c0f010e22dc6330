"""Weights in float8 or packed float4, with a scale for each block of a row."""

import math
from dataclasses import dataclass

from gpurt import dtypes
from gpurt.dims import Dim
from gpurt.dtypes import UINT8, DType
from gpurt.prims.conversions import reinterpret
from gpurt.prims.experts import expert_matmul, quantized_expert_matmul
from gpurt.prims.gemm import dequantize_minifloats, matmul, quantized_matmul
from gpurt.prims.generic import concat, gather, iota
from gpurt.prims.pointwise import cast, full
from gpurt.prims.tensor import Tensor
from gpurt.prims.views import broadcast, reshape, swap_axes

# The quantized matmuls take blocks whose size is a power of two between these.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128


@dataclass(frozen=True)
class MinifloatWeights:
    """An [N, K] matrix, or one for each expert, of `value * scale * global scale`."""

    values: Tensor  # [..., N, bytes in a row], with the low nibble first for float4
    stored: DType  # the type of a value
    scales: Tensor  # [..., N, blocks], in any float type
    block_size: int
    global_scales: Tensor | None = None  # float32, which broadcasts to [..., N, 1]

    def matmul(self, x: Tensor) -> Tensor:
        """Multiplies [..., M, K] by the transposed weights."""
        if (blocks := self._in_whole_blocks()) is None:
            return matmul(x, swap_axes(self._dequantized(x.dtype)))
        return quantized_matmul(x, *blocks, bits=self._bits, minifloat=self.stored)

    def expert_matmul(self, x: Tensor, choices: Tensor, bias: Tensor | None) -> Tensor:
        """Multiplies each token's rows by its chosen experts' transposed weights, and adds their biases."""
        if (blocks := self._in_whole_blocks()) is None:
            return expert_matmul(x, choices, self._dequantized(x.dtype), bias)
        return quantized_expert_matmul(
            x, choices, *blocks, bias, bits=self._bits, minifloat=self.stored, k=self.k
        )

    @property
    def k(self) -> Dim:
        return self.values.shape[-1] * (8 // self._bits)

    @property
    def _bits(self) -> int:
        return dtypes.bit_width(self.stored)

    def _in_whole_blocks(self) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """Returns the weights as `quantized_matmul` takes them, or None if their blocks are an odd size."""
        *leading, row_bytes = self.values.shape
        size = _LONGEST_BLOCK if self.block_size >= self.k else math.gcd(self.block_size, _LONGEST_BLOCK)
        if size < _SHORTEST_BLOCK or self.values.size == 0:
            return None
        blocks, block_bytes = (self.k + size - 1) // size, size * self._bits // 8
        padding = full((*leading, blocks * block_bytes - row_bytes), 0, UINT8)
        values = concat([reinterpret(self.values, UINT8), padding], -1)
        scales = self._scales_every(size, blocks)
        by_column = None if self.global_scales is None else broadcast(self.global_scales, (*leading, 1))
        return reshape(values, (*leading, blocks, block_bytes)), scales, by_column

    def _scales_every(self, step: int, count: Dim) -> Tensor:
        """Returns the scales of `count` values along K that are `step` apart."""
        return (
            self.scales
            if step == self.block_size
            else gather(self.scales, iota(count) * step / self.block_size, -1)
        )

    def _dequantized(self, dtype: DType) -> Tensor:
        values, scales = reinterpret(self.values, UINT8), self._scales_every(1, self.k)
        return cast(dequantize_minifloats(values, self.stored, scales, self.global_scales), dtype)
