"""onnxruntime's QLinear operators: each is a float operator between a dequantization and a quantization."""

from collections.abc import Sequence

from gpurt import dims
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, DType
from gpurt.ops import activations
from gpurt.ops.quantization.affine import align_parameter, required
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.ops.spatial import pools
from gpurt.ops.spatial.windows import to_channels_first, to_channels_last
from gpurt.prims import Tensor
from gpurt.prims.quantization import INT8_TYPES, from_quantized, to_quantized


def _checked_scale_and_zero(
    x: Tensor, dtype: DType, scale: Tensor | None, zero: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    scale = required("a scale", scale)
    p.expect_type("a scale", scale, FLOAT32)
    if zero is not None:
        p.expect_type("a zero point", zero, dtype)
    scale = align_parameter("a scale", scale, x)
    return scale, None if zero is None else align_parameter("a zero point", zero, x)


def _dequantize(x: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    p.expect_type("an input", x, INT8_TYPES)
    return from_quantized(x, *_checked_scale_and_zero(x, x.dtype, scale, zero))


def _quantize(y: Tensor, dtype: DType, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    scale, zero = _checked_scale_and_zero(y, dtype, scale, zero)
    return to_quantized(y / scale, zero, dtype)


def channels_first(x: Tensor, channels_last: int) -> Tensor:
    """Permutes the input to channels first, if the node's `channels_last` is set."""
    p.expect(x.rank >= 3, f"the input has shape {dims.show(x.shape)}, but needs three axes or more")
    return to_channels_first(x) if channels_last else x


def channels_restored(y: Tensor, channels_last: int) -> Tensor:
    """Permutes the result back to channels last, if the node's `channels_last` is set."""
    return to_channels_last(y) if channels_last else y


def _register_binary(name: str, op: str) -> None:
    @operator(name, domain=MICROSOFT)
    def binary(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None = None,
        b: Tensor | None = None,
        b_scale: Tensor | None = None,
        b_zero: Tensor | None = None,
        y_scale: Tensor | None = None,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        b = required("B", b)
        y = p.elementwise(op, _dequantize(a, a_scale, a_zero), _dequantize(b, b_scale, b_zero))
        return _quantize(y, p.common_type([a, b]), y_scale, y_zero)


_register_binary("QLinearAdd", "add")
_register_binary("QLinearMul", "multiply")


@operator("QLinearSigmoid", domain=MICROSOFT)
def sigmoid(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
) -> Tensor:
    return _quantize(p.sigmoid(_dequantize(x, x_scale, x_zero)), x.dtype, y_scale, y_zero)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _quantize(
        activations.leaky_relu(_dequantize(x, x_scale, x_zero), alpha=alpha), x.dtype, y_scale, y_zero
    )


@operator("QLinearSoftmax", domain=MICROSOFT)
def softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    real, axis = _dequantize(x, x_scale, x_zero), p.normal_axis(axis, x.rank)
    if opset < 13:  # over all the axes from `axis` on
        real = p.reshape(real, (*x.shape[:axis], dims.product(x.shape[axis:])))
    return _quantize(p.reshape(activations.softmax(real, axis=axis), x.shape), x.dtype, y_scale, y_zero)


@operator("QLinearConcat", domain=MICROSOFT)
def concat(y_scale: Tensor, y_zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    p.expect(len(inputs) % 3 == 0, "each input needs a scale and a zero point")
    parts = [_dequantize(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    dtype = p.common_type(inputs[::3])
    return p.concat([_quantize(part, dtype, y_scale, y_zero) for part in parts], axis)


@operator("QLinearWhere", domain=MICROSOFT)
def where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    y = p.where(condition, _dequantize(a, a_scale, a_zero), _dequantize(b, b_scale, b_zero))
    return _quantize(y, p.common_type([a, b]), y_scale, y_zero)


@operator("QLinearReduceMean", domain=MICROSOFT)
def reduce_mean(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Tensor:
    axes = p.normal_axes(axes or range(x.rank), x.rank)
    y = _quantize(p.mean(_dequantize(x, x_scale, x_zero), axes), x.dtype, y_scale, y_zero)
    return y if keepdims else p.reshape(y, [dim for axis, dim in enumerate(y.shape) if axis not in axes])


@operator("QLinearAveragePool", domain=MICROSOFT)
def average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    y = pools.average_pool(
        channels_first(_dequantize(x, x_scale, x_zero), channels_last),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return channels_restored(_quantize(y, x.dtype, y_scale, y_zero), channels_last)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, y_scale: Tensor, y_zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    y = pools.global_average_pool(channels_first(_dequantize(x, x_scale, x_zero), channels_last))
    return channels_restored(_quantize(y, x.dtype, y_scale, y_zero), channels_last)
