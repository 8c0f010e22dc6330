"""PagedAttention: attention for the packed tokens of many sequences, over a KV cache of fixed-size blocks."""

import math

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.dtypes import FLOAT8_E4M3, INT8, INT32, UINT8
from gpurt.graph.decoding import DOMAIN
from gpurt.ops.attention import caches, heads
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import AttentionSettings, Tensor, attention
from gpurt.prims.attention.block_table import locate_tokens, scan_block_table

_MOST_TOKENS = 2**30 - 1  # of one sequence


@operator("PagedAttention", domain=MICROSOFT)
def paged_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    key_cache: Tensor | None = None,
    value_cache: Tensor | None = None,
    cumulative_sequence_length: Tensor | None = None,
    past_seqlens: Tensor | None = None,
    block_table: Tensor | None = None,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    head_sink: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    attention_metadata: Tensor | None = None,  # bounds on the lengths, which the kernels read for themselves
    k_scale_cache: Tensor | None = None,
    v_scale_cache: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    is_causal: int = 1,
    local_window_size: int = -1,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    rotary_offset: int = 0,
    qk_norm_epsilon: float = 1e-6,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    k_cache_dtype: str = "",
    v_cache_dtype: str = "",
    kv_cache_layout: str = "SEPARATE",
    v_head_size: int = 0,
    qk_rotation: str = "NONE",
    v_rotation: str = "NONE",
) -> tuple[Tensor, ...]:
    unsupported = {
        "slot_mapping": slot_mapping is not None,
        "a latent KV cache": kv_cache_layout != "SEPARATE",
        "rotary_offset": rotary_offset != 0,
        "a window with is_causal=0": not is_causal and local_window_size > 0,
        "per-token cache scales": "PER_TOKEN" in (k_quant_type, v_quant_type),
        "a scale cache": k_scale_cache is not None or v_scale_cache is not None,
        "a Hadamard-rotated cache": (qk_rotation, v_rotation) != ("NONE", "NONE"),
        "a float4e2m1 cache": "float4e2m1" in (k_cache_dtype, v_cache_dtype),
        "keys and values that are stored differently": (k_quant_type == "NONE") != (v_quant_type == "NONE"),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise errors.NotImplemented(f"{feature} is not supported")
    if key_cache is None or value_cache is None:
        raise errors.InvalidGraph("key_cache and value_cache are required")
    if cumulative_sequence_length is None or past_seqlens is None or block_table is None:
        raise errors.InvalidGraph("cumulative_sequence_length, past_seqlens and block_table are required")
    p.expect(local_window_size != 0, "local_window_size counts the token itself, so it cannot be 0")
    for name, packed in (("query", query), ("key", key), ("value", value)):
        if packed is not None:
            p.expect_rank(name, packed, 2)

    # Each token becomes a batch entry of one row.
    key, value = (None if each is None else p.unsqueeze(each, 1) for each in (key, value))
    query, key, value = heads.split_heads(p.unsqueeze(query, 1), key, value, num_heads, kv_num_heads)
    assert key is not None and value is not None
    tokens, _, _, head_size = query.shape
    p.expect(v_head_size in (0, head_size), "v_head_size differs from the head size")
    key_scales = caches.checked_scales("k", k_quant_type, k_scale, kv_num_heads, head_size)
    value_scales = caches.checked_scales("v", v_quant_type, v_scale, kv_num_heads, head_size)
    _check_cache("key_cache", key_cache, k_cache_dtype, key, is_quantized=key_scales is not None)
    _check_cache("value_cache", value_cache, v_cache_dtype, key, is_quantized=value_scales is not None)
    p.common_type([key_cache, value_cache])
    p.expect_shape("value_cache", value_cache, key_cache.shape)
    _check_sequences(cumulative_sequence_length, past_seqlens, tokens)
    p.expect_type("block_table", block_table, INT32)
    p.expect_rank("block_table", block_table, 2)
    p.expect_shape("block_table", block_table, (past_seqlens.size, block_table.shape[1]))
    p.expect(block_table.shape[1] > 0, "block_table has no columns")
    cos, sin = heads.checked_rotary_tables(cos_cache, sin_cache, head_size, 1) if do_rotary else (None, None)
    heads.check_vectors(query, head_sink, q_norm_weight, k_norm_weight, [qk_norm_epsilon])
    floats = query, key, value, cos, sin, head_sink, q_norm_weight, k_norm_weight
    p.common_type(tensor for tensor in floats if tensor is not None)

    sequences = cumulative_sequence_length, past_seqlens, block_table
    blocks_before, mapped_from = scan_block_table(
        *sequences,
        tokens=tokens,
        blocks=key_cache.shape[0],
        block_size=int(key_cache.shape[1]),
        longest=_MOST_TOKENS if cos is None else cos.shape[0],
    )
    inputs = attention.PagedAttentionInputs(
        query, key, value, key_cache, value_cache, *sequences, blocks_before, mapped_from,
        cos, sin, head_sink, q_norm_weight, k_norm_weight, key_scales, value_scales,
    )  # fmt: skip
    settings = AttentionSettings(
        scale=scale or 1 / math.sqrt(head_size),
        softcap=max(softcap, 0.0),
        causal=bool(is_causal),
        window=max(local_window_size, 0),
        interleaved=rotary_interleaved == 1,
        query_epsilon=qk_norm_epsilon,
        key_epsilon=qk_norm_epsilon,
        transposed_values=False,
        slides=False,
    )
    output, present_key, present_value = attention.paged_attention(inputs, settings)
    return p.reshape(output, (tokens, num_heads * head_size)), present_key, present_value


@operator("TokenPositions", domain=DOMAIN)
def token_positions(input_ids: Tensor, cumulative_lengths: Tensor, past_lengths: Tensor) -> Tensor:
    """Returns each packed token's position in its sequence, as [tokens, 1] (see `graph/paging.py`)."""
    _check_sequences(cumulative_lengths, past_lengths, input_ids.size)
    return p.unsqueeze(locate_tokens(cumulative_lengths, past_lengths, input_ids.size)[1], 1)


def _check_cache(name: str, cache: Tensor, declared: str, key: Tensor, *, is_quantized: bool) -> None:
    """Raises unless a cache fits the new keys [tokens, 1, G, H], and holds the `declared` type."""
    p.expect_type(name, cache, (INT8, FLOAT8_E4M3, UINT8) if is_quantized else key.dtype)
    is_int4 = cache.dtype == UINT8
    held = "int4" if is_int4 else cache.dtype.name.replace("_", "")
    p.expect(declared == held or not (declared or is_int4), f"{name} holds {held}, but declares {declared!r}")
    p.expect_rank(name, cache, 4)
    blocks, block_size, _, _ = cache.shape
    p.expect_shape(name, cache, (blocks, block_size, key.shape[2], key.shape[3] // (2 if is_int4 else 1)))
    p.expect(
        blocks > 0 and block_size > 0, f"{name} has shape {dims.show(cache.shape)}, which holds no token"
    )


def _check_sequences(cumulative_lengths: Tensor, past_lengths: Tensor, tokens: dims.Dim) -> None:
    p.expect_type("past_seqlens", past_lengths, INT32)
    p.expect_rank("past_seqlens", past_lengths, 1)
    p.expect_type("cumulative_sequence_length", cumulative_lengths, INT32)
    p.expect_shape("cumulative_sequence_length", cumulative_lengths, (past_lengths.size + 1,))
    p.expect(0 < past_lengths.size <= tokens, "a step needs a sequence, and a new token for each one")
