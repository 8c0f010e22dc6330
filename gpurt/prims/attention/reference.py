"""The numpy reference for attention over a KV cache. It touches only live rows, in either value layout."""

from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np

from gpurt.dtypes import FLOAT32, NDArray
from gpurt.errors import InvalidArgument
from gpurt.prims import buffers
from gpurt.prims.attention.definition import (
    BAD_COUNTS,
    BAD_LENGTHS,
    AttentionInputs,
    AttentionSettings,
    PagedAttentionInputs,
    oldest_position,
)
from gpurt.prims.attention.kv_quantization import dequantize_kv_array, quantize_kv_array
from gpurt.prims.normalization_reference import normalize_array
from gpurt.prims.parallel import Box, even_slices, for_each, split_evenly, threads_for
from gpurt.prims.parallel_gemm import gemm_microseconds

# Query rows are taken this many at a time, which keeps the scores linear in the length and skips
# most of the masked ones.
ROWS_AT_ONCE = 128
LOWEST, TINY = np.finfo(np.float32).min, np.finfo(np.float32).tiny
SIGNS = np.array([[-1], [1]], np.float32)

AnyAttentionInputs: TypeAlias = AttentionInputs[NDArray] | PagedAttentionInputs[NDArray]


def attention_reference(
    *operands: Any,
    settings: AttentionSettings,
    rows: int,
    shortest: int,
    longest: int,
    in_place: Collection[int] = (),
) -> tuple[NDArray, NDArray, NDArray]:
    x: AttentionInputs[NDArray] = AttentionInputs(*operands)
    batch, groups, _, size = x.past_key.shape
    stored, shape = x.past_key.dtype, (batch, groups, rows, size)
    spans = checked_spans(x, settings, rows, shortest, longest)

    value_shape = (batch, groups, size, rows) if settings.transposed_values else shape
    present_key = x.past_key if 1 in in_place else buffers.empty(shape, stored)
    present_value = x.past_value if 2 in in_place else buffers.empty(value_shape, stored)
    past_values, values = x.past_value, present_value
    if settings.transposed_values:
        past_values, values = past_values.swapaxes(2, 3), values.swapaxes(2, 3)

    width, heads = x.query.shape[1:3]
    output = np.zeros(x.query.shape, x.query.dtype)
    for entry, (start, end) in enumerate(spans):
        count = width if x.counts is None and not settings.slides else end - start
        parts = [each[entry, :count] for each in (x.query, x.key) if each is not None]
        at = slice(start, start + count) if x.positions is None else x.positions[entry, :count]
        new = normalize_and_rotate(parts, at, x, settings).swapaxes(0, 1)
        new_keys = new_values = None
        if x.value is not None:
            new_keys, new_values = new[heads:], x.value[entry, :count].swapaxes(0, 1)
            if x.key_scales is not None and x.value_scales is not None:
                new_keys = quantize_kv_array(new_keys.astype(output.dtype), x.key_scales, stored)
                new_values = quantize_kv_array(new_values, x.value_scales, stored)
        origin = evicted = 0
        if settings.slides:
            origin = oldest_position(start, rows, settings.window)
            evicted = oldest_position(end, rows, settings.window) - origin
        kept = (end if x.value is None else start) - origin
        all_keys = _append_kv(x.past_key[entry], kept, new_keys, present_key[entry], 1 in in_place, evicted)
        all_values = _append_kv(past_values[entry], kept, new_values, values[entry], 2 in in_place, evicted)
        for first in range(0, end - start, ROWS_AT_ONCE):
            block = slice(first, min(first + ROWS_AT_ONCE, end - start))
            low = max(start + first + 1 - settings.window, 0) if settings.window else 0
            high = start + block.stop if settings.causal else end
            bias = None if x.bias is None else x.bias[entry % len(x.bias), :, block, low:high]
            seen = all_keys[:, low - origin : high - origin], all_values[:, low - origin : high - origin]
            if stored != FLOAT32:
                keys = dequantize_kv_array(seen[0], x.key_scales)
                seen = keys, dequantize_kv_array(seen[1], x.value_scales)
            mixed = attend_rows(new[:heads, block], *seen, bias, x.sinks, settings)
            output[entry, block] = mixed.swapaxes(0, 1)
    return output, present_key, present_value


def _append_kv(
    past: NDArray, start: int, new: NDArray | None, present: NDArray, in_place: bool, evicted: int
) -> NDArray:
    """Writes one batch entry's present cache [G, rows, H], and returns its rows before any eviction."""
    end = start if new is None else start + new.shape[1]
    if evicted:
        assert new is not None
        staged = np.concatenate([past[:, :start], new], 1, dtype=past.dtype, casting="unsafe")
        present[:, : end - evicted] = staged[:, evicted:]
        present[:, end - evicted :] = 0
        return staged
    if not in_place:
        present[:, :start] = past[:, :start]
        if end < present.shape[1]:
            present[:, end:] = 0
    if new is not None:
        present[:, start:end] = new
    return present


