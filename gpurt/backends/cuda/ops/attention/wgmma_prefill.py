"""FlashAttention-3 prefill on Hopper's wgmma: one persistent, warp-specialised launch."""

from dataclasses import dataclass, replace

from gpurt import dims, dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.attention import tiles
from gpurt.backends.cuda.ops.attention.arguments import AttentionArguments
from gpurt.backends.cuda.ops.attention.prefill import PrefillVariant
from gpurt.backends.cuda.ops.attention.problem import FEW_TOKENS, AttentionProblem, HeadFormat
from gpurt.backends.cuda.ops.attention.tiles import AttentionKernel
from gpurt.backends.cuda.ops.attention.warp_prefill import MEDIUM, MmaPrefill
from gpurt.backends.cuda.steps import writes
from gpurt.backends.cuda.target import CudaTarget, Feature

_CONSUMER_ROWS = 64  # query rows per consumer warpgroup
_PANEL_CHANNELS = 64  # as wide as the swizzle
_SPARE_BYTES = 2048  # for barriers and tasks, and for aligning to the swizzle period


@dataclass(frozen=True)
class WgmmaPrefillConfig:
    consumers: int = 2  # warpgroups
    tile_keys: int = 128
    stages: int = 2
    ping_pong: bool = True


class WgmmaPrefill(PrefillVariant[WgmmaPrefillConfig]):
    name = "wgmma"
    needs = (Feature.WGMMA,)

    def declines(self, problem: AttentionProblem, target: CudaTarget) -> str | None:
        heads = problem.heads
        if heads.dtype not in dtypes.HALVES:
            return "it takes float16 and bfloat16"
        if heads.quantized is not None:
            return "wgmma would need a quantized cache expanded in shared memory first"
        if not 32 < heads.head_dim <= 128:
            return "it takes heads of 40 to 128 channels"
        if problem.tokens == 1:
            return "it is for several new tokens"
        return None

    def is_preferred(self, problem: AttentionProblem, target: CudaTarget) -> bool:
        """Whether the problem is large: this kernel has no split-KV, and starts slower than `mma.sync`."""
        fills_device = problem.query_rows >= _CONSUMER_ROWS * target.multiprocessors // 2
        fills_blocks = problem.tokens * problem.group_size >= 2 * _CONSUMER_ROWS
        return problem.tokens > FEW_TOKENS or (fills_device and fills_blocks and problem.keys >= 128)

    def configs(self, problem: AttentionProblem, target: CudaTarget) -> list[WgmmaPrefillConfig]:
        heads, device_rows = problem.heads, _CONSUMER_ROWS * target.multiprocessors
        is_narrow = heads.head_dim <= _PANEL_CHANNELS
        short_tiles = WgmmaPrefillConfig(tile_keys=64, stages=4)
        is_heavy = heads.has_softcap or (heads.has_bias and heads.transposed_values)
        is_short_of_registers = is_heavy and not is_narrow
        usual = short_tiles if is_short_of_registers else WgmmaPrefillConfig(stages=3 if is_narrow else 2)
        single = replace(usual, consumers=1, ping_pong=False)
        configs = [usual, replace(usual, ping_pong=False), short_tiles, single]
        if is_narrow and not (heads.adjusts_scores or heads.transposed_values):
            # Narrow heads wait for the exponentials, of which a third warpgroup keeps more in flight.
            is_long = problem.tokens * problem.group_size >= 2048 and problem.query_rows >= 6 * device_rows
            configs.insert(0 if is_long else 1, replace(usual, consumers=3))
        if problem.query_rows <= device_rows:  # the smallest blocks all run at once
            configs.insert(0, single)
        return list(dict.fromkeys(configs))

    def emit_attention(
        self,
        problem: AttentionProblem,
        config: WgmmaPrefillConfig,
        builder: StepBuilder,
        arguments: AttentionArguments,
    ) -> None:
        if arguments.paging and problem.batch > 1:
            arguments = _emit_short_sequences(problem, builder, arguments)
        tiled = wgmma_kernel(problem.heads, config)
        builder.launch(
            tiled.kernel,
            min(arguments.row_tiles(tiled.block_rows), builder.target.multiprocessors),
            (1 + config.consumers) * tiles.THREADS,
            *arguments.packed,
            writes(builder.counters(1)),
            builder.check("a kernel timed out waiting for its pipeline"),
            shared_bytes=tiled.shared_bytes,
        )


def _emit_short_sequences(
    problem: AttentionProblem, builder: StepBuilder, arguments: AttentionArguments
) -> AttentionArguments:
    """Launches `mma.sync` for the packed sequences that fit one tile, and returns the arguments for the rest.

    Such a sequence is bound by memory, and if its past is long it needs split-KV, which wgmma's kernel lacks.
    """
    tiled = MmaPrefill().kernel(problem.heads, builder.target, MEDIUM)
    assert tiled is not None
    most_tokens = tiled.block_rows // problem.group_size
    MmaPrefill().emit_attention(problem, MEDIUM, builder, arguments.with_paging(most_tokens=most_tokens))
    return arguments.with_paging(fewest_tokens=most_tokens + 1)


def wgmma_kernel(heads: HeadFormat, config: WgmmaPrefillConfig) -> AttentionKernel:
    """Returns the wgmma prefill kernel for these heads and this config."""
    channels, rows = dims.round_up(heads.head_dim, _PANEL_CHANNELS), config.consumers * _CONSUMER_ROWS
    stage_rows = 2 * config.tile_keys + 8 * heads.transposed_values  # a line of BNHS has a spare chunk
    shared = (2 * rows + config.stages * stage_rows) * channels * heads.dtype.itemsize + _SPARE_BYTES
    kernel = heads.kernel(
        "prefill_wgmma",
        **heads.score_constants | {"MAY_HAVE_BIAS": heads.has_bias, "MAY_HAVE_SOFTCAP": heads.has_softcap},
        PADDED_DIM=channels,
        WARPGROUP_ROWS=_CONSUMER_ROWS,
        TILE_KEYS=config.tile_keys,
        CONSUMERS=config.consumers,
        STAGES=config.stages,
        PING_PONG=config.ping_pong,
        SHARED_BYTES=shared,
    )
    return AttentionKernel(kernel, rows, config.tile_keys, shared)
