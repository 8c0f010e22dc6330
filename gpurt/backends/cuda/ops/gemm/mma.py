"""Launches `kernels/gemm/mma_gemm.cu`: the half-precision `mma.sync` GEMM for more than eight rows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP
from gpurt.backends.cuda.ops import elementwise
from gpurt.backends.cuda.ops.gemm import weights
from gpurt.backends.cuda.ops.gemm.problem import GEMV_ROWS, NEEDS_CONSTANT_WEIGHTS, GemmProblem
from gpurt.backends.cuda.ops.gemm.weights import TILE, WeightFormat
from gpurt.backends.cuda.ops.split_k import split_k_workspace
from gpurt.backends.cuda.passes.gemm_fusion import FusedGemm
from gpurt.backends.cuda.steps import reads
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.dtypes import FLOAT16, HALVES
from gpurt.prims import Node

_TILE_ROWS = (16, 32, 64)
_MOST_DENSE_ROWS = 32  # with more, it is compute-bound, and cuBLASLt has no weights to unpack

# With more rows, dequantizing for cuBLASLt repays its traffic. That comes sooner where only it reaches
# the tensor cores' peak. A small model waits even there: the scratch memory would be a sixth of its size.
_MOST_QUANTIZED_ROWS, _MOST_QUANTIZED_ROWS_OF_LARGE = 1024, 256
_LARGE_SIDE = 4096

_STAGE_K = 64  # at least, so that a staged row spans all the banks
_EPILOGUE_WIDTH = 4  # columns per thread
_RESIDENT_BLOCKS = 2
_MOST_STAGES = 4
_SHARED_BYTES = 80 << 10  # so that two blocks fit on sm_80, and one on sm_86, which runs the same cubin


@dataclass(frozen=True)
class MmaGemmConfig:
    """A thread block's tile, as rows, warps and 16-column tiles per warp, and the split-K factor."""

    rows: int
    warps: int
    warp_tiles: int
    split_k: int = 1

    @property
    def columns(self) -> int:
        """The tile's N, summed over all weight matrices."""
        return self.warps * self.warp_tiles * TILE

    def blocks(self, rows: int, columns: int) -> int:
        return dims.ceil_div(rows, self.rows) * dims.ceil_div(columns, self.columns)


