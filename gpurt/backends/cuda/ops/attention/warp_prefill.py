"""FlashAttention-2 prefill, in which each warp runs its own GEMMs on `mma.sync` or on CUDA cores."""

import abc
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpurt import dims, dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.attention import tiles
from gpurt.backends.cuda.ops.attention.arguments import AttentionArguments
from gpurt.backends.cuda.ops.attention.decode import DecodeAttention
from gpurt.backends.cuda.ops.attention.prefill import PrefillVariant
from gpurt.backends.cuda.ops.attention.problem import FEW_TOKENS, WARPS, AttentionProblem, HeadFormat, KvCache
from gpurt.backends.cuda.ops.attention.tiles import AttentionKernel
from gpurt.backends.cuda.steps import writes
from gpurt.backends.cuda.target import CudaTarget, Feature

_FEWEST_TILES_TO_SPLIT = 9
_MERGES_PER_TILE = 3  # merging this many split-KV results takes as long as one KV tile
# Unless told that two blocks are enough, the compiler spills a few registers to make room for a third.
_RESIDENT_BLOCKS = 2
_BOOKKEEPING_BYTES, _PAGED_BOOKKEEPING_BYTES = 192, 208  # what prefill.cu keeps besides tiles
_FEWEST_FLOP_TO_SPLIT_TF32 = 1 << 25  # below this, smaller blocks on CUDA cores reach more multiprocessors
_MOST_SMALL_KEYS = 512  # every small block reads all of its head's keys


@dataclass(frozen=True)
class WarpPrefillConfig:
    """How the prefill kernel divides query rows and keys among warps and thread blocks."""

    warp_steps: int  # a warp's rows, in steps of its GEMMs
    key_warps: int = 1  # the warps that share those rows
    split_kv: bool = False  # among thread blocks that would otherwise be idle


# In half precision, a block of each has 128, 64 and 16 rows.
LARGE, MEDIUM, SMALL = WarpPrefillConfig(2), WarpPrefillConfig(1, split_kv=True), WarpPrefillConfig(1, WARPS)
LARGE_SPLIT = WarpPrefillConfig(2, split_kv=True)


