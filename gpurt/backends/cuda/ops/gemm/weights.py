"""How a GEMM's constant weights lie on the device. Every variant reads the same copy."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpurt import dims, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import Kernel
from gpurt.backends.cuda.ops.gemm import packing
from gpurt.backends.cuda.steps import Argument, reads
from gpurt.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES, UINT8, DType
from gpurt.plan.views import View
from gpurt.prims import Node, Tensor

TILE = 2 * packing.STRIP
MAX_K = 1 << 16
_QUICKLY_UNPACKED = {(FLOAT16, 4), (FLOAT16, 8), (BFLOAT16, 4)}


@dataclass(frozen=True)
class WeightFormat:
    """Dense weights are [N, K]. Quantized ones are as `packing` packs them."""

    dtype: DType  # of the activations
    k: int
    bits: int  # of one weight
    block_size: int = 0  # the weights that share a scale; 0 if they are dense
    zero_type: DType | None = None  # None if there are no zero points

    @classmethod
    def of(cls, matmul: Node) -> "WeightFormat | None":
        """None unless gpurt's own kernels can read the second operand."""
        x, is_dense = matmul.operands[0], matmul.primitive is prims.MATMUL
        if x.dtype not in (*HALVES, FLOAT32) or (is_dense and not is_matrix(matmul.operands[1])):
            return None
        if not 0 < x.shape[-1] <= MAX_K:
            return None
        k = int(x.shape[-1])
        return (
            cls.dense(x.dtype, k)
            if is_dense
            else cls.quantized(matmul.inputs[1:], matmul.attributes["bits"], k)
        )

    @classmethod
    def dense(cls, dtype: DType, k: int) -> "WeightFormat":
        return cls(dtype, k, 8 * dtype.itemsize)

    @classmethod
    def quantized(cls, tensors: Sequence[Tensor | None], bits: int, k: int) -> "WeightFormat":
        """From the values, scales and zero points of `quantized_matmul`."""
        values, scales, zeros = tensors
        assert values is not None and scales is not None
        block_size = int(values.shape[-1]) * 8 // bits
        return cls(scales.dtype, k, bits, block_size, None if zeros is None else zeros.dtype)

    @property
    def step_k(self) -> int:
        return packing.STEP_BITS // self.bits

    @property
    def steps(self) -> int:
        return dims.ceil_div(self.k, self.step_k)

    @property
    def step_bytes(self) -> int:
        """Of one step of a strip."""
        if not self.block_size:
            return packing.STRIP * packing.STEP_BITS // 8
        return packing.step_bytes(self.block_size * self.bits // 8, self.dtype, self.zero_type)

    @property
    def tile_bytes(self) -> int:
        return 2 * self.steps * self.step_bytes

    @property
    def steps_in_flight(self) -> int:
        """The steps whose loads fit in registers together."""
        if not self.block_size:  # columns that do not start on 16 bytes take a register for each weight
            return (8 if self.dtype in HALVES else 4) if self.k * self.bits % 128 == 0 else 2
        return 4 if self.unpacks_quickly else 2

    @property
    def unpacks_quickly(self) -> bool:
        """Quantized values unpack in pairs, with one scale for a whole chunk."""
        has_byte_zeros = self.zero_type is None or self.zero_type == UINT8
        has_one_scale = self.block_size * self.bits >= 8 * packing.CHUNK_BYTES
        return (self.dtype, self.bits) in _QUICKLY_UNPACKED and has_byte_zeros and has_one_scale

    def kernel(self, file: str, name: str, generated: str = "", /, **constants: DType | int) -> Kernel:
        """A kernel in `kernels/gemm`, after the header that reads this format."""
        constants |= {"T": self.dtype, "K": self.k, "BITS": self.bits}
        constants |= {"STRIP": packing.STRIP, "TILE": TILE, "STEP_K": self.step_k}
        if self.block_size:
            zero_type = UINT8 if self.zero_type is None else self.zero_type
            constants |= {
                "BLOCK_SIZE": self.block_size,
                "HAS_ZEROS": self.zero_type is not None,
                "Zero": zero_type,
                "STEP_BYTES": self.step_bytes,
            }
        header = "quantized_weights.cuh" if self.block_size else "dense_weights.cuh"
        return Kernel.of(f"gemm/{file}", name, f'{generated}\n#include "gemm/{header}"', **constants)


def is_matrix(tensor: Tensor) -> bool:
    return tensor.constant is not None and tensor.rank == 2


def by_column(builder: StepBuilder, matrix: Tensor) -> View:
    """Constant [K, N] weights as [N, K], which is also how a tied embedding looks them up."""
    return builder.dense(prims.swap_axes(matrix))


def why_not_packed(tensors: Sequence[Tensor | None]) -> str | None:
    if any(tensor is not None and tensor.constant is None for tensor in tensors):
        return "its quantized weights are not constant, and the kernels take them packed on loading"
    return None


def argument(builder: StepBuilder, matmul: Node, form: WeightFormat) -> Argument:
    """The `WeightsArgument` of a kernel."""
    if form.block_size:
        return packed_argument(builder, matmul.inputs[1:], form)
    return reads(by_column(builder, matmul.operands[1]))


def packed_argument(builder: StepBuilder, tensors: Sequence[Tensor | None], form: WeightFormat) -> Argument:
    return reads(packed(builder, tensors, form))


def packed(builder: StepBuilder, tensors: Sequence[Tensor | None], form: WeightFormat) -> View:
    values, scales, zeros = tensors
    assert values is not None and scales is not None
    return builder.dense(packing.pack(values, scales, zeros, bits=form.bits, k=form.k))