def checked_spans(
    x: AttentionInputs[NDArray], settings: AttentionSettings, rows: int, shortest: int, longest: int
) -> list[tuple[int, int]]:
    """Returns each batch entry's first new position and total length, checked before any cache is written."""
    width = x.query.shape[1]
    spans = []
    for entry, last in enumerate(x.last.tolist()):
        end = last + 1
        if not shortest <= end <= longest:
            raise InvalidArgument(f"{BAD_LENGTHS} (found {last})")
        count = min(width, end) if x.counts is None else int(x.counts[entry])
        if not 0 <= count <= min(width, end) or (end - count + width > rows and not settings.slides):
            raise InvalidArgument(f"{BAD_COUNTS} (found {count})")
        spans.append((end - count, end))
    return spans


def normalize_and_rotate(
    parts: list[NDArray], at: slice | NDArray, x: AnyAttentionInputs, settings: AttentionSettings
) -> NDArray:
    """Returns the query and new key heads after RMS norm and RoPE at `at`, as float32 [rows, N + G, H]."""
    if x.query_weight is not None:
        parts = normalized_heads(parts, x, settings)
    heads: NDArray = np.concatenate(parts, 1, dtype=FLOAT32)
    if x.cos is not None and x.sin is not None:
        pairs, leading = x.cos.shape[1], heads.shape[:2]
        rotated = heads[..., : 2 * pairs]
        # A view in which the two channels of each pair lie along axis 2.
        paired = (
            rotated.reshape(*leading, pairs, 2).swapaxes(2, 3)
            if settings.interleaved
            else rotated.reshape(*leading, 2, pairs)
        )
        crossed = paired[:, :, ::-1] * (x.sin[at, None, None] * SIGNS)
        paired *= x.cos[at, None, None]
        paired += crossed
    return heads


def normalized_heads(
    parts: list[NDArray], x: AnyAttentionInputs, settings: AttentionSettings
) -> list[NDArray]:
    """RMS-normalises `parts`, which are the query heads and, if there are any, the key heads."""
    norms = zip(
        parts, (x.query_weight, x.key_weight), (settings.query_epsilon, settings.key_epsilon), strict=False
    )
    return [
        normalize_array(part, weight, None, epsilon=e, center=False, dtype=FLOAT32)
        for part, weight, e in norms
    ]


def attend_rows(
    query: NDArray,
    keys: NDArray,
    values: NDArray,
    bias: NDArray | None,
    sinks: NDArray | None,
    settings: AttentionSettings,
) -> Any:
    """Attends from consecutive query rows, as [N, rows, H]. If causal, the last key is the last row's."""
    (heads, count, size), (groups, length, _) = query.shape, keys.shape
    threads = threads_for(gemm_microseconds(groups, heads // groups * count, length, 2 * size))
    if threads == 1:
        return _attend_rows_serially(query, keys, values, bias, sinks, settings)
    output = buffers.empty(query.shape, FLOAT32)
    bias = None if bias is None else np.broadcast_to(bias, (heads, count, length))

    def attend(box: Box) -> None:
        own_groups, rows = box
        own, seen = slice(own_groups.start * heads // groups, own_groups.stop * heads // groups), slice(None)
        if settings.causal:
            first = max(length - count + rows.start + 1 - settings.window, 0) if settings.window else 0
            seen = slice(first, length - count + rows.stop)
        output[own, rows] = _attend_rows_serially(
            query[own, rows],
            keys[own_groups, seen],
            values[own_groups, seen],
            None if bias is None else bias[own, rows, seen],
            None if sinks is None else sinks[own],
            settings,
        )

    if groups % threads == 0 or count < threads:
        for_each(attend, split_evenly((groups, count), threads), threads)
    else:
        for_each(attend, [(slice(0, groups), rows) for rows in even_slices(count, threads)], threads)
    return output


def _attend_rows_serially(
    query: NDArray,
    keys: NDArray,
    values: NDArray,
    bias: NDArray | None,
    sinks: NDArray | None,
    settings: AttentionSettings,
) -> Any:
    heads, count, head_size = query.shape
    groups, length, _ = keys.shape

    # The heads of a group become extra rows, so that they share one matmul with its keys.
    grouped = buffers.empty((groups, heads // groups * count, length), FLOAT32)
    scaled = np.multiply(query, settings.scale, order="C")
    np.matmul(scaled.reshape(groups, -1, head_size), keys.swapaxes(1, 2), out=grouped)
    scores = grouped.reshape(heads, count, length)
    if settings.softcap:
        scores[...] = np.tanh(scores / settings.softcap) * settings.softcap
    if bias is not None:
        scores += bias.astype(FLOAT32, copy=False)
    if settings.causal and count > 1:
        first = 0 if settings.window else length - count  # every row sees the keys before this
        age = np.arange(length - count, length)[:, None] - np.arange(first, length)
        hidden = (age < 0) | (age >= settings.window) if settings.window else age < 0
        np.copyto(scores[..., first:], -np.inf, where=hidden)

    peak = np.maximum.reduce(scores, -1, keepdims=True, initial=LOWEST)
    if sinks is not None:
        sinks = sinks.astype(FLOAT32)[:, None, None]
        peak = np.maximum(peak, sinks)
    scores -= peak
    np.exp(scores, out=scores)
    # The total is at least 1, from the peak, unless every key is masked. Then the output is 0 over tiny.
    total = np.add.reduce(scores, -1, keepdims=True, initial=TINY)
    if sinks is not None:
        total += np.exp(sinks - peak)
    return (grouped @ values).reshape(heads, count, head_size) / total