class WarpPrefill(PrefillVariant[WarpPrefillConfig]):
    """The base of the variants that launch `prefill.cu`. They differ in arithmetic and warp tile."""

    uses_tensor_cores = True
    splits_tf32 = False

    @abc.abstractmethod
    def warp_tile(self, heads: HeadFormat, config: WarpPrefillConfig) -> tuple[int, int]:
        """Returns a warp's query rows, and the most keys per tile for which it spills no registers."""

    def resident_blocks(self, heads: HeadFormat, config: WarpPrefillConfig) -> int:
        """Returns the thread blocks per multiprocessor that the kernel's launch bounds ask for."""
        return _RESIDENT_BLOCKS

    def declines(self, problem: AttentionProblem, target: CudaTarget) -> str | None:
        if DecodeAttention().declines(problem, target) is None:
            return "it is for several new tokens"
        if self.kernel(problem.heads, target, LARGE) is None:
            return "a block has too little shared memory for these heads"
        return None

    def configs(self, problem: AttentionProblem, target: CudaTarget) -> list[WarpPrefillConfig]:
        """Returns the configs, led by the largest block that a head fills and that keeps the GPU busy."""
        is_paged = problem.heads.cache == KvCache.PAGED  # any of its sequences may need split-KV
        large = LARGE_SPLIT if is_paged else LARGE
        configs = list(dict.fromkeys([large, MEDIUM, LARGE_SPLIT]))
        if problem.heads.cache == KvCache.NONE and self.kernel(problem.heads, target, SMALL):
            configs.append(SMALL)

        def blocks(config: WarpPrefillConfig) -> float:
            return problem.query_rows / (WARPS * self.warp_tile(problem.heads, config)[0])

        medium_rows = WARPS * self.warp_tile(problem.heads, MEDIUM)[0]
        if problem.tokens * problem.group_size > medium_rows and blocks(LARGE) > target.multiprocessors:
            best = large
        elif SMALL in configs and problem.keys <= _MOST_SMALL_KEYS:
            best = SMALL if blocks(MEDIUM) <= target.multiprocessors // 2 else MEDIUM
        else:
            best = MEDIUM
        return sorted(configs, key=lambda config: config != best)

    def emit_attention(
        self,
        problem: AttentionProblem,
        config: WarpPrefillConfig,
        builder: StepBuilder,
        arguments: AttentionArguments,
    ) -> None:
        tiled = self.kernel(problem.heads, builder.target, config)
        assert tiled is not None
        blocks, kv_tiles = arguments.row_tiles(tiled.block_rows), arguments.kv_tiles(tiled.tile_keys)
        slots, partials, counters = 0, None, None
        if config.split_kv and kv_tiles >= _FEWEST_TILES_TO_SPLIT:
            wave = builder.target.multiprocessors * tiled.resident_blocks
            slots = min(wave, blocks * math.isqrt(_MERGES_PER_TILE * kv_tiles))  # the kernel uses no more
            if arguments.paging:
                spare_slots = dims.ceil_div(slots, problem.kv_heads)
                arguments = arguments.with_paging(spare_slots=spare_slots)
                slots = spare_slots * problem.kv_heads
                blocks += slots
            state_floats = tiled.block_rows * _state_row_floats(problem.heads)
            partials = builder.scratch(dtypes.FLOAT32, (slots, state_floats))
            counters = builder.counters(slots)
        builder.launch(
            tiled.kernel,
            max(blocks, slots),
            tiles.THREADS,
            *(*arguments.packed, writes(partials), writes(counters), np.uint32(slots)),
            shared_bytes=tiled.shared_bytes,
        )

    def kernel(
        self, heads: HeadFormat, target: CudaTarget, config: WarpPrefillConfig
    ) -> AttentionKernel | None:
        """Returns the prefill kernel with the longest KV tile that fits in shared memory, or None."""
        return tiles.first_that_fits(self._kernels(heads, target, config), target)

    def _kernels(
        self, heads: HeadFormat, target: CudaTarget, config: WarpPrefillConfig
    ) -> Iterator[AttentionKernel]:
        """Yields the prefill kernel at each KV tile length, longest first."""
        warp_rows, most_keys = self.warp_tile(heads, config)
        rows, step = WARPS // config.key_warps * warp_rows, min(warp_rows, self.warp_tile(heads, SMALL)[0])
        most_resident = self.resident_blocks(heads, config)
        if config.key_warps > 1:
            most_keys = config.key_warps * step * (2 if heads.head_dim <= 64 else 1)
        for keys in tiles.halvings(
            most_keys, max(step, tiles.min_tile_keys(heads, target)) * config.key_warps
        ):
            shared = tiles.row_tile_bytes(heads, rows) + tiles.cache_tiles_bytes(heads, keys)
            shared += tiles.dequantizer_bytes(heads, keys)
            shared += _PAGED_BOOKKEEPING_BYTES if heads.cache == KvCache.PAGED else _BOOKKEEPING_BYTES
            kernel = heads.kernel(
                "prefill",
                **heads.score_constants,
                USES_TF32=self.uses_tensor_cores and heads.dtype == dtypes.FLOAT32,
                SPLITS_TF32=self.splits_tf32,
                TILE_KEYS=keys,
                WARP_ROWS=warp_rows,
                KEY_WARPS=config.key_warps,
                FEWEST_TILES_TO_SPLIT=_FEWEST_TILES_TO_SPLIT,
                MERGES_PER_TILE=_MERGES_PER_TILE,
                STATE_ROW_FLOATS=_state_row_floats(heads),
                SHARED_BYTES=shared,
                RESIDENT_BLOCKS=most_resident,
            )
            resident = min(tiles.blocks_per_multiprocessor(shared, target), most_resident)
            yield AttentionKernel(kernel, rows, keys, shared, resident)


