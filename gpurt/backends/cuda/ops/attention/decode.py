"""Decode attention for one new token: a single split-KV launch that also appends to the KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpurt import dims, dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.attention import tiles
from gpurt.backends.cuda.ops.attention.arguments import AttentionArguments
from gpurt.backends.cuda.ops.attention.problem import WARPS, AttentionProblem, HeadFormat, KvCache
from gpurt.backends.cuda.ops.attention.tiles import AttentionKernel
from gpurt.backends.cuda.steps import Pointer, read_early, writes
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.prims import Node

# With this many bytes of loads in flight per multiprocessor, latency no longer limits bandwidth.
_BYTES_IN_FLIGHT = 64 * 1024
_STAGES = 2  # KV tiles in flight per thread block. On an H100, more are slower


@dataclass(frozen=True)
class DecodeConfig:
    """How many thread blocks the decode kernel launches."""

    oversubscription: int = 1  # times the fewest blocks that saturate memory bandwidth


class DecodeAttention(KernelVariant[AttentionProblem, DecodeConfig]):
    """The split-KV (flash-decoding) variant for one new token."""

    name = "decode"

    def declines(self, problem: AttentionProblem, target: CudaTarget) -> str | None:
        if problem.tokens > 1:
            return "it takes one new token"
        # Only the block that shifts a head's rows may read them, so it has to serve the whole group.
        tiled = decode_kernel(problem.heads, target, problem.group_size)
        if tiled is None or (
            problem.heads.cache == KvCache.SLIDING and problem.group_size > tiled.block_rows
        ):
            return "a block has too little shared memory for these heads"
        return None

    def configs(self, problem: AttentionProblem, target: CudaTarget) -> list[DecodeConfig]:
        return [DecodeConfig(), DecodeConfig(oversubscription=2)]

    def emit(self, problem: AttentionProblem, config: DecodeConfig, builder: StepBuilder, node: Node) -> None:
        heads, arguments = problem.heads, AttentionArguments.of(builder, node)
        tiled = decode_kernel(heads, builder.target, problem.group_size)
        assert tiled is not None
        tasks = arguments.kv_heads * dims.ceil_div(problem.group_size, tiled.block_rows)
        # The kernel shares these blocks out among the tasks that a run really has.
        in_flight = _STAGES * tiles.cache_tiles_bytes(heads, tiled.tile_keys)
        saturating = min(dims.ceil_div(_BYTES_IN_FLIGHT, in_flight), tiled.resident_blocks)
        wave = builder.target.multiprocessors * saturating * config.oversubscription
        kv_tiles = arguments.kv_tiles(tiled.tile_keys)
        blocks = min(max(wave, tasks), tasks * kv_tiles)
        if (paging := arguments.paging) is not None:
            # Every sequence has a block per task. One wave of them is spare, for whichever are long.
            batch = dims.upper_bound(arguments.operands.batch)
            entry_tasks = tasks // batch
            spare = max(min(wave // entry_tasks, batch * kv_tiles) - 1, 0)
            blocks = entry_tasks * (batch + spare)
            arrays = {name: each for name, each in paging._asdict().items() if isinstance(each, Pointer)}
            early = {name: read_early(pointer) for name, pointer in arrays.items()}
            arguments = arguments.with_paging(**early, most_tokens=1, spare_slots=spare)
        partials = builder.scratch(dtypes.FLOAT32, (blocks, tiled.block_rows, _partial_row_floats(heads)))
        boundary_rows = None
        if heads.cache == KvCache.SLIDING and not all(arguments.params.copies):
            boundary_rows = builder.scratch(heads.cache_dtype, (tasks, kv_tiles + 1, 2, heads.head_dim))
        x = arguments.operands
        operands = x._replace(
            past_key=read_early(x.past_key),
            past_value=read_early(x.past_value),
            last=read_early(x.last),
            counts=read_early(x.counts),
        )
        builder.launch(
            tiled.kernel,
            blocks,
            tiles.THREADS,
            *replace(arguments, operands=operands).packed,
            *(writes(partials), writes(builder.counters(tasks)), writes(boundary_rows)),
            shared_bytes=tiled.shared_bytes,
            may_spread=True,
        )


def decode_kernel(heads: HeadFormat, target: CudaTarget, group_size: int) -> AttentionKernel | None:
    """Returns the decode kernel with the largest tiles that fit in shared memory, or None."""
    stages = _STAGES if target.has(Feature.ASYNC_COPY) else 1
    return tiles.first_that_fits(_decode_kernels(heads, target, group_size, stages), target)


def _decode_kernels(
    heads: HeadFormat, target: CudaTarget, group_size: int, stages: int
) -> Iterator[AttentionKernel]:
    """Yields the decode kernel at each tile size, largest first."""
    step = tiles.warp_gemm_step(heads, target)
    most_resident = 3 if heads.head_dim <= 64 else 2  # one more would leave a thread too few registers
    for rows in tiles.halvings(min(max(dims.next_power_of_two(group_size), step), WARPS * step), step):
        for keys in tiles.halvings(WARPS * step, tiles.min_tile_keys(heads, target)):
            key_warps = min(WARPS * step // rows, keys // step)
            stage = tiles.cache_tiles_bytes(heads, keys)
            partials = key_warps * rows * _partial_row_floats(heads) * 4
            shared = tiles.row_tile_bytes(heads, rows + 2) + tiles.dequantizer_bytes(heads, keys)
            shared += max(stages * stage, partials)
            room = tiles.blocks_per_multiprocessor(shared, target)
            resident = min(room, dims.ceil_div(_BYTES_IN_FLIGHT, stage), most_resident)
            kernel = heads.kernel(
                "decode",
                **heads.score_constants,
                USES_TF32=False,  # decode is memory-bound, even on CUDA cores
                SPLITS_TF32=False,
                TILE_KEYS=keys,
                BLOCK_ROWS=rows,
                WARP_ROWS=step,
                KEY_WARPS=key_warps,
                STAGES=stages,
                PARTIAL_ROW_FLOATS=_partial_row_floats(heads),
                SHARED_BYTES=shared,
                RESIDENT_BLOCKS=resident,
            )
            yield AttentionKernel(kernel, rows, keys, shared, resident)


def _partial_row_floats(heads: HeadFormat) -> int:
    """Returns the floats in one query row's split-KV result: its output, row max, row sum and padding."""
    return heads.head_dim + 4
