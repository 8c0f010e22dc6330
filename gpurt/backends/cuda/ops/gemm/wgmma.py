"""Launches `kernels/gemm/wgmma_gemm.cu`: Hopper's GEMM for more than eight rows."""

from dataclasses import replace

import numpy as np

from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops import elementwise, tensor_maps
from gpurt.backends.cuda.ops.epilogue_layout import EpilogueLayout
from gpurt.backends.cuda.ops.gemm import weights
from gpurt.backends.cuda.ops.gemm.matmul import flatten_to_matrix
from gpurt.backends.cuda.ops.gemm.problem import GEMV_ROWS, NEEDS_CONSTANT_WEIGHTS, GemmProblem
from gpurt.backends.cuda.ops.wgmma import estimates
from gpurt.backends.cuda.ops.wgmma.pad_rows import padded_rows
from gpurt.backends.cuda.ops.wgmma.tiling import LARGE_FLOP, MAX_SIDE, NEEDS, TYPES, WgmmaConfig, WgmmaTiling
from gpurt.backends.cuda.passes.gemm_fusion import FusedGemm
from gpurt.backends.cuda.steps import Argument, reads
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.dtypes import FLOAT32
from gpurt.prims import Node

# With no more rows than these, the GEMM is memory-bound, and `mma_gemm` starts sooner.
_FEW_DENSE_ROWS, _FEW_QUANTIZED_ROWS = 32, 64
_TINY_FLOP = 1 << 26  # less does not repay filling the pipeline
_LEAST_FLOAT32_FLOP = 1 << 28  # less takes cuBLASLt a few microseconds on CUDA cores
# In microseconds: cuBLASLt's latency, its half-precision rate on a multiprocessor, and the memory's.
_LIBRARY_START, _LIBRARY_FLOP, _MEMORY_BYTES = 5, 5.5e6, 2.5e6


class WgmmaGemm(KernelVariant[GemmProblem, WgmmaConfig]):
    name = "wgmma_gemm"
    needs = NEEDS

    def declines(self, problem: GemmProblem, target: CudaTarget) -> str | None:
        if problem.weights is None:
            return NEEDS_CONSTANT_WEIGHTS
        if problem.weights.minifloat is not None:
            return "it does not dequantize float8 or float4"
        if problem.dtype not in TYPES:
            return "it takes half precision and float32"
        if not GEMV_ROWS[-1] < problem.m <= MAX_SIDE or not 0 < problem.n <= MAX_SIDE:
            return f"it takes more than {GEMV_ROWS[-1]} rows, and up to {MAX_SIDE} rows and columns"
        if problem.k % problem.weights.group and not problem.weights.block_size:
            return f"it takes dense weights whose K is a multiple of {problem.weights.group}"
        return None

    def is_preferred(self, problem: GemmProblem, target: CudaTarget) -> bool:
        flop = 2 * problem.m * problem.columns * problem.k
        is_quantized = problem.weights is not None and problem.weights.block_size > 0
        has_many_rows = problem.m > (_FEW_QUANTIZED_ROWS if is_quantized else _FEW_DENSE_ROWS)
        if problem.dtype == FLOAT32 and (is_quantized or not target.use_tf32):
            return flop >= (_LEAST_FLOAT32_FLOP if has_many_rows else LARGE_FLOP)
        if is_quantized:
            return flop >= LARGE_FLOP or has_many_rows
        if not has_many_rows or flop < _TINY_FLOP:
            return False
        return not problem.is_affine or _keeps_up_with_library(problem, target)

    def configs(self, problem: GemmProblem, target: CudaTarget) -> list[WgmmaConfig]:
        return estimates.best_configs(_tiling(problem, target))

    def emit(self, problem: GemmProblem, config: WgmmaConfig, builder: StepBuilder, node: Node) -> None:
        gemm: FusedGemm = node.attributes["gemm"]
        form, tiling = problem.weights, _tiling(problem, builder.target)
        assert form is not None
        x = padded_rows(builder, builder.view(gemm.x)) if problem.k % form.group else builder.dense(gemm.x)
        x = flatten_to_matrix(builder, x)
        gathering = replace(tiling, has_tensor_map=False)
        if tensor_maps.would_be_copied(builder, gemm.x, x) and gathering.fits(config):
            tiling = gathering
        if not tiling.gathers:
            x = tensor_maps.as_mappable(builder, x)

        rows = x.shape[0]
        if not isinstance(rows, int):
            tiling = estimates.with_dynamic_split_k(tiling, config)

        def weight_map(matmul: Node) -> Argument:
            if form.block_size:
                return tiling.weight_map(builder, config, weights.packed(builder, matmul.inputs[1:], form))
            k_major = weights.k_major(builder, matmul.operands[1])
            return tiling.weight_map(builder, config, builder.reshaped(k_major, (problem.n, 1, problem.k)))

        epilogue = elementwise.generate_epilogue(builder, gemm.epilogue, gemm.sums)
        layout = EpilogueLayout.of(epilogue.views, problem.n % form.group == 0)
        header = "wgmma_quantized.cuh" if form.block_size else "wgmma_dense.cuh"
        kernel = form.kernel(
            *("wgmma_gemm.cu", "wgmma_gemm", f'{epilogue.source}\n#include "gemm/{header}"'),
            Result=tiling.result_type,
            **tiling.constants(config, layout, epilogue.views, has_even_rows=True),
        )
        box = config.m, tiling.panel_k
        x_argument = reads(x) if tiling.gathers else tensor_maps.tensor_map_for(builder, x, box)
        arguments = x_argument, tuple(map(weight_map, gemm.matmuls)), (rows, np.int32(problem.n))
        tiling.launch(builder, config, kernel, *arguments, epilogue=epilogue)


def _keeps_up_with_library(problem: GemmProblem, target: CudaTarget) -> bool:
    """Whether this kernel's estimated time is at most cuBLASLt's.

    cuBLASLt has more tile shapes, and multicast. It starts later, and so does the kernel after it.
    """
    tiling, (m, n, k) = _tiling(problem, target), (problem.m, problem.columns, problem.k)
    arithmetic = m * n * k * problem.dtype.itemsize / (_LIBRARY_FLOP * target.multiprocessors)
    memory = (m * k + k * n + m * n) * problem.dtype.itemsize / _MEMORY_BYTES
    ours = estimates.microseconds(tiling, estimates.best_configs(tiling)[0])
    return ours <= _LIBRARY_START + max(arithmetic, memory)


def _tiling(problem: GemmProblem, target: CudaTarget) -> WgmmaTiling:
    """Returns the GEMM as the wgmma main loop sees it."""
    quantized = problem.weights if problem.weights and problem.weights.block_size else None
    return WgmmaTiling(
        *(target, problem.dtype, problem.m, problem.n, problem.k, problem.epilogue),
        matrices=problem.matrices,
        quantized=quantized,
        channels=None if quantized else problem.k,
        widens=problem.widens,
    )
