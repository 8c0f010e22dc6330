"""Attention for one new token: one split-KV launch, which also appends to the cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpurt import dims, dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.attention import tiles
from gpurt.backends.cuda.ops.attention.arguments import AttentionArguments
from gpurt.backends.cuda.ops.attention.problem import WARPS, AttentionProblem, HeadFormat, KvCache
from gpurt.backends.cuda.ops.attention.tiles import TiledKernel
from gpurt.backends.cuda.steps import early, writes
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.backends.cuda.variants import Variant
from gpurt.prims import Node

# With this much of the cache on its way to each multiprocessor, latency no longer limits bandwidth.
_BYTES_IN_FLIGHT = 64 * 1024
_STAGES = 2  # tiles of a block. On an H100, more are slower


@dataclass(frozen=True)
class DecodeConfig:
    """How much of the cache is on its way at once."""

    oversubscription: int = 1  # the blocks, over the fewest that saturate memory


class DecodeAttention(Variant[AttentionProblem, DecodeConfig]):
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
        partials = builder.scratch(dtypes.FLOAT32, (blocks, tiled.block_rows, _partial_floats(heads)))
        edges = None
        if heads.cache == KvCache.SLIDING and not all(arguments.params.copies):
            edges = builder.scratch(heads.stored, (tasks, kv_tiles + 1, 2, heads.head_dim))
        x = arguments.operands
        operands = x._replace(
            past_key=early(x.past_key),
            past_value=early(x.past_value),
            last=early(x.last),
            counts=early(x.counts),
        )
        builder.launch(
            tiled.kernel,
            blocks,
            tiles.THREADS,
            *replace(arguments, operands=operands).packed,
            *(writes(partials), writes(builder.counters(tasks)), writes(edges)),
            shared_bytes=tiled.shared_bytes,
            may_spread=True,
        )


def decode_kernel(heads: HeadFormat, target: CudaTarget, group_size: int) -> TiledKernel | None:
    """Its tiles get narrower if shared memory runs out."""
    stages = _STAGES if target.has(Feature.ASYNC_COPY) else 1
    return tiles.first_that_fits(_kernels(heads, target, group_size, stages), target)


def _kernels(heads: HeadFormat, target: CudaTarget, group_size: int, stages: int) -> Iterator[TiledKernel]:
    step = tiles.warp_step(heads, target)
    most_resident = 3 if heads.head_dim <= 64 else 2  # one more would leave a thread too few registers
    for rows in tiles.halvings(min(max(dims.next_power_of_two(group_size), step), WARPS * step), step):
        for keys in tiles.halvings(WARPS * step, tiles.fewest_keys(heads, target)):
            key_warps = min(WARPS * step // rows, keys // step)
            stage, partials = (
                tiles.cache_tiles_bytes(heads, keys),
                key_warps * rows * _partial_floats(heads) * 4,
            )
            shared = tiles.rows_bytes(heads, rows + 2) + tiles.dequantizer_bytes(heads, keys)
            shared += max(stages * stage, partials)
            room = tiles.blocks_that_fit(shared, target)
            resident = min(room, dims.ceil_div(_BYTES_IN_FLIGHT, stage), most_resident)
            kernel = heads.kernel(
                "decode",
                **heads.adjustments,
                USES_TF32=False,  # one token waits for memory, whatever does its arithmetic
                SPLITS_TF32=False,
                TILE_KEYS=keys,
                BLOCK_ROWS=rows,
                WARP_ROWS=step,
                KEY_WARPS=key_warps,
                STAGES=stages,
                SHARED_BYTES=shared,
                RESIDENT_BLOCKS=resident,
            )
            yield TiledKernel(kernel, rows, keys, shared, resident)


def _partial_floats(heads: HeadFormat) -> int:
    """Of one row's result over a part of the keys."""
    return heads.head_dim + 4
