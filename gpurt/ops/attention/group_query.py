"""GroupQueryAttention: attention over a KV cache, with optional RoPE, QK norm and cache quantization."""

import math
from collections.abc import Sequence

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import INT32, INT64
from gpurt.ops.attention import caches, heads
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import AttentionInputs, AttentionSettings, Tensor

_SCORES, _WEIGHTS = 1, 2  # the modes of qk_output
_MOST_TOKENS = 2**31 - 1


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_sequence_length: Tensor | None = None,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    if seqlens_k is None or total_sequence_length is None:
        raise errors.InvalidGraph("seqlens_k and total_sequence_length are required")
    p.expect(causal in (0, 1), f"causal must be 0 or 1, not {causal}")
    p.expect(local_window_size != 0, "local_window_size counts the token itself, so it cannot be 0")
    p.expect(
        causal or (local_window_size < 0 and query_seqlens is None),
        "a window or query_seqlens needs causal=1",
    )
    p.expect(qk_output in (0, _SCORES, _WEIGHTS), f"qk_output must be 0, 1 or 2, not {qk_output}")
    p.expect(bool(qk_output) == any(used_outputs[3:]), "qk_output and the fourth output go together")
    epsilons = [qk_norm_epsilon if each is None else each for each in (q_norm_epsilon, k_norm_epsilon)]

    query, key, value = heads.split_heads(query, key, value, num_heads, kv_num_heads)
    batch, width, _, head_size = query.shape
    key_scales = caches.checked_scales("k", k_quant_type, k_scale, kv_num_heads, head_size)
    value_scales = caches.checked_scales("v", v_quant_type, v_scale, kv_num_heads, head_size)
    p.expect((key_scales is None) == (value_scales is None), "quantize both caches or neither")
    bits = None if key_scales is None else kv_cache_bit_width
    past_key, past_value, is_transposed = caches.checked_past(past_key, past_value, query, kv_num_heads, bits)
    p.expect_type("total_sequence_length", total_sequence_length, INT32)
    p.expect_shape("total_sequence_length", total_sequence_length, (), (1,))
    (total,) = p.known_dims(total_sequence_length)
    is_first_prompt = query_seqlens is None and total == width
    slides, capacity = sliding_window_cache == 1, past_key.shape[2]
    p.expect(total > 0, f"total_sequence_length is {dims.traced_value(total)}, but must be positive")
    if slides:
        caches.check_sliding(
            capacity, local_window_size, is_borrowed=key is None, outputs_scores=bool(qk_output)
        )
    rows = capacity if slides else caches.present_rows(total, capacity, 0 if key is None else width)

    shortest: Dim = 1
    if query_seqlens is None and not is_first_prompt and width != 1:
        p.expect(
            total > width, f"total_sequence_length is {dims.traced_value(total)}, less than the query's rows"
        )
        p.expect(batch == 1, "a later chunk of several rows needs a batch of 1, or query_seqlens")
        shortest = width
    # Where nothing else depends on the total, any length that fits the cache is let through.
    is_tied_to_total = is_first_prompt or qk_output or query_seqlens is not None or attention_bias is not None
    longest = total if is_tied_to_total else rows
    if slides and not is_tied_to_total:  # for several rows, the total says whether any may be evicted
        longest = _MOST_TOKENS if width == 1 else total

    counts = None
    if query_seqlens is not None:
        p.expect(key is not None, "query_seqlens needs new keys and values, not a borrowed cache")
        counts = _checked_lengths("query_seqlens", query_seqlens, batch)
    cos = sin = positions = None
    if do_rotary == 1:
        cos, sin = heads.checked_rotary_tables(cos_cache, sin_cache, head_size, total)
        if position_ids is None:
            longest = min(longest, cos.shape[0])
        else:
            positions = _rotary_positions(position_ids, query, cos, counts, is_first_prompt)
    if attention_bias is not None:
        shapes = [(entries, count, width, total) for entries in (batch, 1) for count in (num_heads, 1)]
        p.expect_shape("attention_bias", attention_bias, *shapes)
    if head_sink is None and smooth_softmax == 1:
        head_sink = p.literal([0] * num_heads, query.dtype)
    heads.check_vectors(query, head_sink, q_norm_weight, k_norm_weight, epsilons)
    floats = query, key, value, cos, sin, attention_bias, head_sink, q_norm_weight, k_norm_weight
    p.common_type(tensor for tensor in floats if tensor is not None)

    inputs = AttentionInputs(
        query, key, value, past_key, past_value, _checked_lengths("seqlens_k", seqlens_k, batch), counts,
        cos, sin, positions, attention_bias, head_sink, q_norm_weight, k_norm_weight,
        key_scales, value_scales,
    )  # fmt: skip
    settings = AttentionSettings(
        scale=scale or 1 / math.sqrt(head_size),
        softcap=max(softcap, 0.0),
        causal=bool(causal),
        window=max(local_window_size, 0),
        interleaved=rotary_interleaved == 1,
        query_epsilon=epsilons[0],
        key_epsilon=epsilons[1],
        transposed_values=is_transposed,
        slides=slides,
    )
    output, present_key, present_value = p.cached_attention(inputs, settings, rows, shortest, longest)
    output = p.reshape(output, (batch, width, num_heads * head_size))
    outputs = output, present_key, p.swap_axes(present_value) if is_transposed else present_value
    if not qk_output:
        return outputs
    steps = p.UnfusedAttention(inputs, settings, rows, shortest, longest)
    scores, visible = steps.scores(present_key, total)
    qk = p.where(visible, scores, 0) if qk_output == _SCORES else steps.weights(scores, visible)
    return *outputs, p.cast(qk, query.dtype)


def _checked_lengths(name: str, lengths: Tensor, batch: Dim) -> Tensor:
    p.expect_type(name, lengths, INT32)
    p.expect_shape(name, lengths, (batch,), (batch, 1))
    return p.reshape(lengths, (batch,))


def _rotary_positions(
    position_ids: Tensor, query: Tensor, table: Tensor, counts: Tensor | None, is_first_prompt: bool
) -> Tensor:
    """Returns each token's checked row in the rotary tables, as [B, S]."""
    p.expect_type("position_ids", position_ids, INT64)
    p.expect_shape("position_ids", position_ids, query.shape[:2])
    if is_first_prompt and position_ids.size > 0:  # onnxruntime counts on from the first id, for every entry
        position_ids = p.narrow(p.narrow(position_ids, 0, 0, 1), 1, 0, 1) + p.iota(query.shape[1])
    if counts is not None:  # the ids of padding rows may be anything
        is_real = p.iota(query.shape[1]) < p.cast(p.unsqueeze(counts, 1), INT64)
        position_ids = p.where(is_real, position_ids, 0)
    return p.broadcast(p.checked_positions(position_ids, table), query.shape[:2])
