"""Paged attention in simpler primitives, for the heads and block sizes that the fused kernels decline.

It scatters the new tokens into the cache, gathers each sequence's blocks, and attends to that padded batch.
"""

from typing import Any

from gpurt.dtypes import FLOAT32, INT32, INT64
from gpurt.prims.attention.block_table import BAD_BLOCK, locate_tokens
from gpurt.prims.attention.decomposition import UnfusedAttention
from gpurt.prims.attention.definition import AttentionInputs, AttentionSettings, PagedAttentionInputs
from gpurt.prims.attention.kv_quantization import quantize_kv
from gpurt.prims.generic import gather, gather_at, iota, reduce
from gpurt.prims.normalization import normalize
from gpurt.prims.pointwise import cast, clip, equal, maximum, require, where, widen
from gpurt.prims.rotary import look_up_angles, rotate
from gpurt.prims.scatter import scatter_rows
from gpurt.prims.tensor import Tensor
from gpurt.prims.views import narrow, reshape, swap_axes, unsqueeze


def decompose_paged_attention(*operands: Any, settings: AttentionSettings) -> tuple[Tensor, Tensor, Tensor]:
    x: PagedAttentionInputs[Tensor] = PagedAttentionInputs(*operands)
    tokens, (batch, table_width) = x.query.shape[0], x.block_table.shape
    blocks, block_size, groups, stored_size = x.past_key.shape
    capacity, width = table_width * block_size, tokens - batch + 1
    past, bounds = cast(x.past_lengths, INT64), cast(x.cumulative_lengths, INT64)
    starts = narrow(bounds, 0, 0, batch)
    counts = narrow(bounds, 0, 1, batch) - starts
    first_visible = maximum(past + 1 - settings.window, 0) if settings.window else past * 0
    mapped_from, table = cast(x.mapped_from, INT64), cast(x.block_table, INT64)
    is_mapped = mapped_from <= first_visible
    culprit = gather_at(table, [iota(batch), clip(mapped_from / block_size - 1, 0, table_width - 1)])
    counts = counts + 0 * require(culprit, is_mapped, BAD_BLOCK)
    are_all_mapped = equal(reduce("min", cast(is_mapped, INT64), [0]), 1)

    # Indices are clipped because, after a failed check, a GPU goes on to the end of the run.
    table = clip(table, 0, blocks - 1)
    sequences, positions = locate_tokens(x.cumulative_lengths, x.past_lengths, tokens)
    positions = clip(positions, 0, capacity - 1)
    block = positions / block_size
    slots = gather_at(table, [sequences, block]) * block_size + (positions - block * block_size)
    slots = where(are_all_mapped, slots, -1)

    def update(cache: Tensor, new: Tensor, scales: Tensor | None) -> Tensor:
        stored = quantize_kv(swap_axes(new, 1, 2), scales, cache.dtype)
        return scatter_rows(cache, slots, reshape(stored, (tokens, groups, stored_size)), leading=2)

    def unpaged(cache: Tensor) -> Tensor:
        rows = swap_axes(reshape(gather(cache, table), (batch, capacity, groups, stored_size)), 1, 2)
        first, end = (reshape(each, (batch, 1, 1, 1)) for each in (first_visible, past + counts))
        return where((iota(capacity, 2, 4) >= first) & (iota(capacity, 2, 4) < end), rows, 0)

    keys = update(x.past_key, _normalized_and_rotated_keys(x, positions, settings), x.key_scales)
    values = update(x.past_value, x.value, x.value_scales)
    padded = clip(unsqueeze(starts, 1) + iota(width), 0, tokens - 1)
    query = gather(reshape(x.query, (tokens, *x.query.shape[2:])), padded)
    last = cast(past + counts - 1, INT32)
    inputs = AttentionInputs(
        query, None, None, unpaged(keys), unpaged(values), last, cast(counts, INT32),
        x.cos, x.sin, None, None, x.sinks, x.query_weight, None, x.key_scales, x.value_scales,
    )  # fmt: skip
    steps = UnfusedAttention(inputs, settings, capacity + width, 1, capacity)
    output = steps.weighted_values(steps.weights(*steps.scores(inputs.past_key, capacity)), inputs.past_value)
    rows = clip(iota(tokens) - gather(starts, sequences), 0, width - 1)
    return unsqueeze(gather_at(output, [sequences, rows]), 1), keys, values


def _normalized_and_rotated_keys(
    x: PagedAttentionInputs[Tensor], positions: Tensor, settings: AttentionSettings
) -> Tensor:
    keys = widen(x.key)
    if x.key_weight is not None:
        keys = normalize(keys, x.key_weight, None, epsilon=settings.key_epsilon, center=False, dtype=FLOAT32)
    if x.cos is not None and x.sin is not None:
        cos, sin = look_up_angles(x.cos, x.sin, reshape(positions, (positions.size, 1, 1)))
        keys = rotate(keys, cos, sin, interleaved=settings.interleaved)
    return cast(keys, x.key.dtype)
