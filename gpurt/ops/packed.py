"""onnxruntime's packing mode, in which a batch is a matrix of its tokens, with no padding.

`token_offset` is [batch, length]. Read in C order, it gives each token's index in the padded batch, and then
the indices of the padding. Attention pads the batch again, so only the layers between save work.
"""

import math
from collections.abc import Sequence

from gpurt import errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import INT32, INT64
from gpurt.ops.attention.multi_head import multi_head_attention, projected_attention
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.scatter import scatter_rows


@operator("RemovePadding", domain=MICROSOFT)
def remove_padding(x: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Packs a padded batch. Returns the tokens, `token_offset`, the cumulative lengths and the longest."""
    p.expect_rank("the input", x, 3)
    batch, length, _ = x.shape
    p.expect_type("sequence_token_count", counts, INT32)
    p.expect_shape("sequence_token_count", counts, (batch,))
    counts = p.require(counts, (counts >= 0) & (counts <= length), "a token count does not fit the input")
    sums = p.concat([p.full((1,), 0, INT32), p.running_sum(counts)], 0)
    total = p.narrow(sums, 0, batch, 1)
    (tokens,) = p.known_dims(total)

    before, kept, total = (
        p.cast(p.unsqueeze(each, 1), INT64) for each in (p.narrow(sums, 0, 0, batch), counts, total)
    )
    row, column = p.iota(batch, 0, 2), p.iota(length, 1, 2)
    indices = row * length + column
    ranks = p.where(column < kept, before + column, total + indices - before - kept)
    flat = p.reshape(p.cast(indices, INT32), (batch * length,))
    offsets = p.reshape(
        scatter_rows(flat, p.reshape(ranks, flat.shape), flat, distinct=True), (batch, length)
    )
    return _pack_tokens(x, offsets, tokens), offsets, sums, p.reduce("max", counts, [0])


@operator("RestorePadding", domain=MICROSOFT)
def restore_padding(x: Tensor, token_offset: Tensor) -> Tensor:
    """Scatters packed tokens back into a batch that is padded with zeros."""
    p.expect(x.rank >= 2, "the packed tokens need two axes or more")
    indices = _token_indices(token_offset, x.shape[0])
    padded = scatter_rows(p.full((token_offset.size, *x.shape[1:]), 0, x.dtype), indices, x)
    return p.reshape(padded, (*token_offset.shape, *x.shape[1:]))


@operator("PackedAttention", domain=MICROSOFT)
def packed_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    token_offset: Tensor,
    cumulative_sequence_length: Tensor,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
) -> Tensor:
    output, *_ = projected_attention(
        *(restore_padding(x, token_offset), weights, bias),
        mask_index=_lengths_from_cumulative(cumulative_sequence_length, token_offset),
        attention_bias=attention_bias,
        num_heads=num_heads,
        qkv_hidden_sizes=qkv_hidden_sizes,
        scale=scale,
        mask_filter_value=-math.inf,
        used_outputs=[True],
    )
    return _pack_tokens(output, token_offset, x.shape[0])


@operator("PackedMultiHeadAttention", domain=MICROSOFT)
def packed_multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    token_offset: Tensor | None = None,
    cumulative_sequence_length: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,  # there is no mask
) -> Tensor:
    if token_offset is None or cumulative_sequence_length is None:
        raise errors.InvalidGraph("token_offset and cumulative_sequence_length are required")
    key, value = (None if each is None else restore_padding(each, token_offset) for each in (key, value))
    output, *_ = multi_head_attention(
        *(restore_padding(query, token_offset), key, value, bias),
        key_padding_mask=_lengths_from_cumulative(cumulative_sequence_length, token_offset),
        attention_bias=attention_bias,
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=-math.inf,
        used_outputs=[True],
    )
    return _pack_tokens(output, token_offset, query.shape[0])


def _token_indices(token_offset: Tensor, tokens: Dim) -> Tensor:
    """Returns each packed token's checked index in the flattened padded batch."""
    p.expect_type("token_offset", token_offset, INT32)
    p.expect_rank("token_offset", token_offset, 2)
    p.expect(tokens <= token_offset.size, "there are more tokens than token_offset has places")
    indices = p.cast(p.narrow(p.reshape(token_offset, (token_offset.size,)), 0, 0, tokens), INT64)
    return p.require(
        indices, (indices >= 0) & (indices < token_offset.size), "a token's offset is out of range"
    )


def _pack_tokens(x: Tensor, token_offset: Tensor, tokens: Dim) -> Tensor:
    return p.gather(p.reshape(x, (token_offset.size, x.shape[2])), _token_indices(token_offset, tokens))


def _lengths_from_cumulative(sums: Tensor, token_offset: Tensor) -> Tensor:
    batch = token_offset.shape[0]
    p.expect_shape("cumulative_sequence_length", sums, (batch + 1,))
    return p.narrow(sums, 0, 1, batch) - p.narrow(sums, 0, 0, batch)
