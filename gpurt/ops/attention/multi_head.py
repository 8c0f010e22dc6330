"""onnxruntime's MultiHeadAttention, and its Attention, which also projects the input."""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32, INT32, INT64
from gpurt.ops.attention.dense import append_to_past, default_scale, join_heads, split_heads
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.attention.dense import DenseAttention, DenseAttentionSettings
from gpurt.prims.scatter import scatter_rows

_LOWEST = float(np.finfo(np.float32).min)
_ROTARY_BASE = 10000.0


@dataclass(frozen=True)
class MultiHeadMasking:
    """The mask, bias and scale of onnxruntime's attention. A masked key gets `filter_value`, not -inf."""

    mask: Tensor | None
    attention_bias: Tensor | None
    filter_value: float
    unidirectional: int
    scale: float

    def to_attention(self, query: Tensor, key: Tensor, value: Tensor, past_length: Dim) -> DenseAttention:
        """Builds the dense attention call that applies this masking to these heads."""
        (batch, width, heads, size), total, dtype = query.shape, key.shape[1], query.dtype
        p.expect_type("the query", query, dtypes.FLOATS)
        lowest = float(ml_dtypes.finfo(dtype).min)
        bias = None
        if self.mask is not None:
            penalty = self.filter_value if np.isinf(self.filter_value) else max(self.filter_value, lowest)
            bias = p.where(_visible_keys(self.mask, batch, width, total), p.scalar(0, dtype), penalty)

        is_causal = self.unidirectional == 1 and width > 1
        # onnxruntime gives later keys the lowest float, in every row but the last. That differs from hiding
        # them only if the last row has later keys, or if a row's own keys can all be as low.
        if is_causal and (
            total != past_length + width or (bias is not None and self.filter_value == _LOWEST)
        ):
            row = p.iota(width, 2, 4)
            is_later = (p.iota(total, 3, 4) > row + past_length) & (row < width - 1)
            bias, is_causal = p.where(is_later, lowest, p.scalar(0, dtype) if bias is None else bias), False

        if self.attention_bias is not None:
            shapes = [(entries, each, width, total) for entries in (batch, 1) for each in (heads, 1)]
            p.expect_shape("attention_bias", self.attention_bias, *shapes)
            p.common_type([query, self.attention_bias])
            bias = self.attention_bias if bias is None else bias + self.attention_bias
        scoring = DenseAttentionSettings(self.scale or default_scale(size), ahead=0 if is_causal else None)
        return DenseAttention(query, key, value, bias, None, scoring, past_length)


def _visible_keys(mask: Tensor, batch: Dim, width: Dim, total: Dim) -> Tensor:
    """Returns which keys a mask of any form leaves visible, as bool [B or 1, 1, S or 1, T]."""
    p.expect_type("the mask", mask, INT32)
    p.expect_rank("the mask", mask, 1, 2, 3, 4)
    if mask.rank == 1:
        # Ends; ends and then starts; or ends and then the running sums that packed kernels want.
        p.expect_shape("the mask", mask, (batch,), (2 * batch,), (3 * batch + 2,))

        def part(index: int) -> Tensor:
            return p.reshape(p.cast(p.narrow(mask, 0, index * batch, batch), INT64), (batch, 1, 1, 1))

        column = p.iota(total, 3, 4)
        return (column < part(0)) & (column >= part(1)) if mask.size == 2 * batch else column < part(0)
    if mask.rank == 2:
        p.expect_shape("the mask", mask, (batch, total), (batch, 1), (1, 1))
        entries, columns = mask.shape
        return p.broadcast(p.reshape(mask, (entries, 1, 1, columns)) > 0, (entries, 1, 1, total))
    if mask.rank == 3:
        p.expect_shape("the mask", mask, (batch, width, total))
        return p.unsqueeze(mask, 1) > 0
    longest = mask.shape[3]
    p.expect_shape("the mask", mask, (batch, 1, longest, longest))
    p.expect(width <= total <= longest, f"the mask {dims.show(mask.shape)} is too short for the keys")
    return p.narrow(p.narrow(mask, 2, total - width, width), 3, 0, total) > 0


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    p.expect((past_key is None) == (past_value is None), "give both past_key and past_value, or neither")
    query, key, value = _biased_heads(query, key, value, bias, num_heads)
    new_rows = key.shape[1]
    present_key, key = _extend_cache("past_key", past_key, key, past_sequence_length)
    present_value, value = _extend_cache("past_value", past_value, value, past_sequence_length)
    past_length = key.shape[1] - new_rows
    if cache_indirection is not None:
        key, value = _follow_beams([present_key, present_value], cache_indirection, past_length, key.shape[1])
    masking = MultiHeadMasking(key_padding_mask, attention_bias, mask_filter_value, unidirectional, scale)
    call = masking.to_attention(query, key, value, past_length)
    outputs = join_heads(call.output()), present_key, present_value
    if not any(used_outputs[3:]):
        return outputs
    lowest = float(ml_dtypes.finfo(query.dtype).min)
    return *outputs, p.cast(p.maximum(call.masked_scores(), lowest), query.dtype)


