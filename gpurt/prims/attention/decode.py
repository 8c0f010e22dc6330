"""Fast paths of the numpy attention for decoding one token of each sequence, with the fewest numpy calls.

Each layer's weights flush the CPU caches, so in decode the general code spends more on calls than on
arithmetic.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from gpurt import dims
from gpurt.dtypes import FLOAT32, NDArray
from gpurt.errors import InvalidArgument
from gpurt.prims import buffers
from gpurt.prims.attention.definition import (
    BAD_LENGTHS,
    AttentionInputs,
    AttentionSettings,
    PagedAttentionInputs,
)
from gpurt.prims.attention.kv_quantization import dequantize_kv_array
from gpurt.prims.attention.paged_reference import lay_out_step, paged_attention_reference
from gpurt.prims.attention.ragged import attend_ragged, matmul_heads
from gpurt.prims.attention.reference import (
    LOWEST,
    SIGNS,
    TINY,
    AnyAttentionInputs,
    attention_reference,
    checked_spans,
    normalize_and_rotate,
    normalized_heads,
)
from gpurt.prims.parallel import current_team
from gpurt.prims.tensor import Node


def is_simple_decode_step(node: Node) -> bool:
    """Whether an attention node decodes one token of each sequence, using only the fast path's features."""
    x: AttentionInputs[Any] = AttentionInputs(*node.inputs)
    settings: AttentionSettings = node.attributes["settings"]
    extras = (x.counts, x.positions, x.bias, x.sinks, x.key_scales)
    is_plain = all(each is None for each in extras) and not settings.slides and not settings.softcap
    return (
        is_plain and x.key is not None and dims.same(x.query.shape[1], 1) and not dims.same(x.query.size, 0)
    )


def is_simple_paged_step(node: Node) -> bool:
    """Whether a paged attention node has one token, and uses only the fast path's features."""
    x: PagedAttentionInputs[Any] = PagedAttentionInputs(*node.inputs)
    is_plain = x.sinks is None and x.key_scales is None and not node.attributes["settings"].softcap
    return is_plain and dims.same(x.query.shape[0], 1)


def attend_one_token(
    *operands: Any,
    settings: AttentionSettings,
    rows: int,
    shortest: int,
    longest: int,
    in_place: Collection[int],
) -> tuple[NDArray, NDArray, NDArray]:
    query, key, value, keys, values, last, _, cos, sin, _, _, _, query_weight, _, _, _ = operands
    position, *others = last.tolist()
    if others and not _decode_together(position, others, keys):
        return _attend_each_sequence(AttentionInputs(*operands), settings, rows, shortest, longest, in_place)
    end = position + 1
    if not shortest <= end <= longest or end > rows:
        raise InvalidArgument(f"{BAD_LENGTHS} (found {position})")
    groups = key.shape[2]
    weights = None if query_weight is None else AttentionInputs(*operands)
    heads = _normalize_and_rotate(query, key, weights, cos, sin, position, settings)

    present_key = keys if 1 in in_place else _grow_cache(keys, 2, position, rows)
    present_value = (
        values if 2 in in_place else _grow_cache(values, 2 + settings.transposed_values, position, rows)
    )
    seen = slice(max(end - settings.window, 0) if settings.window else 0, end)
    keys = present_key[:, :, seen]
    values = present_value[..., seen].mT if settings.transposed_values else present_value[:, :, seen]
    keys[:, :, -1] = heads[:, 0, -groups:]
    values[:, :, -1] = value[:, 0]
    output = _attend(heads[:, 0, :-groups], keys, values, settings.scale)
    return output.reshape(query.shape).astype(query.dtype, copy=False), present_key, present_value


def _decode_together(position: int, others: list[int], keys: NDArray) -> bool:
    """Whether a batch is at one position, and has no cache to convert and no threads to be shared among."""
    is_aligned = position >= 0 and others.count(position) == len(others)
    return is_aligned and keys.dtype == FLOAT32 and current_team.get() is None


