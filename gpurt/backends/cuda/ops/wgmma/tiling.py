"""Tile shapes, shared memory, constants and the launch of `kernels/gemm/wgmma_mainloop.cuh`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP, CudaKernel
from gpurt.backends.cuda.ops import tensor_maps
from gpurt.backends.cuda.ops.elementwise import GeneratedChain
from gpurt.backends.cuda.ops.epilogue_layout import EpilogueLayout
from gpurt.backends.cuda.steps import Argument, Pointer, TensorMap, flatten, writes
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.dtypes import FLOAT32, HALVES, UINT64, DType
from gpurt.plan.views import Buffer, StridedView

TYPES = (*HALVES, FLOAT32)
NEEDS = (Feature.WGMMA, Feature.BULK_COPY)
MAX_SIDE = 1 << 30  # the kernel counts rows and columns in 32 bits
LARGE_FLOP = 10**9  # from here on, `mma.sync` cannot keep up
FRAGMENT_N = 64  # the weight columns of one wgmma
TRANSCENDENTAL = frozenset({"erf", "exp", "gelu", "gelu_tanh", "log", "power", "sigmoid", "tanh"})

_ROW_BYTES, _SLICE_BYTES = 128, 32  # along K: of a swizzled row, and of one wgmma
_CONSUMERS = 2  # warpgroups
_THREADS = (1 + _CONSUMERS) * 4 * WARP
_SWIZZLE_PERIOD, _ROW_STEP = 1024, 16
_LEAST_STAGES, _MOST_STAGES = 3, 12
_MOST_ROUND_BYTES = 24 << 10  # of results that a consumer stages at once
_MOST_SMALL_SIDES = 160  # a tile's rows and columns together
_SHORT_CHAIN_VECTORS, _LONG_CHAIN_VECTORS = 12, 4  # that a thread of the epilogue has in flight


class PackedWeightLayout(Protocol):
    """Packed quantized weights, in units of `strip` columns by `step_k` of K that take `step_bytes`."""

    strip: ClassVar[int]

    @property
    def step_k(self) -> int: ...
    @property
    def step_bytes(self) -> int: ...


@dataclass(frozen=True)
class WgmmaConfig:
    """A thread block's tile, its schedule (ping-pong or cooperative) and the split-K factor."""

    m: int  # rows of a tile
    n: int  # its columns, over all weight matrices
    ping_pong: bool = False
    split_k: int = 1

    @property
    def team(self) -> int:
        """How many consumer warpgroups share a tile."""
        return 1 if self.ping_pong else _CONSUMERS

    @property
    def fragments(self) -> int:
        """How many 64-column accumulator fragments one consumer warpgroup holds."""
        return self.n // (self.team * FRAGMENT_N)

    @property
    def has_spare_registers(self) -> bool:
        """Whether the accumulators leave registers for extras such as split-K."""
        return self.fragments * self.m <= 256


TILES = [
    *(WgmmaConfig(m, 128) for m in (256, 224, 192, 128, 112, 96, 64, 48, 32, 16)),
    *(WgmmaConfig(m, 256) for m in (192, 128, 96, 64, 32, 16)),
    *(WgmmaConfig(m, 128, ping_pong=True) for m in (192, 128, 96, 64)),
    *(WgmmaConfig(m, 64, ping_pong=True) for m in (256, 192, 96, 64, 32)),
]


