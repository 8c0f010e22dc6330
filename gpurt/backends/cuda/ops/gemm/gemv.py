"""Launches the GEMV, `kernels/gemm/gemv.cu`: a memory-bound matmul of up to eight rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP, CudaKernel
from gpurt.backends.cuda.ops import elementwise
from gpurt.backends.cuda.ops.gemm import weights
from gpurt.backends.cuda.ops.gemm.problem import GEMV_ROWS, NEEDS_CONSTANT_WEIGHTS, GemmProblem
from gpurt.backends.cuda.ops.gemm.weights import TILE, WeightFormat
from gpurt.backends.cuda.ops.split_k import split_k_workspace
from gpurt.backends.cuda.passes.gemm_fusion import FusedGemm
from gpurt.backends.cuda.steps import Argument, reads
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.dtypes import DType
from gpurt.prims import Node

_RESIDENT_WARPS = 16  # of a multiprocessor, at 128 registers a thread

# A multiprocessor loads about this much in the time of a split-K reduction.
_MERGE_BYTES = 128 << 10


@dataclass(frozen=True)
class GemvConfig:
    split_k: int


class Gemv(KernelVariant[GemmProblem, GemvConfig]):
    """The GEMV that loads weights straight into registers, on any GPU."""

    name = "gemv"

    def declines(self, problem: GemmProblem, target: CudaTarget) -> str | None:
        return why_not_gemv(problem)

    def configs(self, problem: GemmProblem, target: CudaTarget) -> list[GemvConfig]:
        batches = _launch_shape(problem, target).batches
        return list(map(GemvConfig, split_k_candidates(problem, target, batches)))

    def emit(self, problem: GemmProblem, config: GemvConfig, builder: StepBuilder, node: Node) -> None:
        shape, tiles = _launch_shape(problem, builder.target), tile_count(problem)
        blocks = shape.blocks(tiles)
        operands = GemvOperands.of(builder, problem, node, blocks, config.split_k)
        builder.launch(
            shape.kernel("gemv.cu", "gemv", operands.epilogue_source, **operands.constants),
            (blocks, config.split_k),
            shape.warps * WARP,
            *operands.arguments,
            np.int32(shape.k_warps(tiles, blocks, config.split_k)),
            shared_bytes=shape.shared_bytes,
        )


@dataclass(frozen=True)
class GemvOperands:
    """The arguments, constants and generated epilogue that both GEMV kernels share."""

    arguments: tuple[Argument, ...]
    constants: dict[str, DType | int]
    epilogue_source: str

    @classmethod
    def of(cls, builder: StepBuilder, problem: GemmProblem, node: Node, blocks: int, splits: int) -> Self:
        gemm: FusedGemm = node.attributes["gemm"]
        assert problem.weights is not None
        norm_argument, constants = norm_prologue(builder, gemm.norm, gemm.x.dtype)
        activations = (reads(builder.dense(gemm.x)), dims.product(gemm.x.shape[:-1]), *norm_argument)
        matrices = tuple(weights.kernel_argument(builder, matmul, problem.weights) for matmul in gemm.matmuls)
        epilogue = elementwise.generate_epilogue(builder, gemm.epilogue, gemm.sums)
        partials = split_k_workspace(builder, blocks, splits, problem.m * TILE)
        arguments = activations, matrices, epilogue.argument, partials, np.int64(problem.n)
        return cls(arguments, {"MATRICES": problem.matrices, **constants}, epilogue.source)


def why_not_gemv(problem: GemmProblem) -> str | None:
    """Returns why neither GEMV kernel supports the problem, or None."""
    if problem.weights is None:
        return NEEDS_CONSTANT_WEIGHTS
    return f"it takes up to {GEMV_ROWS[-1]} rows" if problem.m > GEMV_ROWS[-1] else None


def tile_count(problem: GemmProblem) -> int:
    """Returns how many tiles of output columns the GEMV has, over all its weight matrices."""
    return dims.ceil_div(problem.columns, TILE)


def split_k_candidates(problem: GemmProblem, target: CudaTarget, k_parts: int) -> list[int]:
    """Returns the split-K factors to try, best first. K has `k_parts` parts for idle multiprocessors."""
    assert problem.weights is not None
    tile_bytes = problem.weights.tile_bytes
    most = min(target.multiprocessors // tile_count(problem), k_parts, 2 * tile_bytes // _MERGE_BYTES)
    counts = (1,) if most < 2 else (most, 1, 2) if tile_bytes >= 2 * _MERGE_BYTES else (1, most)
    return list(dict.fromkeys(counts))


@dataclass(frozen=True)
class GemvLaunchShape:
    """The warps, grid and shared memory of a kernel that is built on `gemv_mainloop.cuh`."""

    target: CudaTarget
    weights: WeightFormat
    rows: int

    @property
    def warps(self) -> int:
        """The warps per thread block: fewer for a short K, which could not keep more busy."""
        return min(max(dims.next_power_of_two(dims.ceil_div(self.weights.k, 128)), 4), _RESIDENT_WARPS)

    @property
    def batches(self) -> int:
        """The batches of loads that cover K, each of as many steps as a warp has in flight."""
        return dims.ceil_div(self.weights.steps, self.weights.steps_in_flight)

    @property
    def shared_bytes(self) -> int:
        return self.rows * staged_row_bytes(self.weights, self._panel)

    def blocks(self, tiles: int) -> int:
        """Returns the thread blocks of the fewest whole waves that have a warp for each tile."""
        wave = self.target.multiprocessors * (_RESIDENT_WARPS // self.warps)
        return min(dims.round_up(dims.ceil_div(tiles, self.warps), wave), tiles)

    def k_warps(self, tiles: int, blocks: int, splits: int = 1) -> int:
        """Returns how many warps share a tile's K (sliced-K): the fewest that finish as soon as all would."""
        batches = dims.ceil_div(self.batches, splits)
        turns = dims.ceil_div(batches, self.warps // dims.ceil_div(tiles, blocks))
        return dims.ceil_div(batches, turns)

    def kernel(self, file: str, name: str, generated: str = "", /, **constants: DType | int) -> CudaKernel:
        """Returns a kernel in `kernels/gemm`, specialised for this shape and its weights."""
        constants |= {
            **staging_constants(self.weights, self.rows, self._panel),
            "WARPS": self.warps,
            "STEPS": self.weights.steps_in_flight,
            "RESIDENT_BLOCKS": _RESIDENT_WARPS // self.warps,
        }
        return self.weights.kernel(file, name, generated, **constants)

    @property
    def _panel(self) -> int:
        """How much of each row's K is staged in shared memory at once."""
        # This leaves room for 18 KB of padding and sums.
        staging_bytes = (64 if self.target.max_shared_bytes >= 82 << 10 else 32) << 10
        longest = staging_bytes // (self.rows * self.weights.dtype.itemsize)
        return min(self.weights.steps * self.weights.step_k, longest)


def staging_constants(form: WeightFormat, rows: int, panel: int) -> dict[str, int]:
    """Returns the constants of gemv_prologue.cuh for staging `panel` of each row's K in shared memory."""
    return {"ROWS": rows, "PANEL": panel, "STAGED_ROW_BYTES": staged_row_bytes(form, panel)}


def staged_row_bytes(form: WeightFormat, panel: int) -> int:
    """Returns a staged row's pitch: an odd multiple of 64 bytes, so that two rows have no bank conflict."""
    return panel * form.dtype.itemsize | 64


def _launch_shape(problem: GemmProblem, target: CudaTarget) -> GemvLaunchShape:
    assert problem.weights is not None
    return GemvLaunchShape(target, problem.weights, problem.m)


def norm_prologue(
    builder: StepBuilder, norm: Node | None, dtype: DType
) -> tuple[tuple[Argument, ...], dict[str, DType | int]]:
    """Returns the arguments and constants with which gemv_prologue.cuh applies `norm`, which may be None."""
    vectors = norm.inputs[1:] if norm else (None, None)
    weight, bias = (None if vector is None else builder.dense(vector) for vector in vectors)
    constants: dict[str, DType | int] = {
        "X": dtype,
        "HAS_NORM": norm is not None,
        "IS_LAYER_NORM": norm is not None and bool(norm.attributes["center"]),
        "NormWeight": weight.dtype if weight else dtype,
        "NormBias": bias.dtype if bias else dtype,
        "HAS_NORM_WEIGHT": weight is not None,
        "HAS_NORM_BIAS": bias is not None,
    }
    return (reads(weight), reads(bias), np.float32(norm.attributes["epsilon"] if norm else 0)), constants
