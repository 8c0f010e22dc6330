"""The numpy implementation of attention over a paged KV cache.

A sequence's keys are a view where its blocks are consecutive, and are otherwise gathered just before their
matmul, which then finds them in the CPU's cache. Sequences with one new token share one ragged softmax.
"""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from gpurt.dims import ceil_div
from gpurt.dtypes import FLOAT32, INT32, NDArray
from gpurt.errors import InvalidArgument
from gpurt.prims import buffers
from gpurt.prims.attention.block_table import BAD_BLOCK
from gpurt.prims.attention.definition import AttentionSettings, PagedAttentionInputs
from gpurt.prims.attention.kv_quantization import dequantize_kv_array, quantize_kv_array
from gpurt.prims.attention.ragged import attend_ragged
from gpurt.prims.attention.reference import ROWS_AT_ONCE, attend_rows, normalize_and_rotate


class _PagedSequence(NamedTuple):
    """Where one sequence's new tokens are among the packed ones, and its visible keys in the cache."""

    first_token: int
    new_tokens: int
    blocks: NDArray | None  # to gather, or None if they are consecutive
    slots: slice  # of the gathered blocks, or else of the whole cache

    def read(self, cache: NDArray, scales: NDArray | None) -> NDArray:
        """Returns the visible keys or values, as float32 [G, keys, H]."""
        held = cache if self.blocks is None else cache.take(self.blocks, 0)
        rows = held.reshape(-1, *cache.shape[2:])[self.slots].swapaxes(0, 1)
        return rows if rows.dtype == FLOAT32 else dequantize_kv_array(rows, scales)


class _StepLayout(NamedTuple):
    """The addresses of one step, which every layer with the same window shares."""

    positions: slice | NDArray  # of each new token, in its sequence
    slots: slice | NDArray  # of each new token, in the cache
    chunks: list[_PagedSequence]  # those with several new tokens
    decoding: list[_PagedSequence]  # those with one
    decoding_tokens: slice | NDArray
    key_counts: list[int]  # of each decoding sequence


def paged_attention_reference(
    *operands: Any, settings: AttentionSettings, in_place: Collection[int] = ()
) -> tuple[NDArray, NDArray, NDArray]:
    x: PagedAttentionInputs[NDArray] = PagedAttentionInputs(*operands)
    _, block_size, groups, stored_size = x.past_key.shape
    layout = lay_out_step(
        x.cumulative_lengths.tobytes(),
        x.past_lengths.tobytes(),
        x.block_table.tobytes(),
        x.mapped_from.tobytes(),
        block_size,
        settings.window,
    )
    heads = normalize_and_rotate([x.query[:, 0], x.key[:, 0]], layout.positions, x, settings)
    query, key, value = heads[:, :-groups], heads[:, -groups:], x.value[:, 0]
    if x.key_scales is not None and x.value_scales is not None:
        key = quantize_kv_array(key.astype(x.key.dtype), x.key_scales[:, 0], x.past_key.dtype)
        value = quantize_kv_array(value, x.value_scales[:, 0], x.past_key.dtype)
    keys = x.past_key if 1 in in_place else x.past_key.copy()
    values = x.past_value if 2 in in_place else x.past_value.copy()
    keys.reshape(-1, groups, stored_size, copy=False)[layout.slots] = key
    values.reshape(-1, groups, stored_size, copy=False)[layout.slots] = value

    output = buffers.empty(query.shape, x.query.dtype)
    if decoding := layout.decoding:
        output[layout.decoding_tokens] = attend_ragged(
            query[layout.decoding_tokens].reshape(len(decoding), groups, -1, query.shape[2]),
            lambda index: decoding[index].read(keys, x.key_scales),
            lambda index: decoding[index].read(values, x.value_scales),
            layout.key_counts,
            x.sinks,
            settings,
        ).reshape(-1, *query.shape[1:])
    for chunk in layout.chunks:
        rows = slice(chunk.first_token, chunk.first_token + chunk.new_tokens)
        seen = chunk.read(keys, x.key_scales), chunk.read(values, x.value_scales)
        _attend_chunk(query[rows], *seen, x.sinks, settings, output[rows])
    return output[:, None], keys, values


def _attend_chunk(
    query: NDArray,
    keys: NDArray,
    values: NDArray,
    sinks: NDArray | None,
    settings: AttentionSettings,
    output: NDArray,
) -> None:
    """Attends from one sequence's new tokens [rows, N, H], whose keys are the last of `keys`."""
    count, length = len(query), keys.shape[1]
    for first in range(0, count, ROWS_AT_ONCE):
        rows = slice(first, min(first + ROWS_AT_ONCE, count))
        low = max(length - count + first + 1 - settings.window, 0) if settings.window else 0
        seen = slice(low, length - count + rows.stop if settings.causal else length)
        mixed = attend_rows(query[rows].swapaxes(0, 1), keys[:, seen], values[:, seen], None, sinks, settings)
        output[rows] = mixed.swapaxes(0, 1)


@functools.lru_cache(maxsize=4)
def lay_out_step(
    cumulative_lengths: bytes,
    past_lengths: bytes,
    block_table: bytes,
    mapped_from: bytes,
    block_size: int,
    window: int,
) -> _StepLayout:
    """Returns a step's addresses, or raises BAD_BLOCK. It takes bytes so that later layers hit the cache."""
    starts, pasts, mapped = (
        memoryview(each).cast("i").tolist() for each in (cumulative_lengths, past_lengths, mapped_from)
    )
    table = np.frombuffer(block_table, INT32).reshape(len(pasts), -1)
    sequences, positions, slots = [], list[int](), list[int]()
    for index, past in enumerate(pasts):
        count = starts[index + 1] - starts[index]
        first, end = max(past + 1 - window, 0) if window else 0, past + count
        if mapped[index] > first:
            raise InvalidArgument(f"{BAD_BLOCK} (found {table[index, mapped[index] // block_size - 1]})")
        skipped = first // block_size
        blocks = table[index, skipped : ceil_div(end, block_size)]
        ids = blocks.tolist()
        positions += range(past, end)
        slots += [ids[at // block_size - skipped] * block_size + at % block_size for at in range(past, end)]
        is_view = _are_consecutive(ids)
        offset = first % block_size + (ids[0] * block_size if is_view else 0)
        visible = slice(offset, offset + end - first)
        sequences.append(_PagedSequence(starts[index], count, None if is_view else blocks, visible))

    decoding = [each for each in sequences if each.new_tokens == 1]
    return _StepLayout(
        _as_index(positions),
        _as_index(slots),
        [each for each in sequences if each.new_tokens > 1],
        decoding,
        _as_index([each.first_token for each in decoding]),
        [each.slots.stop - each.slots.start for each in decoding],
    )


def _are_consecutive(indices: list[int]) -> bool:
    return bool(indices) and indices == list(range(indices[0], indices[0] + len(indices)))


def _as_index(indices: list[int]) -> slice | NDArray:
    """Returns a numpy index: a slice, which gives views, if there is one."""
    return slice(indices[0], indices[-1] + 1) if _are_consecutive(indices) else np.array(indices, np.intp)