def _biased_heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, bias: Tensor | None, heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns query, key and value as [B, rows, heads, size] with their bias, from any of the packings."""
    biased = 3
    if key is None:
        p.expect(value is None, "a value needs a key")
        parts = _unpack_heads("a packed query", query, heads, 3)
    elif value is None:
        parts = [split_heads("query", query, heads), *_unpack_heads("a packed key", key, heads, 2)]
    elif key.rank == 4:  # an earlier run's present, which has had its bias
        p.expect_rank("value", value, 4)
        p.expect(key.shape[1] == heads, f"key {dims.show(key.shape)} does not have {heads} heads")
        parts = [split_heads("query", query, heads), p.swap_axes(key, 1, 2), p.swap_axes(value, 1, 2)]
        biased = 1
    else:
        parts = [split_heads(*named, heads) for named in (("query", query), ("key", key), ("value", value))]
    if bias is not None:
        sizes = [part.shape[2] * part.shape[3] for part in parts]
        p.expect_shape("bias", bias, (sum(sizes),))
        for index, part in enumerate(parts[:biased]):
            parts[index] = part + p.reshape(
                p.narrow(bias, 0, sum(sizes[:index]), sizes[index]), part.shape[2:]
            )
    return parts[0], parts[1], parts[2]


def _unpack_heads(name: str, packed: Tensor, heads: int, count: int) -> list[Tensor]:
    """Splits [B, S, heads, count, size] into `count` tensors of [B, S, heads, size]."""
    p.expect_rank(name, packed, 5)
    batch, width, _, _, size = packed.shape
    p.expect_shape(name, packed, (batch, width, heads, count, size))
    return [p.select(packed, 3, index) for index in range(count)]


def _extend_cache(
    name: str, past: Tensor | None, new: Tensor, length: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the present cache, and its live rows laid out like `new`. A preallocated past has `length`."""
    if past is None or length is None:
        live = append_to_past(name, past, new)
        return p.swap_axes(live, 1, 2), live
    p.expect_rank(name, past, 4)
    present, live = _write_to_shared_buffer(name, past, p.swap_axes(new, 1, 2), length)
    return present, p.swap_axes(live, 1, 2)


