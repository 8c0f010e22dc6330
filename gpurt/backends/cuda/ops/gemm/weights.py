"""The device layout of a GEMM's constant weights, dense or quantized. Every variant reads the same copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from gpurt import dims, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.gemm import packing
from gpurt.backends.cuda.steps import Argument, reads
from gpurt.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES, UINT8, DType
from gpurt.plan.views import StridedView
from gpurt.prims import Node, Tensor

TILE = 2 * packing.STRIP  # the output columns of one `mma`
MAX_K = 1 << 16
_QUICKLY_UNPACKED = {(FLOAT16, 4), (FLOAT16, 8), (BFLOAT16, 4)}


@dataclass(frozen=True)
class WeightFormat:
    """How a GEMM's constant weights are stored: dense as [N, K], or quantized and packed by `packing`.

    `kernels/gemm/weight_layout.cuh` defines the units: group, chunk, step, strip and tile.
    """

    strip: ClassVar[int] = packing.STRIP

    dtype: DType  # of the activations
    k: int
    bits: int  # of one weight
    block_size: int = 0  # the weights that share a scale; 0 if they are dense
    zero_type: DType | None = None  # None if there are no zero points

    @classmethod
    def of(cls, matmul: Node) -> "WeightFormat | None":
        """Returns the format of a matmul's second operand, or None if gpurt's own kernels cannot read it."""
        x, is_dense = matmul.operands[0], matmul.primitive is prims.MATMUL
        if x.dtype not in (*HALVES, FLOAT32) or (is_dense and not is_constant_matrix(matmul.operands[1])):
            return None
        if not 0 < x.shape[-1] <= MAX_K:
            return None
        k = int(x.shape[-1])
        if is_dense:
            return cls.dense(x.dtype, k)
        return cls.quantized(matmul.inputs[1:], matmul.attributes["bits"], k)

    @classmethod
    def dense(cls, dtype: DType, k: int) -> "WeightFormat":
        return cls(dtype, k, 8 * dtype.itemsize)

    @classmethod
    def quantized(cls, tensors: Sequence[Tensor | None], bits: int, k: int) -> "WeightFormat":
        """Returns the format of the quantized values, scales and zero points of `quantized_matmul`."""
        values, scales, zeros = tensors
        assert values is not None and scales is not None
        block_size = int(values.shape[-1]) * 8 // bits
        return cls(scales.dtype, k, bits, block_size, None if zeros is None else zeros.dtype)

    @property
    def group(self) -> int:
        """The activations in one 16-byte load."""
        return packing.CHUNK_BYTES // self.dtype.itemsize

    @property
    def step_k(self) -> int:
        """The weights along K in one step: 64 bytes of a column."""
        return packing.STEP_BITS // self.bits

    @property
    def steps(self) -> int:
        """The steps that cover K."""
        return dims.ceil_div(self.k, self.step_k)

    @property
    def step_bytes(self) -> int:
        """The bytes of one packed tile (a main-loop step of K by `STRIP` columns), scales included."""
        if not self.block_size:
            return packing.STRIP * packing.STEP_BITS // 8
        return packing.step_bytes(self.block_size * self.bits // 8, self.dtype, self.zero_type)

    @property
    def tile_bytes(self) -> int:
        """The stored bytes of one tile of columns, over all of K."""
        return 2 * self.steps * self.step_bytes

    @property
    def steps_in_flight(self) -> int:
        """How many steps a GEMV warp can load into registers at once."""
        if not self.block_size:  # columns that do not start on 16 bytes take a register for each weight
            return (8 if self.dtype in HALVES else 4) if self.k * self.bits % 128 == 0 else 2
        return 4 if self.unpacks_quickly else 2

    @property
    def unpacks_quickly(self) -> bool:
        """Whether the quantized values dequantize two at a time, with one scale per 16-byte chunk."""
        has_byte_zeros = self.zero_type is None or self.zero_type == UINT8
        has_one_scale = self.block_size * self.bits >= 8 * packing.CHUNK_BYTES
        return (self.dtype, self.bits) in _QUICKLY_UNPACKED and has_byte_zeros and has_one_scale

    def kernel(self, file: str, name: str, generated: str = "", /, **constants: DType | int) -> CudaKernel:
        """Returns a kernel in `kernels/gemm`, specialised for this format and built on its header."""
        constants |= {"T": self.dtype, "K": self.k, "BITS": self.bits}
        constants |= {"STRIP": packing.STRIP, "TILE": TILE, "GROUP": self.group, "STEP_K": self.step_k}
        if self.block_size:
            zero_type = UINT8 if self.zero_type is None else self.zero_type
            constants |= {
                "BLOCK_SIZE": self.block_size,
                "HAS_ZEROS": self.zero_type is not None,
                "Zero": zero_type,
                "STEP_BYTES": self.step_bytes,
            }
        header = "quantized_weights.cuh" if self.block_size else "dense_weights.cuh"
        return CudaKernel.of(f"gemm/{file}", name, f'{generated}\n#include "gemm/{header}"', **constants)


def is_constant_matrix(tensor: Tensor) -> bool:
    return tensor.constant is not None and tensor.rank == 2


def k_major(builder: StepBuilder, matrix: Tensor) -> StridedView:
    """Returns constant [K, N] weights stored as [N, K], which is also how a tied embedding reads them."""
    return builder.dense(prims.swap_axes(matrix))


def why_not_packed(tensors: Sequence[Tensor | None]) -> str | None:
    """Returns why quantized weights cannot be packed at load time, or None if they can."""
    if any(tensor is not None and tensor.constant is None for tensor in tensors):
        return "its quantized weights are not constant, and the kernels take them packed on loading"
    return None


def kernel_argument(builder: StepBuilder, matmul: Node, form: WeightFormat) -> Argument:
    """Returns the pointer to a matmul's dense or packed weights: a kernel's `WeightsArgument`."""
    if form.block_size:
        return reads(packed(builder, matmul.inputs[1:], form))
    return reads(k_major(builder, matmul.operands[1]))


def packed(builder: StepBuilder, tensors: Sequence[Tensor | None], form: WeightFormat) -> StridedView:
    """Returns the device buffer that packs the quantized values, scales and zero points in `tensors`."""
    values, scales, zeros = tensors
    assert values is not None and scales is not None
    return builder.dense(packing.pack(values, scales, zeros, bits=form.bits, k=form.k))
