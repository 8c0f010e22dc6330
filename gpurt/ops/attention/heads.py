"""Checks what GroupQueryAttention and PagedAttention share: heads, rotary tables, sinks and norm weights."""

import math
from collections.abc import Sequence

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.prims import Tensor


def split_heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, groups: int
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns query, key and value as [B, S, heads, H]. With a borrowed cache, key and value are None."""
    p.expect(
        0 < groups <= heads and heads % groups == 0,
        f"kv_num_heads {groups} does not divide num_heads {heads}",
    )
    p.expect_type("query", query, dtypes.HALVES, dtypes.FLOAT32)
    p.expect_rank("query", query, 3)
    p.expect((key is None) == (value is None), "give both key and value, or pack them into query")
    batch, width, hidden = query.shape
    p.expect(width > 0, "query has no rows")
    count = heads + 2 * groups if key is None else heads
    head_size = int(hidden) // count
    is_whole = head_size > 0 and hidden == count * head_size and head_size % 8 == 0
    p.expect(is_whole, f"query {dims.show(query.shape)} is not {count} heads whose size is a multiple of 8")
    query = p.reshape(query, (batch, width, count, head_size))
    if key is None or value is None:
        return (
            p.narrow(query, 2, 0, heads),
            p.narrow(query, 2, heads, groups),
            p.narrow(query, 2, heads + groups, groups),
        )
    p.expect_shape("key", key, (batch, width, groups * head_size), (batch, 0, groups * head_size))
    p.expect_shape("value", value, key.shape)
    if key.shape[1] == 0:
        return query, None, None
    kv_shape = batch, width, groups, head_size
    return query, p.reshape(key, kv_shape), p.reshape(value, kv_shape)


def checked_rotary_tables(
    cos: Tensor | None, sin: Tensor | None, head_size: Dim, total: Dim
) -> tuple[Tensor, Tensor]:
    """Returns the rotary tables, which must fit the heads and have `total` positions."""
    if cos is None or sin is None:
        raise errors.InvalidArgument("do_rotary needs cos_cache and sin_cache")
    p.expect_rank("cos_cache", cos, 2)
    p.expect_shape("sin_cache", sin, cos.shape)
    pairs = int(cos.shape[1])
    p.expect(head_size % 16 == 0, f"rotary needs a head size that is a multiple of 16, not {head_size}")
    fits = 0 < 2 * pairs <= head_size and pairs % 8 == 0
    p.expect(
        fits, f"the rotary tables are {pairs} wide, which must be a multiple of 8 and at most half a head"
    )
    length = dims.traced_value(total)
    p.expect(
        total <= cos.shape[0], f"the rotary tables {dims.show(cos.shape)} are too short for {length} tokens"
    )
    return cos, sin


def check_vectors(
    query: Tensor,
    head_sink: Tensor | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    epsilons: Sequence[float],
) -> None:
    """Raises unless the attention sinks and the QK norm's weights fit the query [B, S, N, H]."""
    p.expect((q_norm_weight is None) == (k_norm_weight is None), "give both norm weights or neither")
    are_usable = q_norm_weight is None or all(0 < each < math.inf for each in epsilons)
    p.expect(are_usable, "a norm's epsilon must be finite and above 0")
    _, _, num_heads, head_size = query.shape
    vectors = {
        "head_sink": (head_sink, num_heads),
        "q_norm_weight": (q_norm_weight, head_size),
        "k_norm_weight": (k_norm_weight, head_size),
    }
    for name, (vector, length) in vectors.items():
        if vector is not None:
            p.expect_shape(name, vector, (length,))