def _write_to_shared_buffer(name: str, past: Tensor, new: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Writes rows [..., S, size] after the first `length` of `past`. Returns that, and its live rows.

    It is one scatter, which happens in place if the present is bound to the past's memory.
    """
    p.expect_type("past_sequence_length", length, INT32)
    p.expect_shape("past_sequence_length", length, (), (1,))
    (held,), (*leading, count, size), capacity = p.known_dims(length), new.shape, past.shape[-2]
    p.expect_shape(name, past, (*leading, capacity, size))
    message = f"past_sequence_length is {dims.traced_value(held)}, which does not fit {dims.show(past.shape)}"
    p.expect(held >= 0 and held + count <= capacity, message)
    firsts = p.reshape(p.iota(dims.product(leading)), (*leading, 1)) * capacity
    present = scatter_rows(past, firsts + p.iota(count) + held, new, leading=past.rank - 1, distinct=True)
    return present, p.narrow(present, past.rank - 2, 0, held + count)


def _follow_beams(
    caches: Sequence[Tensor], indirection: Tensor, past_length: Dim, total: Dim
) -> list[Tensor]:
    """Gathers each past row of caches [B, heads, capacity, size] from the beam that wrote it.

    It returns the first `total` rows of each, as [B, total, heads, size].
    """
    p.expect_type("cache_indirection", indirection, INT32)
    p.expect_rank("cache_indirection", indirection, 3)
    (batch, heads, capacity, _), (searches, beams, longest) = caches[0].shape, indirection.shape
    fits = searches * beams == batch and longest >= past_length
    p.expect(fits, f"cache_indirection {dims.show(indirection.shape)} does not fit the batch and the past")
    for cache in caches:
        p.expect_shape("each cache", cache, (batch, heads, capacity, cache.shape[3]))
    if beams == 1:
        return [p.swap_axes(p.narrow(cache, 2, 0, total), 1, 2) for cache in caches]
    beam = p.cast(p.narrow(indirection, 2, 0, past_length), INT64)
    beam = p.require(beam, (beam >= 0) & (beam < beams), "cache_indirection names no beam")
    entry = p.reshape(p.iota(searches, 0, 3) * beams + beam, (batch, past_length))
    own = p.broadcast(p.iota(batch, 0, 2), (batch, total - past_length))
    entries = p.unsqueeze(p.concat([entry, own], 1), 1)
    rows = (entries * heads + p.iota(heads, 1, 3)) * capacity + p.iota(total)
    tables = (p.reshape(cache, (batch * heads * capacity, cache.shape[3])) for cache in caches)
    return [p.swap_axes(p.gather(table, rows, 0), 1, 2) for table in tables]


@operator("Attention", domain=MICROSOFT)
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    p.expect_rank("the input", x, 3)
    p.expect_rank("weights", weights, 2)
    projection = p.matmul(x, weights)
    if bias is not None:
        p.expect_shape("bias", bias, weights.shape[1:])
        projection = projection + bias
    if past_present_share_buffer and past is not None and past_sequence_length is None:
        raise errors.InvalidArgument("past_present_share_buffer needs past_sequence_length")
    return attend_to_projection(
        projection,
        MultiHeadMasking(mask_index, attention_bias, mask_filter_value, unidirectional, scale),
        past,
        past_sequence_length if past_present_share_buffer else None,
        num_heads=num_heads,
        hidden_sizes=qkv_hidden_sizes,
        rotated=rotary_embedding_dim if do_rotary else None,
        needs_present=any(used_outputs[1:]),
    )


def attend_to_projection(
    projection: Tensor,
    masking: MultiHeadMasking,
    past: Tensor | None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    hidden_sizes: Sequence[int] = (),
    rotated: int | None = None,
    needs_present: bool,
) -> tuple[Tensor, ...]:
    """Runs attention on a packed QKV projection. Returns the output and, if needed, the present cache.

    `rotated` is the number of rotary channels, where 0 means all. `cache_indirection` needs a shared buffer.
    """
    columns = int(projection.shape[2])
    sizes = list(hidden_sizes) or [columns // 3] * 3
    fits = len(sizes) == 3 and min(sizes) > 0 and sizes[0] == sizes[1] and sum(sizes) == columns
    p.expect(fits, f"the weights' {columns} columns do not split into query, key and value as {sizes}")
    query, key, value = (
        split_heads(name, p.narrow(projection, 2, sum(sizes[:index]), sizes[index]), num_heads)
        for index, name in enumerate(("the query", "the key", "the value"))
    )
    past_length: Dim = 0
    if past is not None:
        p.expect(past.rank == 5 and past.shape[0] == 2, f"past {dims.show(past.shape)} is not two caches")
        past_length = past.shape[3]
        if past_sequence_length is not None:
            p.expect_shape("past_sequence_length", past_sequence_length, (), (1,))
            (past_length,) = p.known_dims(past_sequence_length)
    if rotated is not None:
        query, key = (_apply_rope(heads, rotated, past_length) for heads in (query, key))
    if needs_present or past is not None:
        p.expect(sizes[1] == sizes[2], "a present needs keys and values of one size")
    if past is not None and past_sequence_length is not None:
        new = _stack_caches(key, value)
        present, live = _write_to_shared_buffer("past", past, new, past_sequence_length)
        presents = [present]
        if cache_indirection is None:
            key, value = (p.swap_axes(p.select(live, 0, index), 1, 2) for index in range(2))
        else:
            caches = [p.select(present, 0, index) for index in range(2)]
            key, value = _follow_beams(caches, cache_indirection, past_length, live.shape[3])
    else:
        if past is not None:
            key = append_to_past("the past's key", p.select(past, 0, 0), key)
            value = append_to_past("the past's value", p.select(past, 0, 1), value)
        presents = [_stack_caches(key, value)] if needs_present else []
    return join_heads(masking.to_attention(query, key, value, past_length).output()), *presents


def _stack_caches(key: Tensor, value: Tensor) -> Tensor:
    """Joins a key and a value [B, T, heads, size] as [2, B, heads, T, size]."""
    return p.concat([p.unsqueeze(p.swap_axes(x, 1, 2), 0) for x in (key, value)], 0)


def _apply_rope(heads: Tensor, channels: int, past_length: Dim) -> Tensor:
    size = int(heads.shape[3])
    channels = channels or size
    p.expect(0 < channels <= size and channels % 2 == 0, f"cannot rotate {channels} of {size} channels")
    frequencies = p.literal(_ROTARY_BASE ** -(np.arange(0, channels, 2) / channels), FLOAT32)
    angles = p.cast(p.iota(heads.shape[1], 0, 3) + past_length, FLOAT32) * frequencies
    return p.rotate(heads, p.elementwise("cos", angles), p.elementwise("sin", angles), interleaved=False)
