"""Chooses the tiles and the split-K of `kernels/conv/implicit_gemm.cu`."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum

from gpurt import dims
from gpurt.backends.cuda.ops.conv.problem import ConvProblem
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.dtypes import DType
from gpurt.plan.bindings import ALIGNMENT

_SHARED_FOR_DEEP_STAGES = 200 * 1024  # lets two of the largest blocks have eight vectors a stage
_FEWEST_SPLIT_VECTORS = 32
_MOST_SPLITS = 16

# What a multiprocessor does in a clock cycle, roughly. These only rank the candidates.
_TENSOR_CORE_VECTORS, _CUDA_CORE_FMAS, _CACHE_BYTES = 160, 100, 40
_BLOCK_CYCLES, _REDUCTION_CYCLES = 600, 2000


class Im2col(IntEnum):
    """How a 16-byte vector of the im2col matrix reaches shared memory, and what it holds."""

    COPIED_CHANNELS = 0
    GATHERED_CHANNELS = 1
    GATHERED_TAPS = 2


class MathMode(IntEnum):
    """The units that an implicit GEMM multiplies on."""

    CUDA_CORES = 0
    TENSOR_CORES = 1
    SPLIT_TF32 = 2  # float32 as 3xTF32


@dataclass(frozen=True)
class ImplicitGemmConfig:
    """A thread block's tile, its pipeline and the split-K factor."""

    m: int
    n: int
    stage_vectors: int  # along K
    stages: int
    split_k: int = 1

    def shared_bytes(self, k_vectors: int, result: DType) -> int:
        """Returns the shared memory of a block, in which the output tile reuses the pipeline's stages."""
        staged = min(self.stages * self.stage_vectors, dims.round_up(k_vectors, self.stage_vectors))
        return max(staged * (self.m + self.n) * ALIGNMENT, self.m * self.n * result.itemsize)


@dataclass(frozen=True)
class ImplicitGemmHeuristic:
    """Ranks the implicit GEMM kernel's tiles and split-K factors for one convolution."""

    problem: ConvProblem
    target: CudaTarget
    im2col: Im2col
    math: MathMode

    @property
    def k_vectors(self) -> int:
        """K in 16-byte vectors, padding included."""
        extents = [self.problem.inputs, *self.problem.taps]
        axis = -1 if self.im2col is Im2col.GATHERED_TAPS else 0
        extents[axis] = dims.ceil_div(extents[axis], self.problem.vector)
        return math.prod(extents)

    def tiles(self, config: ImplicitGemmConfig) -> tuple[int, int]:
        """Returns the tile counts along N, over all the GEMMs, and along M."""
        problem = self.problem
        return problem.gemms * dims.ceil_div(problem.n, config.n), dims.ceil_div(problem.m, config.m)

    def resident_blocks(self, config: ImplicitGemmConfig) -> int:
        """Returns the thread blocks per multiprocessor that registers allow."""
        most_for_three = 32 * 32 if self.math is MathMode.SPLIT_TF32 else 128 * 64
        return 2 if config.m * config.n > most_for_three or self._unpacks else 3

    def configs(self) -> list[ImplicitGemmConfig]:
        """Returns each tile with its best split-K, and the best tile without, fastest first."""
        unsplit = self._unsplit_configs()
        found = [*map(self._with_best_split, unsplit), min(unsplit, key=self._estimate)]
        return sorted(dict.fromkeys(found), key=self._estimate)

    @property
    def _unpacks(self) -> bool:
        """Whether CUDA cores must widen narrow operands, which takes registers."""
        return self.problem.dtype.itemsize < 4 and self.math is MathMode.CUDA_CORES

    def _unsplit_configs(self) -> list[ImplicitGemmConfig]:
        """Returns each tile that suits the problem, with its pipeline and without split-K."""
        problem, has_async_copies = self.problem, self.target.has(Feature.ASYNC_COPY)
        # Each of these takes registers that the largest tile needs.
        is_tight = self._unpacks or problem.transposed or len(problem.kernel) > 2
        widest = 64 if is_tight or not has_async_copies else 128
        width = min(max(dims.next_power_of_two(problem.n), 32), widest)
        if self.im2col is not Im2col.COPIED_CHANNELS:  # a stage passes through registers, so it is short
            largest, small = (64 if width == widest else 128, width), (64, min(width, 64))
            return [ImplicitGemmConfig(*each, 4, 2) for each in dict.fromkeys([largest, small])]

        def pipeline(m: int, n: int) -> tuple[int, int]:
            if not has_async_copies:
                return 4, 2
            if m < 128:  # few blocks run, so each hides the latency of its own copies
                return 8, 256 // m
            if problem.dtype.itemsize == 1 and n < 128:  # its padding takes registers, and K is often short
                return 4, 4
            has_room = self.target.max_shared_bytes >= _SHARED_FOR_DEEP_STAGES and not is_tight
            return (8, 3) if has_room else (4, 4)

        shapes = [(128, 128), (128, 64), (64, 64), (32, 32)] if width > 32 else [(128, 32), (32, 32)]
        if self.math is MathMode.SPLIT_TF32:  # the parts of its operands take registers too
            width = min(width, 64)
        return [ImplicitGemmConfig(m, n, *pipeline(m, n)) for m, n in shapes if n <= width]

    def _with_best_split(self, config: ImplicitGemmConfig) -> ImplicitGemmConfig:
        # Blocks beyond those that the device holds at once would only wait.
        room = self.resident_blocks(config) * self.target.multiprocessors // math.prod(self.tiles(config))
        most = max(min(room, self.k_vectors // _FEWEST_SPLIT_VECTORS, _MOST_SPLITS), 1)
        return min((replace(config, split_k=splits) for splits in range(1, most + 1)), key=self._estimate)

    def _estimate(self, config: ImplicitGemmConfig) -> tuple[bool, float]:
        """Returns a sort key: whether multiprocessors stay idle, then the cycles of the busiest."""
        waves = math.prod(self.tiles(config)) * config.split_k / self.target.multiprocessors
        sums = config.m * config.n
        rate = {
            MathMode.CUDA_CORES: _CUDA_CORE_FMAS / self.problem.vector,
            MathMode.TENSOR_CORES: _TENSOR_CORE_VECTORS,
            MathMode.SPLIT_TF32: _TENSOR_CORE_VECTORS / 3,
        }[self.math]
        loading, storing = (config.m + config.n) * ALIGNMENT / _CACHE_BYTES, sums * 4 / _CACHE_BYTES
        vectors = dims.round_up(dims.ceil_div(self.k_vectors, config.split_k), config.stage_vectors)
        block = _BLOCK_CYCLES + vectors * (sums / rate + loading) + storing
        reducing = _REDUCTION_CYCLES + config.split_k * storing if config.split_k > 1 else 0
        return waves < 1, math.ceil(waves) * block + reducing