def _attend_each_sequence(
    x: AttentionInputs[Any],
    settings: AttentionSettings,
    rows: int,
    shortest: int,
    longest: int,
    in_place: Collection[int],
) -> tuple[NDArray, NDArray, NDArray]:
    """Decodes one token of each sequence in a batch, whose lengths may differ."""
    ends = [end for _, end in checked_spans(x, settings, rows, shortest, longest)]
    if len(in_place) < 2 or 0 in ends:
        return attention_reference(
            *x, settings=settings, rows=rows, shortest=shortest, longest=longest, in_place=in_place
        )
    assert x.key is not None and x.value is not None
    (batch, groups, _, size), entries = x.past_key.shape, np.arange(len(ends))
    keys, values = x.past_key, x.past_value.mT if settings.transposed_values else x.past_value
    heads = normalize_and_rotate([x.query[:, 0], x.key[:, 0]], x.last, x, settings)
    keys[entries, :, x.last], values[entries, :, x.last] = heads[:, -groups:], x.value[:, 0]
    counts = [min(end, settings.window or end) for end in ends]

    def read(cache: NDArray, entry: int) -> NDArray:
        seen: NDArray = cache[entry, :, ends[entry] - counts[entry] : ends[entry]]
        return seen if seen.dtype == FLOAT32 else dequantize_kv_array(seen, None)

    query = heads[:, :-groups].reshape(batch, groups, -1, size)
    output = attend_ragged(query, partial(read, keys), partial(read, values), counts, None, settings)
    return output.reshape(x.query.shape).astype(x.query.dtype, copy=False), x.past_key, x.past_value


def attend_one_paged_token(
    *operands: Any, settings: AttentionSettings, in_place: Collection[int]
) -> tuple[NDArray, NDArray, NDArray]:
    if len(in_place) < 2:
        return paged_attention_reference(*operands, settings=settings, in_place=in_place)
    query, key, value, keys, values, starts, past, table, _, mapped, cos, sin, _, query_weight, _, _, _ = (
        operands
    )
    _, block_size, groups, size = keys.shape
    layout = lay_out_step(
        starts.tobytes(), past.tobytes(), table.tobytes(), mapped.tobytes(), block_size, settings.window
    )
    (_, _, blocks, seen), position = layout.decoding[0], past.item()
    weights = None if query_weight is None else PagedAttentionInputs(*operands)
    heads = _normalize_and_rotate(query, key, weights, cos, sin, position, settings)
    slot = table.item(position // block_size), position % block_size
    keys[slot], values[slot] = heads[0, 0, -groups:], value[0, 0]
    held = (keys, values) if blocks is None else (keys.take(blocks, 0), values.take(blocks, 0))
    seen_keys = held[0].reshape(-1, groups, size)[seen].swapaxes(0, 1)
    seen_values = held[1].reshape(-1, groups, size)[seen].swapaxes(0, 1)
    output = _attend(heads[0, 0, :-groups], seen_keys, seen_values, settings.scale)
    return output.reshape(query.shape).astype(query.dtype, copy=False), keys, values


def _normalize_and_rotate(
    query: NDArray,
    key: NDArray,
    norm_weights: AnyAttentionInputs | None,
    cos: Any,
    sin: Any,
    position: int,
    settings: AttentionSettings,
) -> NDArray:
    """Returns query and key heads at one position after RMS norm and RoPE, as float32 [B, 1, N + G, H]."""
    if norm_weights is None:
        heads = np.concatenate((query, key), 2, dtype=FLOAT32)
    else:
        heads = np.concatenate(normalized_heads([query, key], norm_weights, settings), 2)
    if cos is not None:
        size, pairs = heads.shape[3], cos.shape[1]
        rotated = heads if 2 * pairs == size else heads[..., : 2 * pairs]
        paired = rotated.reshape(-1, pairs, 2).mT if settings.interleaved else rotated.reshape(-1, 2, pairs)
        crossed = paired[:, ::-1] * (sin[position] * SIGNS)
        paired *= cos[position]
        paired += crossed
    return heads


def _attend(query: NDArray, keys: NDArray, values: NDArray, scale: float) -> Any:
    """Attends from one token's heads [..., N, H] to keys and values [..., G, keys, H]."""
    if keys.dtype != FLOAT32:
        keys, values = dequantize_kv_array(keys, None), dequantize_kv_array(values, None)

    scores = matmul_heads((query * scale).reshape(*keys.shape[:-2], -1, query.shape[-1]), keys.mT)
    scores -= np.maximum.reduce(scores, -1, keepdims=True, initial=LOWEST)
    np.exp(scores, scores)
    output = matmul_heads(scores, values)
    output /= np.add.reduce(scores, -1, keepdims=True, initial=TINY)
    return output


def _grow_cache(past: NDArray, axis: int, position: int, rows: int) -> NDArray:
    """Returns a cache of `rows` rows with the past copied in. The row at `position` is left unwritten."""
    present = buffers.empty((*past.shape[:axis], rows, *past.shape[axis + 1 :]), past.dtype)
    before = (slice(None),) * axis
    present[*before, :position] = past[*before, :position]
    if position + 1 < rows:
        present[*before, position + 1 :] = 0
    return present
