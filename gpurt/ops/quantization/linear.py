"""Matmuls and convolutions of 8-bit values. Their sums are exact."""

from collections.abc import Sequence

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, INT32
from gpurt.ops.linear import drop_vector_axes, matmul
from gpurt.ops.quantization.affine import align_parameter, dynamic_quantize_linear, required
from gpurt.ops.quantization.layers import channels_first, channels_restored
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.ops.spatial.convolutions import checked_kernel
from gpurt.ops.spatial.windows import WindowSpec
from gpurt.prims import Tensor
from gpurt.prims.quantization import (
    INT8_TYPES,
    from_quantized,
    integer_convolve,
    integer_matmul,
    to_quantized,
)

_ROWS, _COLUMNS = -2, -1


def _per_row_or_column(name: str, parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """Shapes a scale or zero point to broadcast over the matrix `x`: per tensor, or per row or column."""
    if parameter.rank <= 1 or parameter.size == 1:
        return align_parameter(name, parameter, x, axis if x.rank > 1 else None)
    shape = (*x.shape[:-1], 1) if axis == _ROWS else (*x.shape[:-2], 1, x.shape[-1])
    p.expect(
        p.broadcast_shapes(parameter.shape, shape) == shape,
        f"{name} has shape {dims.show(parameter.shape)}, which does not broadcast to {dims.show(shape)}",
    )
    return parameter


def _checked_zero_point(name: str, x: Tensor, zero: Tensor | None, axis: int) -> Tensor | None:
    if zero is None:
        return None
    p.expect_type(f"the zero point of {name}", zero, x.dtype)
    return _per_row_or_column(f"the zero point of {name}", zero, x, axis)


def _checked_scale(name: str, x: Tensor, scale: Tensor, axis: int) -> Tensor:
    p.expect_type(f"the scale of {name}", scale, dtypes.HALVES, FLOAT32)
    return p.widen(_per_row_or_column(f"the scale of {name}", scale, x, axis))


def _int32_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """Returns `(a - a_zero) @ (b - b_zero)` in int32, as a matrix even where an operand is a vector."""
    return integer_matmul(
        p.unsqueeze(a, 0) if a.rank == 1 else a,
        p.unsqueeze(b, 1) if b.rank == 1 else b,
        _checked_zero_point("A", a, a_zero, _ROWS),
        _checked_zero_point("B", b, b_zero, _COLUMNS),
    )


def _requantize(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor | None) -> Tensor:
    """Requantizes `sums`, whose scale is `scale`, to the output's scale and zero point."""
    y_zero = required("the output's zero point", y_zero)
    p.expect_type("the output's zero point", y_zero, INT8_TYPES, dtypes.FLOAT8S)
    steps = p.cast(sums, FLOAT32) * (scale / p.widen(align_parameter("the output's scale", y_scale, sums)))
    return to_quantized(steps, align_parameter("the output's zero point", y_zero, sums), y_zero.dtype)


@operator("MatMulInteger", since=10)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return drop_vector_axes(_int32_matmul(a, b, a_zero, b_zero), a, b)


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    a_scale, b_scale = _checked_scale("A", a, a_scale, _ROWS), _checked_scale("B", b, b_scale, _COLUMNS)
    if {a.dtype, b.dtype} <= INT8_TYPES:
        y = _requantize(_int32_matmul(a, b, a_zero, b_zero), a_scale * b_scale, y_scale, y_zero)
        return drop_vector_axes(y, a, b)
    for name, x in (("A", a), ("B", b)):
        p.expect_type(name, x, INT8_TYPES, dtypes.FLOAT8S)
    left = from_quantized(a, a_scale, _checked_zero_point("A", a, a_zero, _ROWS))
    right = from_quantized(b, b_scale, _checked_zero_point("B", b, b_zero, _COLUMNS))
    return _requantize(matmul(left, right), p.scalar(1, FLOAT32), y_scale, y_zero)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    dtype = p.common_type([a_scale, b_scale])
    # onnxruntime's optimiser moves a multiplier in here without asking which operand it belongs to.
    y = p.cast(_int32_matmul(a, b, a_zero, b_zero), FLOAT32) * (p.widen(a_scale) * p.widen(b_scale))
    if bias is not None:
        p.expect_shape("the bias", bias, y.shape[-1:])
        y = y + p.widen(bias)
    return drop_vector_axes(p.cast(y, dtype), a, b)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    quantized, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(quantized, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("QGemm", domain=MICROSOFT)
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    p.expect_rank("A", a, 2)
    p.expect_rank("B", b, 2)
    a, b = p.swap_axes(a) if transA else a, p.swap_axes(b) if transB else b
    sums = _int32_matmul(a, b, a_zero, b_zero)
    if c is not None:
        p.expect(p.broadcast_shapes(c.shape, sums.shape) == sums.shape, "C is larger than the product")
        sums = sums + c
    scale = alpha * _checked_scale("A", a, a_scale, _ROWS) * _checked_scale("B", b, b_scale, _COLUMNS)
    return p.cast(sums, FLOAT32) * scale if y_scale is None else _requantize(sums, scale, y_scale, y_zero)


def _checked_conv_zero(name: str, x: Tensor, zero: Tensor | None, axis: int | None = None) -> Tensor | None:
    p.expect_type(name, x, INT8_TYPES)
    if zero is None:
        return None
    p.expect_type(f"the zero point of {name}", zero, x.dtype)
    return align_parameter(f"the zero point of {name}", zero, x, axis)


@operator("ConvInteger", since=10)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    x_zero, w_zero = _checked_conv_zero("x", x, x_zero), _checked_conv_zero("w", w, w_zero, axis=0)
    kernel = checked_kernel(x, w, None, kernel_shape, group, transposed=False)
    window = WindowSpec.checked(len(kernel), kernel, strides, dilations, pads, auto_pad).window_over(
        x.shape[2:]
    )
    return integer_convolve(x, w, x_zero, w_zero, window, group)


@operator("QLinearConv", since=10)
@operator("QLinearConv", domain=MICROSOFT)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    sums = conv_integer(
        *(channels_first(x, channels_last), w, x_zero, w_zero),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        p.expect_type("the bias", bias, INT32)
        p.expect_shape("the bias", bias, w.shape[:1])
        sums = sums + align_parameter("the bias", bias, sums, axis=1)
    x_scale = align_parameter("the scale of x", x_scale, x)
    scale = x_scale * align_parameter("the scale of w", w_scale, sums, axis=1)
    return channels_restored(_requantize(sums, scale, y_scale, y_zero), channels_last)
