"""Checks the KV cache inputs of GroupQueryAttention: their dtypes, layouts and sizes."""

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT8_E4M3, FLOAT32, INT8, UINT8
from gpurt.prims import Tensor

_QUANTIZED_TYPES = {4: (UINT8,), 8: (INT8, FLOAT8_E4M3)}


def checked_scales(side: str, kind: str, given: Tensor | None, groups: int, head_size: Dim) -> Tensor | None:
    """Returns the key or value cache's scales as [G, 1, H], or None if it is not quantized."""
    if kind == "NONE":
        return None
    shapes = {"PER_TENSOR": (1, 1, 1), "PER_CHANNEL": (groups, 1, head_size)}
    p.expect(kind in shapes, f"{side}_quant_type must be NONE, PER_TENSOR or PER_CHANNEL, not {kind!r}")
    if given is None:
        raise errors.InvalidArgument(f"a quantized cache needs {side}_scale")
    p.expect_type(f"{side}_scale", given, FLOAT32)
    count = dims.product(shapes[kind])
    p.expect(
        given.size == count, f"{side}_scale is {dims.show(given.shape)}, but {kind} takes {count} scales"
    )
    return p.broadcast(p.reshape(given, shapes[kind]), shapes["PER_CHANNEL"])


def checked_past(
    key: Tensor | None, value: Tensor | None, query: Tensor, groups: int, bits: int | None
) -> tuple[Tensor, Tensor, bool]:
    """Returns both past caches as stored, and whether the values are BNHS. `bits` is None for floats.

    This is the fusion of Transpose, GroupQueryAttention, Transpose. Where the past values are a transposed
    view, attention works on the buffer beneath it and returns the present as the same kind of view, which the
    second Transpose cancels.
    """
    p.expect((key is None) == (value is None), "give both past_key and past_value, or neither")
    p.expect(bits is None or bits in _QUANTIZED_TYPES, f"kv_cache_bit_width must be 4 or 8, not {bits}")
    batch, _, _, size = query.shape
    size = size // 2 if bits == 4 else size
    if key is None or value is None:
        p.expect(bits is None, "a quantized cache needs past_key and past_value, which give its type")
        empty = p.full((batch, groups, 0, size), 0, query.dtype)
        return empty, empty, False
    if bits is None:
        p.common_type([query, key, value])
    else:
        p.expect_type(f"a cache of {bits} bits", key, _QUANTIZED_TYPES[bits])
        p.common_type([key, value])
    p.expect_rank("past_key", key, 4)
    shape = (batch, groups, key.shape[2], size)
    p.expect_shape("past_key", key, shape)
    p.expect_shape("past_value", value, shape)
    stored, axes = p.unpermuted(value)
    is_transposed = axes == (0, 1, 3, 2) and bits != 4
    return p.reshape(key, shape), stored if is_transposed else value, is_transposed


def present_rows(total: Dim, capacity: Dim, appended: Dim) -> Dim:
    """Returns the present cache's row count: the past's capacity if the tokens fit, or else their total."""
    if total <= capacity:
        return capacity
    tokens, held, new = map(dims.traced_value, (total, capacity, appended))
    p.expect(
        total == capacity + appended,
        f"total_sequence_length is {tokens}, which does not fit a cache of {held} rows and {new} new ones",
    )
    return total


def check_sliding(capacity: Dim, window: int, *, is_borrowed: bool, outputs_scores: bool) -> None:
    """Raises unless the node's settings allow a sliding-window cache."""
    p.expect(window > 0, "sliding_window_cache needs a local_window_size")
    rows = dims.traced_value(capacity)
    p.expect(capacity >= window, f"a sliding cache of {rows} rows cannot hold a window of {window}")
    p.expect(not is_borrowed, "sliding_window_cache needs new keys and values, not a borrowed cache")
    if outputs_scores:
        raise errors.NotImplemented("qk_output does not go with sliding_window_cache")
