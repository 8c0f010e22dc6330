"""Launches `kernels/gemm/gemv_bulk.cu`: the GEMV that loads weights by TMA while the previous kernel ends."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP
from gpurt.backends.cuda.ops.gemm import gemv
from gpurt.backends.cuda.ops.gemm.problem import GemmProblem
from gpurt.backends.cuda.ops.gemm.weights import TILE, WeightFormat
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.dtypes import FLOAT32, HALVES
from gpurt.prims import Node

_CONSUMER_WARPS = 8
_BEST_STAGE_BYTES = 18 << 10
_STATIC_BYTES = 384  # an upper bound on the kernel's static shared memory
_BARRIER_BYTES = 16  # per stage
_MOST_STAGES = 8
_FEWEST_MULTIPROCESSORS = 112  # a GPU with fewer may get two blocks on each
_MOST_FLOAT32_ROWS = 4


@dataclass(frozen=True)
class BulkGemvConfig:
    stage_steps: int
    stages: int
    split_k: int


class BulkGemv(KernelVariant[GemmProblem, BulkGemvConfig]):
    """The GEMV with a producer warp and a shared-memory pipeline of bulk copies, from Hopper on."""

    name = "gemv_bulk"
    needs = (Feature.BULK_COPY, Feature.DEPENDENT_LAUNCH)

    def declines(self, problem: GemmProblem, target: CudaTarget) -> str | None:
        if reason := gemv.why_not_gemv(problem):
            return reason
        form = _BulkGemvSizes(problem, target).weights
        if form.dtype not in HALVES and problem.m > _MOST_FLOAT32_ROWS:
            return f"it has registers for only {_MOST_FLOAT32_ROWS} rows without tensor cores"
        if not form.block_size and form.k % form.step_k:
            return f"it takes dense weights with a K that is a multiple of {form.step_k}"
        return None if self.configs(problem, target) else "half a multiprocessor has too little shared memory"

    def is_preferred(self, problem: GemmProblem, target: CudaTarget) -> bool:
        """Whether the GEMV is memory-bound even with this kernel's warps, half of those of `gemv`."""
        form = _BulkGemvSizes(problem, target).weights
        is_light = form.unpacks_quickly if form.block_size else form.dtype in HALVES or problem.m == 1
        return is_light and form.steps >= 2 * _CONSUMER_WARPS

    def configs(self, problem: GemmProblem, target: CudaTarget) -> list[BulkGemvConfig]:
        """Returns pipelines by their stage size: short stages cost more barriers, long ones leave too few."""
        sizes = _BulkGemvSizes(problem, target)
        ranked = sorted(
            sizes.pipelines(), key=lambda each: abs(sizes.stage_bytes(each[0]) - _BEST_STAGE_BYTES)
        )
        return [
            BulkGemvConfig(steps, stages, splits)
            for index, (steps, stages) in enumerate(ranked[:2])
            for splits in sizes.splits(steps)[: 1 if index else None]
        ]

    def emit(self, problem: GemmProblem, config: BulkGemvConfig, builder: StepBuilder, node: Node) -> None:
        sizes = _BulkGemvSizes(problem, builder.target)
        operands = gemv.GemvOperands.of(builder, problem, node, sizes.blocks, config.split_k)
        shared_bytes = sizes.shared_bytes(config.stage_steps, config.stages)
        kernel = sizes.weights.kernel(
            "gemv_bulk.cu",
            "gemv_bulk",
            operands.epilogue_source,
            **operands.constants,
            **gemv.staging_constants(sizes.weights, problem.m, sizes.panel(config.stage_steps)),
            WARPS=_CONSUMER_WARPS,
            STAGES=config.stages,
            STAGE_STEPS=config.stage_steps,
            SPLIT_K=config.split_k,
            BLOCK_TILES=sizes.block_tiles,
            SHARED_BYTES=shared_bytes,
        )
        builder.launch(
            kernel,
            (sizes.blocks, config.split_k),
            (_CONSUMER_WARPS + 1) * WARP,
            *operands.arguments,
            builder.check("a kernel timed out waiting for its pipeline"),
            shared_bytes=shared_bytes,
            may_spread=True,
        )


@dataclass(frozen=True)
class _BulkGemvSizes:
    """The bulk GEMV's grid, and the sizes of the parts of its shared memory."""

    problem: GemmProblem
    target: CudaTarget

    @property
    def weights(self) -> WeightFormat:
        assert self.problem.weights is not None
        return self.problem.weights

    @property
    def tiles(self) -> int:
        return gemv.tile_count(self.problem)

    @property
    def blocks(self) -> int:
        """One thread block per multiprocessor, or more waves if their sums would crowd out the pipeline."""
        fewest = dims.ceil_div(self.tiles, self.block_tiles)
        return min(dims.round_up(fewest, self.target.multiprocessors), self.tiles)

    @property
    def block_tiles(self) -> int:
        """The most tiles per block. It ignores this GPU's size, so that a compiled model suits others."""
        most = self._shared_budget // 12 // self._tile_sums_bytes
        return min(dims.ceil_div(self.tiles, _FEWEST_MULTIPROCESSORS), most)

    def pipelines(self) -> Iterator[tuple[int, int]]:
        """Yields (steps per stage, stages) for each pipeline that fits in shared memory."""
        form = self.weights
        warp_steps = (count for count in (4, 2, 1) if count <= form.steps_in_flight)
        counts = (dims.ceil_div(form.steps, count * _CONSUMER_WARPS) for count in warp_steps)
        for steps in dict.fromkeys(dims.ceil_div(form.steps, count) for count in counts):
            stages = (self._shared_budget - self.shared_bytes(steps, 0)) // self.stage_bytes(steps)
            if self.panel(steps) and stages >= 2:
                yield steps, min(stages, _MOST_STAGES)

    def splits(self, stage_steps: int) -> list[int]:
        """Returns the split-K factors to try, best first."""
        stages = dims.ceil_div(self.weights.steps, stage_steps)
        return gemv.split_k_candidates(self.problem, self.target, stages)

    def panel(self, stage_steps: int) -> int:
        """Returns how much of K is staged at once: all, or the whole stages in a third of shared memory."""
        form = self.weights
        most_steps = self._shared_budget // 3 // (self.problem.m * form.step_k * form.dtype.itemsize)
        steps = form.steps if form.steps <= most_steps else most_steps - most_steps % stage_steps
        return form.step_k * steps

    def shared_bytes(self, stage_steps: int, stages: int) -> int:
        rows = self.problem.m * gemv.staged_row_bytes(self.weights, self.panel(stage_steps))
        sums = (2 * _CONSUMER_WARPS + self.block_tiles) * self._tile_sums_bytes
        return stages * self.stage_bytes(stage_steps) + rows + sums

    def stage_bytes(self, steps: int) -> int:
        padded = steps if self.weights.block_size else steps | 1
        return 2 * padded * self.weights.step_bytes + _BARRIER_BYTES

    @property
    def _shared_budget(self) -> int:
        """The shared memory that fits beside a block of this kernel that has `exclusive_shared_bytes`."""
        return self.target.shared_bytes_beside(self.target.exclusive_shared_bytes) - 2 * _STATIC_BYTES

    @property
    def _tile_sums_bytes(self) -> int:
        return self.problem.m * TILE * FLOAT32.itemsize
