"""Small operators of onnxruntime's own: some that its optimiser emits, and some that ONNX once had."""

from collections.abc import Sequence

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.ops.activations import computed_in_float32, gelu, softplus, swish
from gpurt.ops.indexing import slice_
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor


@operator("MemcpyFromHost")
@operator("MemcpyToHost")
def memcpy(x: Tensor) -> Tensor:
    """The identity. Models optimised for a GPU by onnxruntime have these nodes, but gpurt places its own."""
    return x


@operator("BiasAdd", domain=MICROSOFT)
@computed_in_float32
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    p.expect_shape("the bias", bias, x.shape[-1:])
    p.expect_shape("skip", skip, x.shape)
    return x + bias + skip


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    dtype = p.common_type([x, bias])
    p.expect(x.rank >= 1 and x.shape[-1] % 2 == 0, f"cannot halve the last axis of {dims.show(x.shape)}")
    p.expect_shape("the bias", bias, x.shape[-1:])
    half = x.shape[-1] // 2
    # Slicing before the sums keeps the whole formula in one chain.
    value, gate = (
        p.widen(p.narrow(x, -1, start, half)) + p.widen(p.narrow(bias, 0, start, half)) for start in (0, half)
    )
    return p.cast(value * gelu(gate), dtype)


@operator("BiasSoftmax", domain=MICROSOFT)
@computed_in_float32
def bias_softmax(x: Tensor, bias: Tensor, *, is_inner_broadcast: int, axis: int = 1) -> Tensor:
    """Softmax of `x + bias` over the axes from `axis` on. Bias rows repeat consecutively or cyclically."""
    length = dims.product(x.shape[p.normal_axis(axis, x.rank) :])
    if x.size == 0:
        return x
    fits = bias.size > 0 and bias.size % length == 0 and x.size % bias.size == 0
    p.expect(fits, f"a bias of shape {dims.show(bias.shape)} does not fit {dims.show(x.shape)}")
    rows, repeats = bias.size // length, x.size // bias.size
    grouped = p.reshape(x, (rows, repeats, length) if is_inner_broadcast else (repeats, rows, length))
    bias = p.reshape(bias, (rows, 1, length) if is_inner_broadcast else (rows, length))
    return p.reshape(p.softmax(grouped + bias), x.shape)


@operator("SwiGLU", domain=MICROSOFT)
def clamped_swi_glu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
    round_activation: int = 0,
) -> Tensor:
    if up is None:
        is_even = gate.rank >= 1 and gate.shape[-1] % 2 == 0
        p.expect(is_even, f"cannot halve the last axis of {dims.show(gate.shape)}")
        half = gate.shape[-1] // 2
        gate, up = p.narrow(gate, -1, 0, half), p.narrow(gate, -1, half, half)
    dtype = p.common_type([gate, up])
    p.expect_shape("up", up, gate.shape)
    gate, up = p.widen(gate), p.widen(up)
    if limit > 0:
        gate, up = p.minimum(gate, limit), p.clip(up, -limit, limit)
    gate = swish(gate, alpha=activation_alpha)
    gate = p.widen(p.cast(gate, dtype)) if round_activation else gate
    return p.cast(gate * (up + activation_beta if activation_beta else up), dtype)


@operator("ScaledSiLU", domain=MICROSOFT)
def scaled_silu(x: Tensor, scale: Tensor | None = None, *, alpha: float = 1.0) -> Tensor:
    """SiLU of a scaled `x`. By its definition, each step is rounded to the dtype of `x`."""
    wide = p.widen(x)
    scaled = p.cast(wide * (alpha if scale is None else p.cast(p.reshape(scale, ()), wide.dtype)), x.dtype)
    return scaled * p.sigmoid(scaled)


@operator("CDist", domain=MICROSOFT)
def cdist(a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    """Returns pairwise distances by one matmul, in float64 because the terms cancel for close points."""
    p.expect(
        metric in ("euclidean", "sqeuclidean"), f"metric must be euclidean or sqeuclidean, not {metric!r}"
    )
    dtype = p.common_type([a, b])
    p.expect_rank("A", a, 2)
    p.expect_rank("B", b, 2)
    a, b = p.cast(a, dtypes.FLOAT64), p.swap_axes(p.cast(b, dtypes.FLOAT64))
    squares = p.maximum(p.reduce("sum", a * a, [1]) + p.reduce("sum", b * b, [0]) - 2 * p.matmul(a, b), 0)
    return p.cast(p.sqrt(squares) if metric == "euclidean" else squares, dtype)


@operator("Affine", allows_unknown_attributes=True)
@computed_in_float32
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@operator("Scale", allows_unknown_attributes=True)
@computed_in_float32
def scale_(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@operator("ScaledTanh", allows_unknown_attributes=True)
@computed_in_float32
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * p.tanh(beta * x)


@operator("ParametricSoftplus", allows_unknown_attributes=True)
@computed_in_float32
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * softplus(beta * x)


@operator("ImageScaler", allows_unknown_attributes=True)
@computed_in_float32
def image_scaler(x: Tensor, *, bias: Sequence[float], scale: float = 1.0) -> Tensor:
    p.expect_rank("the input", x, 4)
    p.expect(len(bias) == x.shape[1], f"{len(bias)} biases do not fit the shape {dims.show(x.shape)}")
    return x * scale + p.reshape(p.literal(bias, x.dtype), (len(bias), 1, 1))


@operator("Crop", allows_unknown_attributes=True)
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """Crops images by `border` (left, top, right, bottom), or to the height and width in `scale`."""
    p.expect_rank("the input", x, 4)
    p.expect(len(border) == 4 and len(scale) in (0, 2), "border must have four values, and scale two")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        kept = scale[axis - 2] if scale else x.shape[axis] - before - after
        fits = before >= 0 and 0 <= kept <= x.shape[axis] - before
        p.expect(fits, f"the part to keep is not within the shape {dims.show(x.shape)}")
        x = p.narrow(x, axis, before, kept)
    return x


@operator("DynamicSlice", allows_unknown_attributes=True)
def dynamic_slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None) -> Tensor:
    return slice_(x, starts, ends, axes)
