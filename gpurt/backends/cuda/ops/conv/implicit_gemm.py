"""Launches `kernels/conv/implicit_gemm.cu`: convolution as an implicit GEMM on `mma.sync` or CUDA cores."""

import math

from gpurt import dims, dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.conv import weights
from gpurt.backends.cuda.ops.conv.operands import ConvOperands
from gpurt.backends.cuda.ops.conv.problem import ConvProblem
from gpurt.backends.cuda.ops.conv.tiles import Im2col, ImplicitGemmConfig, ImplicitGemmHeuristic, MathMode
from gpurt.backends.cuda.ops.epilogue_layout import EpilogueLayout
from gpurt.backends.cuda.ops.split_k import split_k_workspace
from gpurt.backends.cuda.steps import reads
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.plan.views import StridedView
from gpurt.prims import Node

_THREADS = 128
_MAX_COUNT = 2**30  # the kernel counts K and the channels in 32 bits
_MOST_THIN_OUTPUTS = 2
_LEAST_SPLIT_TF32_K = 16
_LEAST_SPLIT_TF32_FLOP = 1 << 25  # less takes CUDA cores under a microsecond


class ImplicitGemm(KernelVariant[ConvProblem, ImplicitGemmConfig]):
    """The implicit GEMM for a channels-last input: on tensor cores if they support its dtype."""

    name = "implicit_gemm"

    def declines(self, problem: ConvProblem, target: CudaTarget) -> str | None:
        if self.im2col(problem) is Im2col.COPIED_CHANNELS and not problem.has_vector_channels:
            return "the input's channels do not lie last, in whole aligned vectors"
        if problem.dtype == dtypes.FLOAT64:
            return "it does not take float64"
        if problem.inputs < problem.vector and (problem.groups > 1 or problem.n <= _MOST_THIN_OUTPUTS):
            return "the channels are so few that a tile would be nearly empty"
        k = problem.inputs * math.prod(problem.kernel)
        if not 0 < k <= _MAX_COUNT or problem.groups * problem.n > _MAX_COUNT:
            return f"it takes a K and an N from 1 to {_MAX_COUNT}"
        return None

    def configs(self, problem: ConvProblem, target: CudaTarget) -> list[ImplicitGemmConfig]:
        return self.heuristic(problem, target).configs()

    def emit(
        self, problem: ConvProblem, config: ImplicitGemmConfig, builder: StepBuilder, node: Node
    ) -> None:
        conv, heuristic = ConvOperands.of(builder, node), self.heuristic(problem, builder.target)
        packed = weights.for_implicit_gemm(
            builder, conv, vectors_of_taps=heuristic.im2col is Im2col.GATHERED_TAPS
        )
        launch(builder, heuristic, config, conv, packed)

    def heuristic(self, problem: ConvProblem, target: CudaTarget) -> ImplicitGemmHeuristic:
        return ImplicitGemmHeuristic(problem, target, self.im2col(problem), self.math(problem, target))

    def im2col(self, problem: ConvProblem) -> Im2col:
        """Returns how this variant loads the im2col matrix."""
        return Im2col.COPIED_CHANNELS

    def math(self, problem: ConvProblem, target: CudaTarget) -> MathMode:
        """Returns which units this variant multiplies on."""
        has_tensor_cores = (
            problem.dtype in (dtypes.FLOAT16, dtypes.INT8, dtypes.UINT8)
            or (problem.dtype == dtypes.BFLOAT16 and target.has(Feature.BF16_MMA))
            or (problem.use_tf32 and target.has(Feature.TF32_MMA))
        )
        return MathMode.TENSOR_CORES if has_tensor_cores else MathMode.CUDA_CORES


class GatheringImplicitGemm(ImplicitGemm):
    """The implicit GEMM for an input of any strides, which it gathers through registers."""

    name = "gathering_implicit_gemm"

    def im2col(self, problem: ConvProblem) -> Im2col:
        return _gathering_mode(problem)


class SplitTf32ImplicitGemm(ImplicitGemm):
    """The float32 implicit GEMM on tensor cores at float32 accuracy, by 3xTF32."""

    name = "split_tf32_implicit_gemm"
    needs = (Feature.TF32_MMA,)

    def declines(self, problem: ConvProblem, target: CudaTarget) -> str | None:
        if problem.dtype != dtypes.FLOAT32:
            return "it is for float32"
        if problem.k < _LEAST_SPLIT_TF32_K:
            return f"with a K below {_LEAST_SPLIT_TF32_K}, CUDA cores are more accurate"
        return "use_tf32 allows plain TF32" if problem.use_tf32 else super().declines(problem, target)

    def is_preferred(self, problem: ConvProblem, target: CudaTarget) -> bool:
        return target.has(Feature.FAST_TF32) and problem.flop >= _LEAST_SPLIT_TF32_FLOP

    def im2col(self, problem: ConvProblem) -> Im2col:
        return Im2col.COPIED_CHANNELS if problem.has_vector_channels else _gathering_mode(problem)

    def math(self, problem: ConvProblem, target: CudaTarget) -> MathMode:
        return MathMode.SPLIT_TF32


def _gathering_mode(problem: ConvProblem) -> Im2col:
    """Returns whether to gather vectors of channels or of taps: whichever pads K less."""
    inputs, taps, vector = problem.inputs, problem.kernel[-1], problem.vector
    is_shorter = inputs * dims.ceil_div(taps, vector) < taps * dims.ceil_div(inputs, vector)
    return Im2col.GATHERED_TAPS if is_shorter and not problem.transposed else Im2col.GATHERED_CHANNELS


def launch(
    builder: StepBuilder,
    heuristic: ImplicitGemmHeuristic,
    config: ImplicitGemmConfig,
    conv: ConvOperands,
    packed: StridedView,
) -> None:
    """Launches the implicit GEMM kernel, with `packed` as the weights."""
    across, down = heuristic.tiles(config)
    split_k = split_k_workspace(builder, across * down, config.split_k, config.m * config.n)
    if config.split_k == 1:
        down = max(builder.grid_for(across * down, 1) // across, 1)
    kernel = conv.kernel(
        *("implicit_gemm.cu", "implicit_gemm"),
        **{**MathMode.__members__, **Im2col.__members__, **EpilogueLayout.__members__},
        MATH=heuristic.math,
        IM2COL=heuristic.im2col,
        THREADS=_THREADS,
        VECTOR_K=heuristic.problem.vector,
        THREAD_CHANNELS=conv.thread_channels,
        TILE_M=config.m,
        TILE_N=config.n,
        STAGE_VECTORS=config.stage_vectors,
        STAGES=config.stages,
        RESIDENT_BLOCKS=heuristic.resident_blocks(config),
    )
    builder.launch(
        kernel,
        (across, down, config.split_k),
        _THREADS,
        (*conv.argument(packed), reads(conv.padding)),
        *(split_k, int(conv.epilogue_layout), conv.epilogue.argument),
        shared_bytes=config.shared_bytes(heuristic.k_vectors, conv.result_type),
    )
