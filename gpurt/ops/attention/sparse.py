"""SparseAttention, the block-sparse attention of Phi-3-small: GroupQueryAttention with its layout as a bias.

The masked blocks are therefore computed too, and a call costs as much as dense attention.
"""

import math

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import INT32, INT64, DType
from gpurt.ops.attention.group_query import group_query_attention
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.ops.varlen import segment_indices
from gpurt.prims import Tensor
from gpurt.prims.scatter import scatter_rows


@operator("SparseAttention", domain=MICROSOFT)
def sparse_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    block_row_indices: Tensor | None = None,
    block_col_indices: Tensor | None = None,
    total_sequence_length: Tensor | None = None,
    key_total_sequence_lengths: Tensor | None = None,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Tensor, ...]:
    if past_key is None or block_row_indices is None or block_col_indices is None:
        raise errors.InvalidGraph("past_key, block_row_indices and block_col_indices are required")
    if total_sequence_length is None or key_total_sequence_lengths is None:
        raise errors.InvalidGraph("total_sequence_length and key_total_sequence_lengths are required")
    p.expect(sparse_block_size > 0, f"sparse_block_size must be positive, not {sparse_block_size}")
    p.expect_rank("query", query, 3)
    p.expect_rank("past_key", past_key, 4)
    batch, width, _ = query.shape
    block_bias = _block_bias_from_csr(block_row_indices, block_col_indices, query.dtype)
    layouts, blocks, _ = block_bias.shape
    p.expect(num_heads > 0 and num_heads % layouts == 0, f"the layouts do not divide {num_heads} heads")

    p.expect_shape("total_sequence_length", total_sequence_length, (), (1,))
    (total,) = p.known_dims(total_sequence_length)
    p.expect(
        width <= total <= past_key.shape[2] and total <= blocks * sparse_block_size,
        f"total_sequence_length is {dims.traced_value(total)}, which does not fit the query, cache or layout",
    )
    lengths = _checked_key_lengths(key_total_sequence_lengths, batch, total)
    counts = p.minimum(lengths, width)
    positions = p.cast(p.unsqueeze(lengths - counts, 1), INT64) + p.iota(width)
    rows = p.gather(block_bias, positions / sparse_block_size, 1)
    bias = p.swap_axes(p.gather(rows, p.iota(total) / sparse_block_size, 3), 0, 1)
    if layouts != 1:  # the heads take the layouts in turn
        bias = p.broadcast(p.unsqueeze(bias, 1), (batch, num_heads // layouts, layouts, width, total))
        bias = p.reshape(bias, (batch, num_heads, width, total))
    return group_query_attention(
        *(query, key, value, past_key, past_value, lengths - 1, total_sequence_length, cos_cache, sin_cache),
        attention_bias=bias,
        query_seqlens=None if width == 1 else counts,
        num_heads=num_heads,
        kv_num_heads=kv_num_heads,
        scale=scale,
        do_rotary=do_rotary,
        rotary_interleaved=rotary_interleaved,
        used_outputs=[True] * 3,
    )


def _checked_key_lengths(lengths: Tensor, batch: Dim, total: Dim) -> Tensor:
    name = "key_total_sequence_lengths"
    p.expect_type(name, lengths, INT32)
    p.expect_shape(name, lengths, (batch,))
    fits = (lengths > 0) & (lengths <= total)
    return p.maximum(p.require(lengths, fits, f"{name} must be from 1 to total_sequence_length"), 1)


def _block_bias_from_csr(row_indices: Tensor, col_indices: Tensor, dtype: DType) -> Tensor:
    """Expands block masks in CSR format to [layouts, blocks, blocks]: 0 where visible, and else -inf."""
    for name, indices in (("block_row_indices", row_indices), ("block_col_indices", col_indices)):
        p.expect_type(name, indices, INT32)
        p.expect_rank(name, indices, 2)
    layouts, blocks, entries = row_indices.shape[0], row_indices.shape[1] - 1, col_indices.shape[1]
    p.expect(layouts > 0 and blocks > 0, f"block_row_indices has shape {dims.show(row_indices.shape)}")
    p.expect_shape("block_col_indices", col_indices, (layouts, entries))

    starts, ends = (p.cast(p.narrow(row_indices, 1, at, blocks), INT64) for at in (0, 1))
    fits = ((p.iota(blocks) > 0) | p.equal(starts, 0)) & (starts <= ends) & (ends <= entries)
    starts = p.require(starts, fits, "block_row_indices must rise from 0, and stay within block_col_indices")
    starts = p.reshape(starts + p.iota(layouts, 0, 2) * entries, (layouts * blocks,))
    rows = p.reshape(segment_indices(starts, layouts * entries), col_indices.shape)

    columns, is_padding = p.cast(col_indices, INT64), p.iota(entries) >= p.narrow(ends, 1, blocks - 1, 1)
    fits = is_padding | ((columns >= 0) & (columns < blocks))
    columns = p.require(columns, fits, "block_col_indices names a block outside the layout")
    visible = p.where(is_padding, -1, rows * blocks + columns)
    masked = p.full((layouts, blocks, blocks), -math.inf, dtype)
    return scatter_rows(masked, visible, p.full(visible.shape, 0, dtype), leading=3)