def _state_row_floats(heads: HeadFormat) -> int:
    """Returns the floats per query row of a saved online softmax: output, and four lanes' max and sum."""
    return heads.padded_dim + 8


class MmaPrefill(WarpPrefill):
    """Prefill on `mma.sync`: half precision, and float32 if the session allows TF32."""

    name = "mma"

    def declines(self, problem: AttentionProblem, target: CudaTarget) -> str | None:
        heads = problem.heads
        if heads.dtype != dtypes.FLOAT32:
            if not tiles.has_half_mma(heads, target):
                return f"this GPU has no {Feature.BF16_MMA}"
        elif not target.use_tf32:
            return "it would round float32 to TF32, which needs the option use_tf32"
        elif not target.has(Feature.TF32_MMA) or heads.head_dim > 128:
            return f"in float32 it needs {Feature.TF32_MMA}, and heads of up to 128 channels"
        return super().declines(problem, target)

    def warp_tile(self, heads: HeadFormat, config: WarpPrefillConfig) -> tuple[int, int]:
        rows = 16 * (config.warp_steps if heads.head_dim * heads.dtype.itemsize <= 256 else 1)
        is_lean = not heads.adjusts_scores and heads.quantized is None
        has_room = rows * heads.padded_dim <= (4096 if is_lean else 2048)
        return rows, 64 if has_room and not _is_masked_encoder(heads, config) else 32

    def resident_blocks(self, heads: HeadFormat, config: WarpPrefillConfig) -> int:
        return _RESIDENT_BLOCKS + _is_masked_encoder(heads, config)


def _is_masked_encoder(heads: HeadFormat, config: WarpPrefillConfig) -> bool:
    """Whether this is masked attention with small heads and no KV cache, in large thread blocks.

    Those wait for their mask loads. A third resident block hides that better than longer KV tiles.
    """
    is_narrow = heads.dtype in dtypes.HALVES and heads.head_dim <= 64
    return is_narrow and heads.cache == KvCache.NONE and heads.adjusts_scores and config.warp_steps > 1


class SplitTf32Prefill(WarpPrefill):
    """float32 prefill on tensor cores at float32 accuracy, by 3xTF32."""

    name = "split_tf32"
    needs = (Feature.TF32_MMA,)
    splits_tf32 = True

    def declines(self, problem: AttentionProblem, target: CudaTarget) -> str | None:
        if problem.dtype != dtypes.FLOAT32:
            return "it takes float32"
        if problem.heads.head_dim > 192:
            return "a thread has too few registers for heads of more than 192 channels"
        return super().declines(problem, target)

    def is_preferred(self, problem: AttentionProblem, target: CudaTarget) -> bool:
        is_large = problem.tokens > FEW_TOKENS or problem.flop >= _FEWEST_FLOP_TO_SPLIT_TF32
        return is_large and target.has(Feature.FAST_TF32)

    def warp_tile(self, heads: HeadFormat, config: WarpPrefillConfig) -> tuple[int, int]:
        return 16 * (config.warp_steps if heads.head_dim <= 64 else 1), 32


class SimtPrefill(WarpPrefill):
    """Prefill on CUDA cores: float32, and bfloat16 on GPUs without tensor cores for it."""

    name = "simt"
    uses_tensor_cores = False

    def declines(self, problem: AttentionProblem, target: CudaTarget) -> str | None:
        if tiles.has_half_mma(problem.heads, target):
            return "tensor cores take this type"
        return super().declines(problem, target)

    def warp_tile(self, heads: HeadFormat, config: WarpPrefillConfig) -> tuple[int, int]:
        return 8 * (config.warp_steps if heads.head_dim <= 128 else 1), 32
