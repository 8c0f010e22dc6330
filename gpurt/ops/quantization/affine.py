"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT8_E8M0, FLOAT32, FLOAT64, INT16, INT32, UINT8, UINT16
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor, qdq
from gpurt.prims.centered_integers import backend_centers_integers, quantize_dynamically
from gpurt.prims.quantization import INT8_TYPES, from_quantized, to_quantized

_QUANTIZED_TYPES = INT8_TYPES | {INT16, UINT16} | dtypes.NARROW - {FLOAT8_E8M0}
_REALS = dtypes.HALVES | {FLOAT32}


def required(name: str, x: Tensor | None) -> Tensor:
    """Returns an input that is required although it follows an optional one, and raises if it is missing."""
    if x is None:
        raise errors.InvalidGraph(f"{name} is required")
    return x


def repeat_per_block(per_block: Tensor, axis: int, length: Dim, block_size: Dim) -> Tensor:
    """Repeats each entry along `axis` for the elements of its block."""
    if per_block.shape[axis] == 1:
        return per_block
    before, blocks, after = per_block.shape[:axis], per_block.shape[axis], per_block.shape[axis + 1 :]
    repeated = p.broadcast(p.unsqueeze(per_block, axis + 1), (*before, blocks, block_size, *after))
    return p.narrow(p.reshape(repeated, (*before, blocks * block_size, *after)), axis, 0, length)


def align_parameter(
    name: str, parameter: Tensor, x: Tensor, axis: int | None = None, block_size: int = 0
) -> Tensor:
    """Shapes scales or zero points to broadcast over `x`: per tensor, or per index or block of `axis`."""
    if parameter.size == 1 and (parameter.rank <= 1 or not block_size):
        return p.reshape(parameter, ())
    p.expect(axis is not None, f"{name} has shape {dims.show(parameter.shape)}, but must be a scalar")
    axis = p.normal_axis(axis or 0, x.rank)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not block_size:
        p.expect_shape(name, parameter, (length,))
        return p.reshape(parameter, (length, *[1] * len(after)))
    p.expect(block_size > 0, f"block_size must not be negative, but is {block_size}")
    p.expect_shape(name, parameter, (*before, (length + block_size - 1) // block_size, *after))
    return repeat_per_block(parameter, axis, length, block_size)


@operator("QuantizeLinear", since=23)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    p.expect_type("x", x, _REALS, INT32)
    p.expect_type("the scale", scale, _REALS, INT32, FLOAT8_E8M0)
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    p.expect(dtype in _QUANTIZED_TYPES, f"cannot quantize to {dtypes.type_name(dtype)}")
    if zero is not None:
        p.expect_type("the zero point", zero, dtype)
        zero = align_parameter("the zero point", zero, x, axis, block_size)
    # A type that cannot hold a quotient gives way to one that holds all of its own values.
    real = dtypes.from_onnx(precision) if precision else scale.dtype
    real = {INT32: FLOAT64, FLOAT8_E8M0: FLOAT32}.get(real, real)
    p.expect(real in dtypes.FLOATS, f"cannot divide in {dtypes.type_name(real)}")
    x, scale = p.convert(x, real), p.convert(align_parameter("the scale", scale, x, axis, block_size), real)
    if (y := qdq.try_requantize(x, scale, zero, dtype)) is not None:
        return y
    return to_quantized(
        p.widen(p.round_to(p.round_to(x, real) / scale, real)), zero, dtype, saturate=bool(saturate)
    )


@operator("QuantizeLinear", since=10)
def quantize_in_float32(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    """QuantizeLinear before opset 23, which leaves the precision open. onnxruntime divides in float32."""
    return quantize_linear(
        x,
        p.widen(scale),
        zero,
        axis=axis,
        block_size=block_size,
        output_dtype=output_dtype,
        saturate=saturate,
    )


@operator("DequantizeLinear", since=10)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    p.expect_type("x", x, _QUANTIZED_TYPES, INT32)
    p.expect_type("the scale", scale, _REALS, FLOAT8_E8M0)
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else scale.dtype
    p.expect(dtype in _REALS, f"cannot dequantize to {dtypes.type_name(dtype)}")
    if zero is not None:
        p.expect_type("the zero point", zero, x.dtype)
        zero = align_parameter("the zero point", zero, x, axis, block_size)
    return p.cast(from_quantized(x, align_parameter("the scale", scale, x, axis, block_size), zero), dtype)


@operator("QuantizeLinear", domain=MICROSOFT)
def microsoft_quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return quantize_in_float32(x, scale, zero, axis=axis)


@operator("DequantizeLinear", domain=MICROSOFT)
def microsoft_dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return dequantize_linear(x, scale, zero, axis=axis)


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    p.expect_type("x", x, FLOAT32)
    if x.constant is None and backend_centers_integers():
        return quantize_dynamically(x)
    lowest, highest = (p.reshape(p.reduce(op, x, range(x.rank)), ()) for op in ("min", "max"))
    span = p.maximum(highest, 0) - p.minimum(lowest, 0)
    scale = p.where(p.equal(span, 0), 1, span / 255)
    zero = to_quantized(-lowest / scale, None, UINT8)  # which saturates to 0 if all are positive
    return to_quantized(x / scale, zero, UINT8), scale, zero
