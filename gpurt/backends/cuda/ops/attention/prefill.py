"""The base of the prefill variants, and the KV cache append that runs before their attention kernel."""

import abc
from dataclasses import replace

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.attention import tiles
from gpurt.backends.cuda.ops.attention.arguments import ABSENT_TENSOR, AttentionArguments
from gpurt.backends.cuda.ops.attention.problem import AttentionProblem, HeadFormat, KvCache
from gpurt.backends.cuda.ops.attention.tiles import AttentionKernel
from gpurt.backends.cuda.steps import reads, writes
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import ConfigT, KernelVariant
from gpurt.prims import Node


class PrefillVariant(KernelVariant[AttentionProblem, ConfigT]):
    """Attention for several new tokens: appends them to the KV cache, then runs the subclass's kernel."""

    @abc.abstractmethod
    def emit_attention(
        self, problem: AttentionProblem, config: ConfigT, builder: StepBuilder, arguments: AttentionArguments
    ) -> None:
        """Launches the attention kernel on a KV cache that already holds the new tokens."""

    def emit(self, problem: AttentionProblem, config: ConfigT, builder: StepBuilder, node: Node) -> None:
        heads, arguments = problem.heads, AttentionArguments.of(builder, node)
        x = arguments.operands
        if not problem.is_staged:
            if any(arguments.params.copies):
                _emit_append(builder, heads, arguments, x.rows, is_aligned=True)
            elif heads.cache != KvCache.NONE and x.key is not ABSENT_TENSOR:
                _emit_append(builder, heads, arguments, x.width, is_aligned=False)
            self.emit_attention(problem, config, builder, arguments)
            return

        # The first queries may see rows that the last ones evict, so attend to a longer scratch cache.
        present = node.outputs[1]
        batch, kv_heads, _, channels = present.shape
        rows = dims.round_up(dims.upper_bound(x.rows + x.width), 16)  # which aligns the lines of BNHS
        key, value = (builder.scratch(present.dtype, (batch, kv_heads, rows, channels)) for _ in range(2))
        params = replace(arguments.params, copies=(True, True))
        staged = x._replace(present_key=writes(key), present_value=writes(value), rows=rows)
        _emit_append(builder, heads, AttentionArguments(staged, params), rows, is_aligned=True)
        self.emit_attention(problem, config, builder, AttentionArguments(staged, params))
        kept = x._replace(key=ABSENT_TENSOR, past_key=reads(key), past_value=reads(value), past_rows=rows)
        _emit_append(builder, heads, AttentionArguments(kept, params), x.rows, is_aligned=False)


def append_kernel(heads: HeadFormat, target: CudaTarget) -> AttentionKernel:
    """Returns the KV cache append kernel, with the largest tile that fits in shared memory."""
    kernels = (
        AttentionKernel(heads.kernel("append", TILE_KEYS=keys, SHARED_BYTES=shared), 0, keys, shared)
        for keys in tiles.halvings(32, tiles.min_tile_keys(heads, target))
        for shared in [tiles.cache_tiles_bytes(heads, keys)]
    )
    tiled = tiles.first_that_fits(kernels, target)
    assert tiled is not None  # the attention kernels need more
    return tiled


def _emit_append(
    builder: StepBuilder,
    heads: HeadFormat,
    arguments: AttentionArguments,
    rows: dims.Dim,
    *,
    is_aligned: bool,
) -> None:
    """Launches the kernel that writes `rows` rows of the present KV cache, from a tile edge if aligned."""
    tiled = append_kernel(heads, builder.target)
    covered_rows = dims.upper_bound(rows) + (0 if is_aligned else tiled.tile_keys - 1)
    blocks = arguments.kv_heads * dims.ceil_div(covered_rows, tiled.tile_keys)
    if arguments.paging:
        blocks = arguments.ragged_blocks(1, tiled.tile_keys)
    builder.launch(tiled.kernel, blocks, tiles.THREADS, *arguments.packed, shared_bytes=tiled.shared_bytes)
