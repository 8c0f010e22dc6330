"""The fallback GEMM variants, cuBLASLt and SIMT, which run the norm, dequantization and epilogue unfused.

cuBLASLt does fuse an affine epilogue. Its ReLU is of no use here: it turns NaN into 0.
"""

import functools
from dataclasses import dataclass

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.driver import cublaslt
from gpurt.backends.cuda.ops import caller_memory, maps, norms
from gpurt.backends.cuda.ops.gemm import dequantize, matmul, weights
from gpurt.backends.cuda.ops.gemm.problem import GemmProblem
from gpurt.backends.cuda.passes import blas_epilogue
from gpurt.backends.cuda.passes.blas_epilogue import BlasEpilogue
from gpurt.backends.cuda.passes.gemm_fusion import FusedGemm
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.dtypes import DType
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.elementwise_fusion import chain_node
from gpurt.prims import Node
from gpurt.prims.notes import Note, NoteKind


@dataclass(frozen=True)
class CublasLtConfig:
    algorithm: int  # its rank in cuBLASLt's heuristic, for the sizes of the call


class CublasLtGemm(KernelVariant[GemmProblem, CublasLtConfig]):
    name = "cublaslt"

    def declines(self, problem: GemmProblem, target: CudaTarget) -> str | None:
        if problem.is_dynamic:
            return "a graph would freeze its sizes"
        return None if _cublaslt_supports(problem.dtype, target) else f"cuBLASLt has no {problem.dtype} here"

    def is_preferred(self, problem: GemmProblem, target: CudaTarget) -> bool:
        """False if cuBLASLt needs a copy of the caller's buffer, and the wgmma kernel is there instead."""
        return not (problem.is_on_callers_buffer and target.has(Feature.WGMMA))

    def configs(self, problem: GemmProblem, target: CudaTarget) -> list[CublasLtConfig]:
        return list(map(CublasLtConfig, range(cublaslt.ALGORITHMS)))

    def emit(self, problem: GemmProblem, config: CublasLtConfig, builder: StepBuilder, node: Node) -> None:
        gemm: FusedGemm = node.attributes["gemm"]
        epilogue = library_epilogue(gemm, builder.target)
        written = gemm.sums if isinstance(epilogue, str) else node.outputs
        is_callers = any(caller_memory.is_callers_output(builder.plan, tensor) for tensor in written)
        multiply = functools.partial(
            matmul.emit_cublaslt_gemm, algorithm=config.algorithm, is_callers=is_callers
        )
        if isinstance(epilogue, str):
            text = f"{node.origin}: its epilogue is a kernel of its own, because {epilogue}"
            builder.notes.append(Note.of(NoteKind.NOT_FUSED, text))
        if isinstance(epilogue, str) or not gemm.epilogue.nodes:
            emit_unfused(builder, node, multiply)
            return
        if gemm.norm is not None:
            norms.lower_normalize(builder, gemm.norm)
        a, b = gemm.matmuls[0].operands
        rows = builder.view(a)
        if (epilogue.bias is not None or epilogue.gelu) and not rows.has_aligned_rows:
            rows = builder.dense(a)
        multiply(builder, rows, matmul.right_operand(builder, b), builder.result(node.outputs[0]), epilogue)


class SimtGemm(KernelVariant[GemmProblem, None]):
    """The GEMM on CUDA cores, for dtypes that cuBLASLt lacks and sizes that a CUDA graph would freeze."""

    name = "simt_gemm"

    def declines(self, problem: GemmProblem, target: CudaTarget) -> str | None:
        is_needed = problem.is_dynamic or not _cublaslt_supports(problem.dtype, target)
        return None if is_needed else "cuBLASLt takes this type"

    def emit(self, problem: GemmProblem, config: None, builder: StepBuilder, node: Node) -> None:
        emit_unfused(builder, node, matmul.emit_simt_gemm)


def needs_staging(builder: StepBuilder, gemm: FusedGemm) -> bool:
    """Whether cuBLASLt would work on a copy of a caller's buffer, which has no room for a bucket of rows."""
    if dims.is_static(gemm.sums[0].shape):
        return False
    inputs = caller_memory.callers_inputs(builder)
    fed = (builder.view(each) for each in gemm.operands if not dims.is_static(each.shape))
    is_output = caller_memory.is_callers_output(builder.plan, gemm.epilogue.result)
    return is_output or any(view.buffer in inputs for view in fed)


def library_epilogue(gemm: FusedGemm, target: CudaTarget) -> BlasEpilogue | str:
    """Returns the GEMM's epilogue in the form that cuBLASLt fuses, or the reason why it cannot."""
    if not gemm.epilogue.nodes:
        return BlasEpilogue()
    if len(gemm.matmuls) > 1:
        return "it reads two matmuls"
    if gemm.matmuls[0].primitive is not prims.MATMUL:
        return "the weights are dequantized a piece at a time"
    (a, b), (result,) = gemm.matmuls[0].operands, gemm.sums
    if not _cublaslt_supports(a.dtype, target) or a.shape[-1] == 0:
        return "cuBLASLt does not compute that"
    form = blas_epilogue.match_chain(gemm.epilogue, result)
    if isinstance(form, str) or (form.bias is None and not form.gelu):
        return form
    # The library does not promise a kernel with these for every problem, so they go with the usual one.
    is_usual = weights.is_constant_matrix(b) and all(n * b.dtype.itemsize % ALIGNMENT == 0 for n in b.shape)
    if not is_usual or b.dtype == dtypes.FLOAT64:
        return f"only constant weights of up to 32 bits, in rows and columns of {ALIGNMENT} bytes, take that"
    if form.gelu and b.dtype == dtypes.FLOAT32 and not target.use_tf32:
        return "cuBLASLt does not promise a tanh that is good to float32"
    return form


def _cublaslt_supports(dtype: DType, target: CudaTarget) -> bool:
    return dtype in cublaslt.DATA_TYPES and (dtype != dtypes.BFLOAT16 or target.has(Feature.BF16_MMA))


def emit_unfused(builder: StepBuilder, node: Node, multiply: matmul.EmitMatmul) -> None:
    """Adds the norm, each matmul (through `multiply`) and the epilogue as separate steps."""
    gemm: FusedGemm = node.attributes["gemm"]
    if gemm.norm is not None:
        norms.lower_normalize(builder, gemm.norm)
    for each in gemm.matmuls:
        if each.primitive is prims.QUANTIZED_MATMUL:
            dequantize.dequantize_and_multiply(builder, each, multiply)
            continue
        (a, b), result = each.operands, builder.result(each.outputs[0])
        if a.shape[-1] == 0:
            builder.copy(result, builder.view(prims.literal(0, result.dtype)).broadcast(result.shape))
        else:
            multiply(builder, builder.view(a), matmul.right_operand(builder, b), result)
    if gemm.epilogue.nodes:
        maps.lower_chain(builder, chain_node(gemm.epilogue, node.origin))
