"""The specification of attention over a KV cache: its inputs, settings and semantics.

B is the batch, S the query rows, N and G the query and key/value heads, H the head size, and C the rows of
the past cache. Each batch entry has its own lengths, which are device data:

    T = last + 1                   tokens held after the call
    Q = counts, or else min(S, T)  real query rows; later rows are padding, and their output is zero
    P = T - Q                      the position of query row 0

The present cache keeps rows 0 to P - 1 of the past, and then takes the new rows: Q of them with `counts`,
and all S without. With no new rows (a borrowed cache) it keeps T rows. Its other rows are zero, or are left
alone where it is updated in place. The past's other rows may hold anything, NaN included.

Query row s sees the keys j <= P + s (every j < T if not causal), and with a window W only j > P + s - W.
A row that sees no key with a finite score outputs zeros.

A sliding cache has C >= W rows, which hold the positions from `oldest_position(T)` on, in order, whatever the
calls that brought them. It takes only real rows, needs no room for padding, and is never borrowed. Its other
rows are unspecified.

A quantized cache is described in `kv_quantization.py`. New rows are rounded to the query's dtype and
quantized before anything attends to them.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from gpurt.dims import ceil_div

BAD_LENGTHS = "seqlens_k does not fit the cache, the query rows or total_sequence_length"
BAD_COUNTS = "query_seqlens does not fit seqlens_k, the query rows or the room in the cache"

T = TypeVar("T")


class AttentionInputs(NamedTuple, Generic[T]):
    query: T  # [B, S, N, H]
    key: T | None  # [B, S, G, H], or None for a borrowed cache
    value: T | None  # like key
    past_key: T  # [B, G, C, H]
    past_value: T  # [B, G, C, H], or [B, G, H, C] with `transposed_values`
    last: T  # int32 [B]; T must be from the attribute `shortest` to `longest`, or BAD_LENGTHS
    counts: T | None  # int32 [B]; 0 <= Q <= min(S, T) and P + S <= the attribute `rows`, or BAD_COUNTS
    cos: T | None  # [positions, rotated channels / 2]; rotates the query and the new keys
    sin: T | None
    positions: T | None  # int64 [B, S] table rows, all in range; P + s if None, where s < Q or is appended
    bias: T | None  # [B or 1, N or 1, S, at least T], added after the soft cap
    sinks: T | None  # [N]: one more logit in each head's softmax, with no value
    query_weight: T | None  # [H]: RMS-normalises each query head before RoPE
    key_weight: T | None  # the same for each new key head
    key_scales: T | None  # float32 [G, 1, H] for a quantized cache
    value_scales: T | None


class PagedAttentionInputs(NamedTuple, Generic[T]):
    """The inputs of attention over a paged KV cache, for the packed new tokens of several sequences.

    The rules above hold for each sequence, with P its past length and no padding. Only the new tokens' slots
    are written. Other slots may hold anything, and blocks before a sequence's window may be unmapped.
    """

    query: T  # [tokens, 1, N, H]
    key: T  # [tokens, 1, G, H]
    value: T
    past_key: T  # [blocks, block size, G, H]
    past_value: T
    cumulative_lengths: T  # these five are as in `block_table.py`
    past_lengths: T
    block_table: T
    blocks_before: T
    mapped_from: T  # must not lie after the first key that a sequence sees, or BAD_BLOCK
    cos: T | None  # the rest are as in `AttentionInputs`
    sin: T | None
    sinks: T | None
    query_weight: T | None
    key_weight: T | None
    key_scales: T | None
    value_scales: T | None


@dataclass(frozen=True)
class AttentionSettings:
    scale: float
    softcap: float  # 0 for none
    causal: bool
    window: int  # visible keys, the token itself included; 0 for no window
    interleaved: bool
    query_epsilon: float
    key_epsilon: float
    transposed_values: bool  # the value caches are BNHS
    slides: bool  # the caches keep only the latest rows


def oldest_position(tokens: int, capacity: int, window: int) -> int:
    """Returns the first position in a sliding cache. A full one evicts all rows before the window at once."""
    batch = capacity - window + 1
    return ceil_div(max(tokens - capacity, 0), batch) * batch
