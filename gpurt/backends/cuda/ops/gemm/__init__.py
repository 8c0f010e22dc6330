"""Lowers matmuls to the GEMM family's variants, and tells the fusion passes what those can fuse."""

from collections.abc import Container

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.gemm import batched, dequantize, experts, int8  # noqa: F401
from gpurt.backends.cuda.ops.gemm.batched import BatchedGemm
from gpurt.backends.cuda.ops.gemm.gemv import Gemv
from gpurt.backends.cuda.ops.gemm.gemv_bulk import BulkGemv
from gpurt.backends.cuda.ops.gemm.library import CublasLtGemm, SimtGemm, library_epilogue, needs_staging
from gpurt.backends.cuda.ops.gemm.mma import MmaGemm
from gpurt.backends.cuda.ops.gemm.problem import GEMV_ROWS, GemmProblem, is_dynamic
from gpurt.backends.cuda.ops.gemm.split_tf32 import SplitTf32Gemm
from gpurt.backends.cuda.ops.gemm.weights import WeightFormat
from gpurt.backends.cuda.ops.gemm.wgmma import WgmmaGemm
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.passes.gemm_fusion import GEMM, FusedGemm
from gpurt.backends.cuda.select import select
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelFamily
from gpurt.prims import Node, Tensor

FAMILY = KernelFamily[GemmProblem](
    "gemm",
    [BulkGemv(), Gemv(), WgmmaGemm(), MmaGemm(), SplitTf32Gemm(), BatchedGemm(), CublasLtGemm(), SimtGemm()],
)


@lowers(GEMM)
def lower_gemm(builder: StepBuilder, node: Node) -> None:
    gemm: FusedGemm = node.attributes["gemm"]
    is_affine = not isinstance(library_epilogue(gemm, builder.target), str)
    select(builder, FAMILY, GemmProblem.of(gemm, is_affine, needs_staging(builder, gemm)), node)


@lowers(prims.MATMUL)
@lowers(prims.QUANTIZED_MATMUL, declines=dequantize.declines)
def lower_matmul(builder: StepBuilder, node: Node) -> None:
    lower_gemm(builder, FusedGemm.plain(node).node())


def takes_any_epilogue(gemm: FusedGemm) -> bool:
    """Whether one of gpurt's own kernels, which fuse any elementwise epilogue, can run this GEMM."""
    first, *twins = gemm.matmuls
    if is_dynamic(first):
        return not twins and first.outputs[0].dtype in batched.TYPES
    return all(map(WeightFormat.of, gemm.matmuls))


def why_not_epilogue(gemm: FusedGemm, target: CudaTarget, norm_inputs: Container[Tensor]) -> str | None:
    """Returns why the GEMM's epilogue should not be fused into it, or None if it should.

    An epilogue that would be a separate kernel after cuBLASLt is left to the norm that reads it.
    """
    epilogue = library_epilogue(gemm, target)
    if not isinstance(epilogue, str):
        return None
    if not takes_any_epilogue(gemm):
        return epilogue
    if gemm.epilogue.result not in norm_inputs:
        return None
    estimate, *_ = FAMILY.candidates(GemmProblem.of(gemm, False, False), target)
    return epilogue if isinstance(estimate.variant, CublasLtGemm) else None


def why_not_prologue(gemm: FusedGemm) -> str | None:
    """Returns why the norm before the GEMM cannot be fused into it, or None. Only the GEMV fuses one."""
    assert gemm.norm is not None
    if WeightFormat.of(gemm.matmuls[0]) is None:
        return "gpurt's own kernels do not take their weights"
    if any(tensor.dtype == dtypes.FLOAT64 for tensor in gemm.norm.operands):
        return "it is computed in float64"
    if dims.product(gemm.x.shape[:-1]) > GEMV_ROWS[-1]:
        return f"each block would repeat it for more than {GEMV_ROWS[-1]} rows"
    return None
