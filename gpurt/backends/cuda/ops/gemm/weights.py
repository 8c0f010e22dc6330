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
    minifloat: DType | None = None  # the type of the values, unless they are integers
    scale_type: DType | None = None  # of minifloats; integers' scales have the activations' type
    has_column_scales: bool = False  # minifloats may have a second scale, in float32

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
        return cls.quantized(matmul, k)

    @classmethod
    def dense(cls, dtype: DType, k: int) -> "WeightFormat":
        return cls(dtype, k, 8 * dtype.itemsize)

    @classmethod
    def quantized(cls, node: Node, k: int) -> "WeightFormat":
        """Returns the format of a node's last three inputs, which are as for `quantized_matmul`."""
        values, scales, zeros = node.inputs[-3:]
        assert values is not None and scales is not None
        dtype, bits, minifloat = scales.dtype, node.attributes["bits"], node.attributes.get("minifloat")
        block_size = int(values.shape[-1]) * 8 // bits
        if minifloat is None:
            return cls(dtype, k, bits, block_size, None if zeros is None else zeros.dtype)
        return cls(node.operands[0].dtype, k, bits, block_size, None, minifloat, dtype, zeros is not None)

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
        per_block = [self.dtype if self.scale_type is None else self.scale_type, self.zero_type]
        block_extra = sum(each.itemsize for each in per_block if each is not None)
        column_extra = self.has_column_scales * FLOAT32.itemsize
        return packing.step_bytes(self.block_size * self.bits // 8, block_extra, column_extra)

    @property
    def tile_bytes(self) -> int:
        """The stored bytes of one tile of columns, over all of K."""
        return 2 * self.steps * self.step_bytes

    @property
    def steps_in_flight(self) -> int:
        """How many steps a GEMV warp can load into registers at once."""
        if not self.block_size:  # columns that do not start on 16 bytes take a register for each weight
            return (8 if self.dtype in HALVES else 4) if self.k * self.bits % 128 == 0 else 2
        return 4 if self.unpacks_quickly and self._has_one_scale_per_chunk else 2

    @property
    def unpacks_quickly(self) -> bool:
        """Whether the quantized values dequantize two at a time, and a 16-byte chunk's sum is scaled once."""
        if self.minifloat is not None:
            return self.dtype in HALVES
        has_byte_zeros = self.zero_type is None or self.zero_type == UINT8
        return (
            (self.dtype, self.bits) in _QUICKLY_UNPACKED and has_byte_zeros and self._has_one_scale_per_chunk
        )

    @property
    def _has_one_scale_per_chunk(self) -> bool:
        return self.block_size * self.bits >= 8 * packing.CHUNK_BYTES

    def kernel(self, file: str, name: str, generated: str = "", /, **constants: DType | int) -> CudaKernel:
        """Returns a kernel in `kernels/gemm`, specialised for this format and built on its header."""
        constants |= {"T": self.dtype, "K": self.k, "BITS": self.bits}
        constants |= {"STRIP": packing.STRIP, "TILE": TILE, "GROUP": self.group, "STEP_K": self.step_k}
        header = "dense_weights.cuh"
        if self.block_size:
            constants |= {"BLOCK_SIZE": self.block_size, "STEP_BYTES": self.step_bytes}
        if self.minifloat is not None and self.scale_type is not None:
            header = "minifloat_weights.cuh"
            constants |= {"StoredValue": self.minifloat, "Scale": self.scale_type}
            constants["HAS_COLUMN_SCALES"] = self.has_column_scales
        elif self.block_size:
            header = "quantized_weights.cuh"
            constants["HAS_ZEROS"] = self.zero_type is not None
            constants["Zero"] = UINT8 if self.zero_type is None else self.zero_type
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
    shape = dims.ceil_div(int(values.shape[0]), packing.STRIP), form.steps, form.step_bytes
    return builder.dense(packing.pack(values, scales, zeros, shape, bits=form.bits, minifloat=form.minifloat))