class MmaGemm(KernelVariant[GemmProblem, MmaGemmConfig]):
    name = "mma_gemm"

    def declines(self, problem: GemmProblem, target: CudaTarget) -> str | None:
        if problem.weights is None:
            return NEEDS_CONSTANT_WEIGHTS
        if problem.dtype not in (HALVES if target.has(Feature.BF16_MMA) else (FLOAT16,)):
            return f"it has no tensor cores for {problem.dtype}"
        if problem.k % (group := problem.weights.group) or problem.m <= GEMV_ROWS[-1]:
            return f"it takes more than {GEMV_ROWS[-1]} rows, and a K that is a multiple of {group}"
        return None if self.configs(problem, target) else "this GPU has too little shared memory"

    def is_preferred(self, problem: GemmProblem, target: CudaTarget) -> bool:
        if problem.weights is None or not problem.weights.block_size:
            return problem.m <= _MOST_DENSE_ROWS
        is_large = target.has(Feature.TCGEN05) and min(problem.k, problem.columns) >= _LARGE_SIDE
        return problem.m <= (_MOST_QUANTIZED_ROWS_OF_LARGE if is_large else _MOST_QUANTIZED_ROWS)

    def configs(self, problem: GemmProblem, target: CudaTarget) -> list[MmaGemmConfig]:
        form, sizes = problem.weights, (problem.m, problem.columns)
        assert form is not None
        rows = min(problem.m, _TILE_ROWS[-1])
        fitting = [each for each in _tile_configs(form, rows) if _stages(target, form, each) >= 2]
        # A wide block reads less from L2, which is no gain while multiprocessors are idle.
        if rows == _TILE_ROWS[-1] and fitting and fitting[-1].blocks(*sizes) >= target.multiprocessors:
            fitting.reverse()
        found = [replace(each, split_k=_split_k(target, form, each, *sizes)) for each in fitting]
        return found + [replace(best, split_k=best.split_k // 2) for best in found[:1] if best.split_k > 1]

    def emit(self, problem: GemmProblem, config: MmaGemmConfig, builder: StepBuilder, node: Node) -> None:
        gemm: FusedGemm = node.attributes["gemm"]
        form = problem.weights
        assert form is not None
        activations = reads(builder.dense(gemm.x)), dims.product(gemm.x.shape[:-1])
        matrices = tuple(weights.kernel_argument(builder, matmul, form) for matmul in gemm.matmuls)
        epilogue = elementwise.generate_epilogue(builder, gemm.epilogue, gemm.sums)
        blocks, stages = config.blocks(problem.m, problem.columns), _stages(builder.target, form, config)
        tile = {"ROWS": config.rows, "WARPS": config.warps, "WARP_TILES": config.warp_tiles, "STAGES": stages}
        tile |= {
            "STAGE_STEPS": _stage_steps(form),
            "WIDTH": _EPILOGUE_WIDTH,
            "RESIDENT_BLOCKS": _RESIDENT_BLOCKS,
        }
        builder.launch(
            form.kernel("mma_gemm.cu", "mma_gemm", epilogue.source, MATRICES=problem.matrices, **tile),
            (blocks, config.split_k),
            config.warps * WARP,
            *(*activations, matrices, epilogue.argument),
            split_k_workspace(builder, blocks, config.split_k, config.rows * config.columns),
            np.int64(problem.n),
            shared_bytes=max(stages * _stage_bytes(form, config), _result_bytes(config)),
        )


def _tile_configs(form: WeightFormat, rows: int) -> list[MmaGemmConfig]:
    """Returns the tiles for `rows` rows, best first. From 32 rows, packed weights need wider warp tiles."""
    if rows == _TILE_ROWS[-1]:
        return [MmaGemmConfig(rows, 4, 2), MmaGemmConfig(rows, 4, 3)]  # a fourth tile spills registers
    shapes = [MmaGemmConfig(rows, 8, 1), MmaGemmConfig(rows, 4, 2)]
    return shapes[::-1] if rows > _TILE_ROWS[0] and form.bits <= 4 else shapes


def _split_k(target: CudaTarget, form: WeightFormat, config: MmaGemmConfig, rows: int, columns: int) -> int:
    """Returns the split-K factor that fills a wave, or less if the reduction would outweigh a split."""
    stages = dims.ceil_div(form.steps, _stage_steps(form))
    balanced = math.isqrt(stages * _stage_bytes(form, config) // _result_bytes(config))
    room = _RESIDENT_BLOCKS * target.multiprocessors // config.blocks(rows, columns)
    return max(min(room, balanced, stages // _MOST_STAGES), 1)


def _stages(target: CudaTarget, form: WeightFormat, config: MmaGemmConfig) -> int:
    """Returns the pipeline stages that fit in shared memory, or 0 if the output tile does not."""
    budget = min(target.max_shared_bytes, _SHARED_BYTES)
    return min(budget // _stage_bytes(form, config), _MOST_STAGES) if _result_bytes(config) <= budget else 0


def _stage_steps(form: WeightFormat) -> int:
    """Returns how many K steps of the weights one pipeline stage holds."""
    return dims.ceil_div(_STAGE_K, form.step_k)


def _stage_bytes(form: WeightFormat, config: MmaGemmConfig) -> int:
    activations = config.rows * form.step_k * form.dtype.itemsize
    return _stage_steps(form) * (activations + 2 * config.warps * config.warp_tiles * form.step_bytes)


def _result_bytes(config: MmaGemmConfig) -> int:
    """Returns the shared memory through which the float32 output tile reaches the epilogue."""
    return 4 * config.rows * (config.columns + _EPILOGUE_WIDTH)
