"""Grouped-query attention over a KV cache. `definition.py` specifies it."""

from gpurt.dims import Dim
from gpurt.prims.attention.decomposition import UnfusedAttention, decompose_attention
from gpurt.prims.attention.definition import (
    BAD_COUNTS,
    BAD_LENGTHS,
    AttentionInputs,
    AttentionSettings,
    PagedAttentionInputs,
)
from gpurt.prims.attention.paged_decomposition import decompose_paged_attention
from gpurt.prims.attention.paged_reference import paged_attention_reference
from gpurt.prims.attention.reference import attention_reference
from gpurt.prims.tape import record
from gpurt.prims.tensor import Primitive, Tensor

__all__ = [
    "ATTENTION",
    "BAD_COUNTS",
    "BAD_LENGTHS",
    "PAGED_ATTENTION",
    "AttentionInputs",
    "AttentionSettings",
    "PagedAttentionInputs",
    "UnfusedAttention",
    "cached_attention",
    "paged_attention",
]

_CACHES = {1: AttentionInputs._fields.index("past_key"), 2: AttentionInputs._fields.index("past_value")}

ATTENTION = Primitive("attention", attention_reference, decomposition=decompose_attention, updates=_CACHES)
PAGED_ATTENTION = Primitive(
    "paged_attention", paged_attention_reference, decomposition=decompose_paged_attention, updates=_CACHES
)


def cached_attention(
    inputs: AttentionInputs[Tensor], settings: AttentionSettings, rows: Dim, shortest: Dim, longest: Dim
) -> tuple[Tensor, ...]:
    """Appends to the KV cache and attends. Returns the output [B, S, N, H] and two caches of `rows` rows."""
    batch, groups, _, stored_size = inputs.past_key.shape
    key_shape = (batch, groups, rows, stored_size)
    value_shape = (batch, groups, stored_size, rows) if settings.transposed_values else key_shape
    stored = inputs.past_key.dtype
    results = [(inputs.query.dtype, inputs.query.shape), (stored, key_shape), (stored, value_shape)]
    return record(
        ATTENTION, inputs, results, settings=settings, rows=rows, shortest=shortest, longest=longest
    )


def paged_attention(inputs: PagedAttentionInputs[Tensor], settings: AttentionSettings) -> tuple[Tensor, ...]:
    """Writes the new tokens into a paged KV cache and attends. Returns the output and the two caches."""
    results = [(each.dtype, each.shape) for each in (inputs.query, inputs.past_key, inputs.past_value)]
    return record(PAGED_ATTENTION, inputs, results, settings=settings)
