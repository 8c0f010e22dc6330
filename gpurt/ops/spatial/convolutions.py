"""Convolutions."""

from collections.abc import Sequence

from gpurt import dims
from gpurt import prims as p
from gpurt.ops import activations
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.ops.spatial.windows import WindowSpec, per_axis, spatial_shape, to_channels_first, to_channels_last
from gpurt.prims import Tensor, qdq
from gpurt.prims.convolutions import convolve


def checked_kernel(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    stated: Sequence[int] | None,
    group: int,
    transposed: bool,
) -> tuple[int, ...]:
    """Checks that a convolution's operands fit each other, and returns the kernel's spatial shape."""
    p.expect_rank("the weight", weights, 2 + len(spatial_shape(x)))
    p.expect(group >= 1, f"group must be at least 1, not {group}")
    whole, part = weights.shape[0], weights.shape[1] * group
    inputs, outputs = (whole, part) if transposed else (part, whole)
    p.expect(
        x.shape[1] == inputs and whole % group == 0,
        f"weights of shape {dims.show(weights.shape)} with group = {group} "
        f"do not fit an input of shape {dims.show(x.shape)}",
    )
    if bias is not None:
        p.expect_shape("the bias", bias, (outputs,))
    kernel = tuple(map(int, weights.shape[2:]))
    p.expect(not stated or tuple(stated) == kernel, f"kernel_shape is not the weights' {list(kernel)}")
    return kernel


def _conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    auto_pad: str,
    dilations: Sequence[int] | None,
    group: int,
    kernel_shape: Sequence[int] | None,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> Tensor:
    kernel = checked_kernel(x, weights, bias, kernel_shape, group, transposed=False)
    window = WindowSpec.checked(len(kernel), kernel, strides, dilations, pads, auto_pad).window_over(
        x.shape[2:]
    )
    return qdq.convolve(x, weights, bias, window, group)


@operator("Conv")
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    return _conv(x, weights, bias, auto_pad, dilations, group, kernel_shape, pads, strides)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    kernel = checked_kernel(x, weights, bias, kernel_shape, group, transposed=True)
    rank = len(kernel)
    if output_shape and len(output_shape) == x.rank:  # some exporters include the batch and the channels
        output_shape = output_shape[2:]
    window = WindowSpec.checked(rank, kernel, strides, dilations, pads, auto_pad).transposed(
        x.shape[2:],
        per_axis("output_padding", output_padding, rank, 0),
        per_axis("output_shape", output_shape, rank, 0) if output_shape else None,
    )
    return convolve(x, weights, bias, window, groups=group, transposed=True)


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    y = _conv(x, weights, bias, auto_pad, dilations, group, kernel_shape, pads, strides)
    if residual is not None:
        p.expect_shape("the residual", residual, y.shape)
        y = y + residual
    return activations.apply_named(y, activation, activation_params) if activation else y


@operator("NhwcConv", domain=MICROSOFT)
def nhwc_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Conv with the input, the weights and the output all channels last."""
    p.expect_rank("the weight", weights, 2 + len(spatial_shape(x)))
    x, weights = to_channels_first(x), to_channels_first(weights)
    return to_channels_last(_conv(x, weights, bias, auto_pad, dilations, group, kernel_shape, pads, strides))
