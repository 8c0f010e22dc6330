"""Launches `batched_gemm.cu`, for GEMMs whose sizes change and for two large float32 activations."""

from dataclasses import dataclass

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops import elementwise
from gpurt.backends.cuda.ops.gemm import matmul
from gpurt.backends.cuda.ops.gemm.matmul import is_contiguous
from gpurt.backends.cuda.ops.gemm.problem import GemmProblem
from gpurt.backends.cuda.passes.gemm_fusion import FusedGemm
from gpurt.backends.cuda.steps import reads
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.dtypes import FLOAT32, HALVES
from gpurt.plan.views import StridedView
from gpurt.prims import Node

TYPES = (*HALVES, FLOAT32)
_MAX_K = 2**31 - 1
_LEAST_FLOAT32_FLOP = 10**9
_FLOAT32_TILE = 64  # a larger tile of float32 sums does not fit static shared memory


@dataclass(frozen=True)
class BatchedGemmConfig:
    tile: int  # the side of a thread block's square tile


class BatchedGemm(KernelVariant[GemmProblem, BatchedGemmConfig]):
    name = "batched_gemm"

    def declines(self, problem: GemmProblem, target: CudaTarget) -> str | None:
        if not (problem.is_dynamic or _is_large_float32(problem, target)):
            return "cuBLASLt serves these sizes from a few graphs"
        if problem.dtype not in TYPES or problem.k > _MAX_K:
            return f"it takes floats of up to 32 bits, and a K of up to {_MAX_K}"
        return None

    def configs(self, problem: GemmProblem, target: CudaTarget) -> list[BatchedGemmConfig]:
        small, large = BatchedGemmConfig(_FLOAT32_TILE), BatchedGemmConfig(128)
        if problem.dtype == FLOAT32 or min(problem.m, problem.n) <= small.tile:
            return [small]
        # The sizes are bounds, and a run may have half of each.
        fills_gpu = problem.batch * problem.m * problem.n >= 4 * target.multiprocessors * large.tile**2
        return [large, small] if fills_gpu else [small, large]

    def emit(self, problem: GemmProblem, config: BatchedGemmConfig, builder: StepBuilder, node: Node) -> None:
        gemm: FusedGemm = node.attributes["gemm"]
        (left, right), (sums,) = gemm.matmuls[0].operands, gemm.sums
        a, b = builder.view(left), matmul.right_operand(builder, right).transposed()
        batch, (rows, columns) = sums.shape[:-2], sums.shape[-2:]
        if dims.same(dims.product(b.shape[:-2]), 1):  # one GEMM over all rows reads it once
            a, b = matmul.flatten_to_matrix(builder, a), builder.reshaped(b, b.shape[-2:])
            batch, rows = (), a.shape[0]
        a, b = (_kernel_operand(builder, view, batch) for view in (a, b))
        shape = (*a.shape[:2], rows, columns)
        epilogue = elementwise.generate_epilogue(builder, gemm.epilogue, [sums], shape)
        tile = min(config.tile, _FLOAT32_TILE) if sums.dtype == FLOAT32 else config.tile
        tiles = dims.product(dims.ceil_div(dims.upper_bound(size), tile) for size in (rows, columns))
        threads = 2 * tile
        types = {"T": a.dtype, "Sum": sums.dtype}
        constants = {"TILE": tile, "THREADS": threads}
        constants |= {"A_IS_K_MAJOR": _is_k_major(a), "B_IS_K_MAJOR": _is_k_major(b)}
        kernel = CudaKernel.of("gemm/batched_gemm.cu", "batched_gemm", epilogue.source, **types, **constants)
        grid = builder.grid_for(dims.product(batch) * tiles, 1)
        operands = (reads(a), a.strides), (reads(b), b.strides)
        builder.launch(kernel, grid, threads, *operands, (*shape, a.shape[-1]), epilogue.argument)


def _is_large_float32(problem: GemmProblem, target: CudaTarget) -> bool:
    """Whether this is a large float32 GEMM with no constant weights, which cuBLASLt runs on CUDA cores."""
    is_exact = problem.dtype == FLOAT32 and not target.use_tf32 and target.has(Feature.FAST_TF32)
    flop = 2 * problem.batch * problem.m * problem.n * problem.k
    return is_exact and problem.weights is None and flop >= _LEAST_FLOAT32_FLOP


def _kernel_operand(builder: StepBuilder, view: StridedView, batch: dims.Shape) -> StridedView:
    """Returns the view with two batch axes, copied first if neither of its matrix axes is contiguous."""
    is_usable = is_contiguous(view, -1) or is_contiguous(view, -2)
    return matmul.with_two_batch_axes(builder, view if is_usable else builder.copied(view), batch)


def _is_k_major(view: StridedView) -> bool:
    """Whether K, the last axis, is the operand's contiguous one."""
    return is_contiguous(view, -1) and not (dims.same(view.shape[-1], 1) and is_contiguous(view, -2))
