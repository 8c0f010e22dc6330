"""onnxruntime's one-token attention operators, which follow beams through a cache indirection.

Keys are stored as [batch, heads, length, head size], as on onnxruntime's CPU provider. Its CUDA kernels
interleave them, which shows only to a caller who fills a cache for those kernels.
"""

from collections.abc import Sequence

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.ops.attention.multi_head import MultiHeadMasking, attend_to_projection, multi_head_attention
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor


@operator("DecoderMaskedMultiHeadAttention", domain=MICROSOFT)
def decoder_masked_multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    mask_index: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    beam_width: Tensor | None = None,  # the cache indirection's shape has it too
    cache_indirection: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    output_qk: int = 0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    _expect_one_token("query", query)
    if key is None and value is None:
        query, key, value = _split_projection(query)
    if past_key is None:  # cross-attention, where all beams have the same keys
        cache_indirection = None
    elif past_present_share_buffer and past_sequence_length is None:
        raise errors.InvalidArgument("past_present_share_buffer needs past_sequence_length")
    return multi_head_attention(
        query,
        key,
        value,
        bias,
        mask_index,
        attention_bias,
        past_key,
        past_value,
        past_sequence_length if past_present_share_buffer else None,
        cache_indirection,
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=mask_filter_value,
        used_outputs=used_outputs,
    )


@operator("DecoderMaskedSelfAttention", domain=MICROSOFT)
def decoder_masked_self_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    beam_width: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
) -> tuple[Tensor, ...]:
    if past is None or past_sequence_length is None or not past_present_share_buffer:
        raise errors.InvalidArgument("it needs past, past_sequence_length and past_present_share_buffer")
    _expect_one_token("the input", x)
    p.expect_rank("weights", weights, 2)
    p.expect_shape("bias", bias, weights.shape[1:])
    return attend_to_projection(
        p.matmul(x, weights) + bias,
        MultiHeadMasking(mask_index, attention_bias, mask_filter_value, 0, scale),
        past,
        past_sequence_length,
        cache_indirection,
        num_heads=num_heads,
        rotated=0 if do_rotary else None,
        needs_present=True,
    )


def _expect_one_token(name: str, x: Tensor) -> None:
    p.expect(x.rank == 3 and x.shape[1] == 1, f"{name} is {dims.show(x.shape)}, not [batch, 1, hidden]")


def _split_projection(packed: Tensor) -> list[Tensor]:
    """Splits [batch, 1, 3 * hidden] into query, key and value."""
    hidden, rest = divmod(int(packed.shape[2]), 3)
    p.expect(rest == 0, f"{packed.shape[2]} columns do not split into query, key and value")
    return [p.narrow(packed, 2, index * hidden, hidden) for index in range(3)]
