"""The standard Attention, and the handling of heads that it shares with onnxruntime's."""

import math
from collections.abc import Sequence

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.attention.dense import DenseAttention, DenseAttentionSettings


def split_heads(name: str, x: Tensor, heads: int) -> Tensor:
    """Reshapes [B, S, heads * size] to [B, S, heads, size]."""
    p.expect_rank(name, x, 3)
    batch, width, hidden = x.shape
    p.expect(heads > 0 and hidden % heads == 0, f"{name} {dims.show(x.shape)} is not {heads} whole heads")
    return p.reshape(x, (batch, width, heads, hidden // heads))


def join_heads(x: Tensor) -> Tensor:
    batch, width, heads, size = x.shape
    return p.reshape(x, (batch, width, heads * size))


def default_scale(head_size: Dim) -> float:
    return 1 / math.sqrt(max(int(head_size), 1))


def append_to_past(name: str, past: Tensor | None, new: Tensor) -> Tensor:
    """Concatenates `past` [B, heads, P, size] and `new` [B, S, heads, size], in the layout of `new`."""
    if past is None:
        return new
    batch, _, heads, size = new.shape
    p.expect_rank(name, past, 4)
    p.expect_shape(name, past, (batch, heads, past.shape[2], size))
    return p.swap_axes(p.concat([past, p.swap_axes(new, 1, 2)], 2), 1, 2)


@operator("Attention", since=23)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    p.expect(0 <= qk_matmul_output_mode <= 3, "qk_matmul_output_mode must be from 0 to 3")
    p.expect(min(left_window_size, right_window_size) >= -1, "a window's size must be -1 or more")
    p.expect((past_key is None) == (past_value is None), "give both past_key and past_value, or neither")
    p.expect(past_key is None or nonpad_kv_seqlen is None, "nonpad_kv_seqlen does not go with a past")
    p.expect_rank("Q", query, 3, 4)
    dtype, rank = p.common_type([query, key]), query.rank
    query = _as_heads("Q", query, rank, q_num_heads)
    key = append_to_past("past_key", past_key, _as_heads("K", key, rank, kv_num_heads))
    value = append_to_past("past_value", past_value, _as_heads("V", value, rank, kv_num_heads))
    batch, total = key.shape[:2]

    working = _working_type(dtype, value.dtype, softmax_precision)
    call = DenseAttention(
        p.cast(query, working),
        p.cast(key, working),
        p.cast(value, working),
        None if attn_mask is None else _mask_as_bias(attn_mask, total, working),
        None if nonpad_kv_seqlen is None else _checked_key_lengths(nonpad_kv_seqlen, batch, total),
        DenseAttentionSettings(
            scale=default_scale(query.shape[3]) if scale is None else scale,
            softcap=max(softcap, 0.0),
            behind=None if left_window_size < 0 else left_window_size,
            ahead=0 if is_causal else None if right_window_size < 0 else right_window_size,
        ),
        offset=0 if past_key is None else past_key.shape[2],
    )
    y = p.cast(call.output(), dtype)
    y = join_heads(y) if rank == 3 else p.swap_axes(y, 1, 2)
    outputs = y, p.swap_axes(key, 1, 2), p.swap_axes(value, 1, 2)
    if not any(used_outputs[3:]):
        return outputs
    steps = call.raw_scores, call.capped_scores, call.masked_scores, call.weights
    return *outputs, p.cast(steps[qk_matmul_output_mode](), dtype)


def _as_heads(name: str, x: Tensor, rank: int, heads: int | None) -> Tensor:
    """Returns `x` as [B, S, heads, size], from either of the operator's layouts."""
    p.expect_rank(name, x, rank)
    if rank == 4:
        p.expect(heads in (None, x.shape[1]), f"{name} {dims.show(x.shape)} does not have {heads} heads")
        return p.swap_axes(x, 1, 2)
    p.expect(heads is not None, "inputs of rank 3 need q_num_heads and kv_num_heads")
    return split_heads(name, x, heads or 0)


def _working_type(keys: DType, values: DType, softmax_precision: int | None) -> DType:
    """Returns the dtype that attention runs in. Softmax is always in float32 or wider."""
    softmax = dtypes.from_onnx(softmax_precision) if softmax_precision else FLOAT32
    p.expect({keys, values, softmax} <= dtypes.FLOATS, "Q, K, V and softmax_precision must be float types")
    return FLOAT64 if FLOAT64 in (keys, values, softmax) else keys if keys == values else FLOAT32


def _mask_as_bias(mask: Tensor, total: Dim, dtype: DType) -> Tensor:
    """Converts a bool or numeric mask to an additive bias of rank 4, padded with -inf to `total` keys."""
    p.expect_rank("attn_mask", mask, 0, 1, 2, 3, 4)
    if mask.dtype == BOOL:
        mask = p.where(mask, p.scalar(0, dtype), -math.inf)
    elif mask.dtype not in dtypes.FLOATS:
        mask = p.cast(mask, dtypes.widened(dtype))
    if mask.rank == 0:
        return p.broadcast(mask, (1, 1, 1, total))
    mask = p.reshape(mask, (1,) * (4 - mask.rank) + mask.shape)
    if mask.shape[3] >= total:
        return mask
    return p.concat([mask, p.full((*mask.shape[:3], total - mask.shape[3]), -math.inf, mask.dtype)], 3)


def _checked_key_lengths(lengths: Tensor, batch: Dim, total: Dim) -> Tensor:
    p.expect_type("nonpad_kv_seqlen", lengths, INT64)
    p.expect_shape("nonpad_kv_seqlen", lengths, (batch,))
    fits = (lengths >= 0) & (lengths <= total)
    return p.cast(p.require(lengths, fits, "nonpad_kv_seqlen does not fit the keys"), INT32)
