"""float32 GEMMs by 3xTF32, at float32 accuracy, run as 1x1 convolutions in `conv/implicit_gemm.cu`."""

import functools
from dataclasses import replace

from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops import elementwise, norms
from gpurt.backends.cuda.ops.conv import implicit_gemm, pointwise
from gpurt.backends.cuda.ops.conv.problem import ConvProblem
from gpurt.backends.cuda.ops.conv.tiles import ImplicitGemmConfig
from gpurt.backends.cuda.ops.gemm import weights
from gpurt.backends.cuda.ops.gemm.library import emit_unfused
from gpurt.backends.cuda.ops.gemm.matmul import flatten_to_matrix
from gpurt.backends.cuda.ops.gemm.problem import GEMV_ROWS, NEEDS_CONSTANT_WEIGHTS, GemmProblem
from gpurt.backends.cuda.passes.gemm_fusion import FusedGemm
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.dtypes import FLOAT32
from gpurt.plan.elementwise_fusion import ElementwiseChain
from gpurt.plan.views import StridedView
from gpurt.prims import Node, Tensor

_CONV = implicit_gemm.SplitTf32ImplicitGemm()

# With less, cuBLASLt takes a few microseconds on CUDA cores. With few rows it waits for memory, too.
_LEAST_FLOP, _LEAST_FLOP_OF_FEW_ROWS = 1 << 28, 10**9
_FEW_ROWS = 32


class SplitTf32Gemm(KernelVariant[GemmProblem, ImplicitGemmConfig]):
    name = "split_tf32_gemm"
    needs = _CONV.needs

    def declines(self, problem: GemmProblem, target: CudaTarget) -> str | None:
        if problem.weights is None:
            return NEEDS_CONSTANT_WEIGHTS
        conv = _as_conv(problem, target)
        if problem.m <= GEMV_ROWS[-1] or problem.k % conv.vector:
            return f"it takes more than {GEMV_ROWS[-1]} rows, and a K that is a multiple of {conv.vector}"
        return _CONV.declines(conv, target)

    def is_preferred(self, problem: GemmProblem, target: CudaTarget) -> bool:
        least = _LEAST_FLOP if problem.m > _FEW_ROWS else _LEAST_FLOP_OF_FEW_ROWS
        return target.has(Feature.FAST_TF32) and 2 * problem.m * problem.columns * problem.k >= least

    def configs(self, problem: GemmProblem, target: CudaTarget) -> list[ImplicitGemmConfig]:
        return _CONV.configs(_as_conv(problem, target), target)

    def emit(
        self, problem: GemmProblem, config: ImplicitGemmConfig, builder: StepBuilder, node: Node
    ) -> None:
        gemm: FusedGemm = node.attributes["gemm"]
        assert problem.weights is not None
        if problem.weights.block_size:
            emit_unfused(builder, node, functools.partial(_emit_slice_gemm, config))
            return
        if gemm.norm is not None:
            norms.lower_normalize(builder, gemm.norm)
        x = flatten_to_matrix(builder, builder.view(gemm.x))
        # In a gated MLP, the last matmul's epilogue reads the first one's result from memory.
        for matmul, sums in zip(gemm.matmuls, gemm.sums, strict=True):
            chain = gemm.epilogue if matmul is gemm.matmuls[-1] else ElementwiseChain((), sums)
            epilogue = elementwise.generate_epilogue(builder, chain, [sums], (x.shape[0], 1, sums.shape[-1]))
            k_major = weights.k_major(builder, matmul.operands[1])
            pointwise.launch(builder, _CONV, config, x, k_major, epilogue)


def _as_conv(problem: GemmProblem, target: CudaTarget) -> ConvProblem:
    conv = pointwise.conv_problem(problem.dtype, problem.m, problem.n, problem.k)
    return replace(conv, use_tf32=target.use_tf32)


def _emit_slice_gemm(
    config: ImplicitGemmConfig, builder: StepBuilder, x: StridedView, b: StridedView, result: StridedView
) -> None:
    """Launches `result = x @ b` with no epilogue, for one dequantized slice of the weights."""
    rows, columns = result.shape
    result, sums = builder.reshaped(result, (rows, 1, columns)), Tensor(FLOAT32, result.shape)
    copy = ElementwiseChain((), sums)
    store = elementwise.generate_chain(builder, copy, {}, result, [result.strides], [sums])
    pointwise.launch(builder, _CONV, config, x, b.transposed(), store)