@dataclass(frozen=True)
class WgmmaTiling:
    """`gemms` GEMMs of `[m, k] @ [k, n]` on the wgmma main loop, and the resources that each tile needs."""

    target: CudaTarget
    dtype: DType
    m: int
    n: int  # per weight matrix
    k: int
    epilogue: str  # the names of its operations, joined by "+"
    matrices: int = 1
    gemms: int = 1
    quantized: PackedWeightLayout | None = None
    spatial_axes: int = 0
    channels: int | None = None  # per filter tap, if each tap is padded to whole stages
    most_splits: int = 1  # the split-K factor that a run with fewer rows may rise to
    has_phases: bool = False  # a transposed convolution, whose `k` is that of its longest phase
    has_tensor_map: bool = True  # TMA can load the activations
    widens: bool = False  # half-precision operands give float32 sums to the epilogue

    @property
    def result_type(self) -> DType:
        """The dtype in which the accumulators pass through shared memory to the epilogue."""
        return FLOAT32 if self.widens else self.dtype

    @property
    def splits_tf32(self) -> bool:
        """Whether float32 runs as 3xTF32."""
        return self.dtype == FLOAT32 and not self.target.use_tf32

    @property
    def gathers(self) -> bool:
        """Whether the producer loads activations by cp.async instead of TMA, as it must for 3xTF32."""
        return self.splits_tf32 or not self.has_tensor_map

    @property
    def operations(self) -> list[str]:
        """The names of the epilogue's operations."""
        return [name for name in self.epilogue.split("+") if name]

    @property
    def panel_k(self) -> int:
        """The K of one panel: a 128-byte swizzled row."""
        return _ROW_BYTES // self.dtype.itemsize

    @property
    def used_slices(self) -> int:
        """How many of a panel's wgmma K steps hold more than zero padding."""
        used = min(self.channels or self.panel_k, self.panel_k)
        return dims.ceil_div(used * self.dtype.itemsize, _SLICE_BYTES)

    def fits(self, tile: WgmmaConfig) -> bool:
        """Whether the tile fits in registers and shared memory."""
        if self.quantized and tile.ping_pong:
            return False  # one warpgroup alone would not unpack fast enough
        if self.gathers and self.spatial_axes > 2 and tile.m > 128:
            return False  # the producer keeps each of its rows' windows in registers
        # 3xTF32's second set of sums leaves no room for a large tile, nor do two fragments in registers.
        is_tight = self.splits_tf32 or (self.quantized is not None and tile.fragments > 1)
        is_roomy = not self.gathers and self.result_type in HALVES
        most_rows = 128 if is_tight else 384 if is_roomy else 256
        return tile.fragments * tile.m <= most_rows and self._stages_that_fit(tile) >= _LEAST_STAGES

    def tiles(self, config: WgmmaConfig) -> int:
        """Returns the output tiles of all the GEMMs."""
        across = dims.ceil_div(self.n * self.matrices, config.n)
        return self.gemms * across * dims.ceil_div(max(self.m, 1), config.m)

    def stage_k(self, config: WgmmaConfig) -> int:
        return self._panels(config) * self.panel_k

    def x_bytes(self, config: WgmmaConfig) -> int:
        """Returns the bytes of activations in one pipeline stage."""
        return self._panels(config) * config.m * _ROW_BYTES

    def weight_bytes(self, config: WgmmaConfig) -> int:
        """Returns the bytes of weights in one pipeline stage."""
        if self.quantized:
            return config.n // self.quantized.strip * self.quantized.step_bytes
        return self._panels(config) * config.n * _ROW_BYTES

    def k_stages(self, config: WgmmaConfig) -> int:
        """Returns the main loop iterations that cover K."""
        return dims.ceil_div(self.k, self.stage_k(config))

    def stages(self, config: WgmmaConfig) -> int:
        """Returns the depth of the shared-memory pipeline."""
        most = self._stages_that_fit(config)
        return most - most % self.k_stages(config) if self.keeps_weights(config) else most

    def keeps_weights(self, config: WgmmaConfig) -> bool:
        """Whether blocks are weight-stationary: each keeps one column of tiles' weights in shared memory."""
        blocks, across = self.target.multiprocessors, dims.ceil_div(self.n * self.matrices, config.n)
        is_whole = self.gemms == config.split_k == self.most_splits == 1 and not self.has_phases
        laps = self._stages_that_fit(config) // self.k_stages(config)  # the tiles that the ring holds
        is_deep = laps * self.k_stages(config) >= _LEAST_STAGES
        keeps_its_columns = blocks % across == 0 and self.tiles(config) > laps * blocks
        return config.has_spare_registers and is_whole and is_deep and keeps_its_columns

    def weight_map(self, builder: StepBuilder, config: WgmmaConfig, weights: StridedView) -> TensorMap:
        """Returns the TMA tensor map of dense [N, taps, channels] or packed [strips, steps, bytes] weights.

        The map has the first two axes swapped, so that a box is one plane, and not a row from each of many.
        """
        if self.quantized:
            words = self.quantized.step_bytes // UINT64.itemsize  # a box has up to 256 elements to a side
            packed = StridedView.whole(weights.buffer, UINT64, (*weights.shape[:2], words))
            box = 1, config.n // (self.matrices * self.quantized.strip), words
            return replace(
                tensor_maps.tensor_map_for(builder, packed.permute((1, 0, 2)), box), is_swizzled=False
            )
        columns = config.n if self.matrices == 1 else FRAGMENT_N // self.matrices
        return tensor_maps.tensor_map_for(builder, weights.permute((1, 0, 2)), (1, columns, self.panel_k))

    def constants(
        self, config: WgmmaConfig, layout: EpilogueLayout, views: Sequence[StridedView], has_even_rows: bool
    ) -> dict[str, int]:
        """Returns the main loop's compile-time constants. `views` are the epilogue's inputs and output."""
        if "require" in self.operations:  # whole vectors would bring it the sums of rows that do not exist
            layout = max(layout, EpilogueLayout.CHANNELS_LAST)
        # A long chain takes few rows at once, which keeps its code small.
        is_short = has_even_rows and TRANSCENDENTAL.isdisjoint(self.operations)
        loaded = sum(view.dtype.itemsize for view in views[:-1] if not dims.same(view.strides[-2], 0))
        vectors = dims.ceil_div(max(loaded, 1), self.result_type.itemsize) * self.matrices  # for each row
        batch_rows = (_SHORT_CHAIN_VECTORS if is_short else _LONG_CHAIN_VECTORS) // vectors
        return {
            "IS_VECTORIZED": layout == EpilogueLayout.VECTORIZED,
            "IS_PLANAR": layout == EpilogueLayout.SOME_PLANAR,
            "HAS_EVEN_ROWS": has_even_rows,
            "BATCH_ROWS": max(batch_rows, 1),
            "ROUND_ROWS": self._round_rows(config),
            "MATRICES": self.matrices,
            "THREADS": _THREADS,
            "CONSUMERS": _CONSUMERS,
            "TEAM": config.team,
            "FRAGMENT_N": FRAGMENT_N,
            "SLICE_BYTES": _SLICE_BYTES,
            "PANEL_K": self.panel_k,
            "TILE_M": config.m,
            "TILE_N": config.n,
            "PANELS": self._panels(config),
            "PING_PONG": config.ping_pong,
            "USED_SLICES": self.used_slices,
            "STAGES": self.stages(config),
            "GATHERS": self.gathers,
            "SPLITS_K": max(config.split_k, self.most_splits) > 1,
            "SPLITS_TF32": self.splits_tf32,
            "KEEPS_WEIGHTS": self.keeps_weights(config),
            "PRODUCER_REGISTERS": self._producer_registers(config),
            "SHARED_BYTES": self._shared_bytes(config),
        }

    def launch(
        self,
        builder: StepBuilder,
        config: WgmmaConfig,
        kernel: CudaKernel,
        *arguments: Argument,
        epilogue: GeneratedChain,
    ) -> None:
        """Launches the persistent kernel, adding the epilogue's and split-K's arguments to `arguments`."""
        tiles, least, most = self.tiles(config), config.split_k, max(config.split_k, self.most_splits)
        blocks = min(tiles * most, self.target.multiprocessors)
        partials = counters = None
        if most > 1:
            units = max(tiles * least, blocks) if least > 1 else blocks
            partials = builder.scratch(FLOAT32, (units, config.m, config.n))
            counters = builder.counters(units // 2 * config.team)
        builder.launch(
            kernel,
            blocks,
            _THREADS,
            *arguments,
            epilogue.argument,
            (writes(partials), writes(counters), np.uint32(least), np.uint32(most)),
            np.uint32(len(builder.steps) % 2),
            builder.check("a kernel timed out waiting for its pipeline"),
            shared_bytes=self._shared_bytes(config),
            in_place=_in_place_residual(arguments, epilogue),
        )

    def _producer_registers(self, config: WgmmaConfig) -> int:
        """Returns the registers per thread that the producer warpgroup keeps after `setmaxnreg`."""
        if self.gathers and self.spatial_axes:
            return 120 if config.m > 128 else 104
        return 56 if config.has_spare_registers else 40

    def _round_rows(self, config: WgmmaConfig) -> int:
        """Returns how many rows of a tile the epilogue stages in shared memory at once."""
        most = _MOST_ROUND_BYTES // (FRAGMENT_N * self.result_type.itemsize)
        return max(rows for rows in range(_ROW_STEP, most + 1, _ROW_STEP) if config.m % rows == 0)

    def _panels(self, config: WgmmaConfig) -> int:
        """Returns the panels per stage. A small tile takes two, or a barrier would outlast its work."""
        if self.quantized is None:
            has_pairs = (self.channels or self.k) % (2 * self.panel_k) == 0
            return 2 if config.m + config.n <= _MOST_SMALL_SIDES and has_pairs and not self.gathers else 1
        if self.dtype == FLOAT32:
            return 1
        # A whole step of packed weights, unless the rows for that would leave too few stages.
        return min(self.quantized.step_k // self.panel_k, 256 // dims.next_power_of_two(config.m))

    def _stages_that_fit(self, config: WgmmaConfig) -> int:
        room = self.target.max_shared_bytes - self._other_bytes(config)
        return min(room // self._stage_bytes(config), _MOST_STAGES)

    def _stage_bytes(self, config: WgmmaConfig) -> int:
        x_bytes = self.x_bytes(config) * (1 + self.splits_tf32)
        return x_bytes + dims.round_up(self.weight_bytes(config), _SWIZZLE_PERIOD)

    def _other_bytes(self, config: WgmmaConfig) -> int:
        """Returns the shared memory for the epilogue and the mbarriers."""
        panel = self._round_rows(config) * FRAGMENT_N * self.result_type.itemsize
        return _CONSUMERS * panel + _SWIZZLE_PERIOD

    def _shared_bytes(self, config: WgmmaConfig) -> int:
        return self.stages(config) * self._stage_bytes(config) + self._other_bytes(config)


def _in_place_residual(arguments: Argument, epilogue: GeneratedChain) -> tuple[Buffer, Buffer] | None:
    """Returns the output's buffer and that of an epilogue input that it may overwrite, or None.

    That input has the same layout, and no other use. Writing over it halves the room that the two take in L2.
    """
    *operands, result = epilogue.views
    read = [each.buffer for each in flatten((arguments, epilogue.argument)) if isinstance(each, Pointer)]
    for view in operands:
        is_alike = view.dtype == result.dtype and replace(view, buffer=result.buffer).is_same_memory(result)
        if is_alike and read.count(view.buffer) == 1:
            return result.buffer, view.buffer
    return None
