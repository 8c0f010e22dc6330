"""onnxruntime's Attention, with a projection of 8-bit values."""

from collections.abc import Sequence

from gpurt import errors
from gpurt import prims as p
from gpurt.ops.attention.multi_head import MultiHeadMasking, attend_to_projection
from gpurt.ops.quantization.affine import align_parameter
from gpurt.ops.quantization.linear import matmul_integer_to_float
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor


@operator("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    if past_present_share_buffer and past is not None:
        raise errors.InvalidArgument("past_present_share_buffer needs a past length, and QAttention has none")
    p.expect_rank("the input", x, 3)
    p.expect_rank("weights", weights, 2)
    x_scale = align_parameter("input_scale", x_scale, x)
    weight_scale = align_parameter("weight_scale", weight_scale, weights, 1)
    return attend_to_projection(
        matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias),
        MultiHeadMasking(mask_index, None, mask_filter_value, unidirectional, scale),
        past,
        num_heads=num_heads,
        rotated=0 if do_rotary else None,
        needs_present=any(used_outputs[1:]),
    )
