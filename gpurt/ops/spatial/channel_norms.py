"""Norms of [images, channels, ...]. Statistics are float32 or wider, whatever `stash_type` allows."""

from collections.abc import Sequence

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import DType
from gpurt.ops.activations import swish
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.ops.spatial.windows import WindowSpec, to_channels_first, to_channels_last
from gpurt.prims import Tensor
from gpurt.prims.group_norm import group_normalize
from gpurt.prims.pools import pool


def _channel_count(x: Tensor) -> Dim:
    p.expect_type("the input", x, dtypes.FLOATS)
    p.expect(x.rank >= 2, f"the input has shape {dims.show(x.shape)}, but needs two axes or more")
    return x.shape[1]


def _by_channel(name: str, vector: Tensor, x: Tensor, dtype: DType) -> Tensor:
    """Shapes a per-channel vector to broadcast over `x` [images, channels, ...], as `dtype`."""
    p.expect_shape(name, vector, (_channel_count(x),))
    return p.reshape(p.cast(vector, dtype), (x.shape[1], *[1] * (x.rank - 2)))


def _mean_and_variance(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    mean = p.mean(x, axes)
    centered = p.widen(x) - mean
    return mean, p.mean(centered * centered, axes)


def _batch_normalize(
    x: Tensor, parameters: Sequence[Tensor], epsilon: float, momentum: float, training: bool
) -> tuple[Tensor, ...]:
    """Applies batch norm with (scale, bias, mean, variance). Training also returns the running statistics."""
    images = p.unsqueeze(x, 1) if x.rank == 1 else x
    types = {tensor.dtype for tensor in (x, *parameters)}
    wide = dtypes.FLOAT64 if dtypes.FLOAT64 in types else dtypes.FLOAT32
    names = ("the scale", "the bias", "the mean", "the variance")
    named = zip(names, parameters, strict=True)
    scale, bias, mean, variance = (_by_channel(name, vector, images, wide) for name, vector in named)
    images = p.cast(images, wide)
    if not training:
        # With constant parameters this leaves a multiply and an add, which join a convolution's epilogue.
        factor = scale / p.sqrt(variance + epsilon)
        return (p.reshape(p.cast(images * factor + (bias - mean * factor), x.dtype), x.shape),)
    moments = _mean_and_variance(images, [0, *range(2, images.rank)])
    y = (images - moments[0]) * (scale / p.sqrt(moments[1] + epsilon)) + bias
    running = (
        p.cast(p.reshape(old * momentum + new * (1 - momentum), given.shape), given.dtype)
        for old, new, given in zip((mean, variance), moments, parameters[2:], strict=True)
    )
    return p.reshape(p.cast(y, x.dtype), x.shape), *running


@operator("BatchNormalization", since=7)
def batch_normalization_by_outputs(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    """BatchNormalization before opset 14, where more than one output asks for training."""
    if any(used_outputs[3:]):
        raise errors.NotImplemented("ONNX does not define the values of saved_mean and saved_var")
    parameters, training = (scale, bias, mean, variance), any(used_outputs[1:])
    if spatial or x.rank < 3:
        return _batch_normalize(x, parameters, epsilon, momentum, training)
    # Each position of each channel has parameters of its own.
    rows = p.reshape(x, (x.shape[0], dims.product(x.shape[1:])))
    flat = [p.reshape(each, (each.size,)) for each in parameters]
    y, *running = _batch_normalize(rows, flat, epsilon, momentum, training)
    return p.reshape(y, x.shape), *(p.reshape(each, mean.shape) for each in running)


@operator("BatchNormalization", since=14)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    return _batch_normalize(x, (scale, bias, mean, variance), epsilon, momentum, bool(training_mode))


def _group_normalize(x: Tensor, scale: Tensor, bias: Tensor, groups: Dim, epsilon: float) -> Tensor:
    """Applies group norm with a per-channel scale and bias. The result is float32 or wider."""
    channels, wide = _channel_count(x), dtypes.widened(x.dtype)
    fits = groups >= 1 and channels % groups == 0
    p.expect(
        fits, f"cannot split the channels of {dims.show(x.shape)} into {dims.traced_value(groups)} groups"
    )
    y = group_normalize(x, groups, epsilon)
    return y * _by_channel("the scale", scale, x, wide) + _by_channel("the bias", bias, x, wide)


@operator("InstanceNormalization", since=6)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    """InstanceNormalization. Between reshapes, with scale 1 and bias 0, it is PyTorch's group norm."""
    groups, images = _channel_count(x), p.unreshaped(x)
    is_group_norm = (
        images.rank >= 2
        and dims.same(images.shape[0], x.shape[0])
        and _is_filled_with(scale, 1, groups)
        and _is_filled_with(bias, 0, groups)
        and dims.always_multiple(images.shape[1], int(groups))
    )
    if is_group_norm:
        return p.reshape(p.cast(group_normalize(images, groups, epsilon), x.dtype), x.shape)
    return p.cast(_group_normalize(x, scale, bias, max(groups, 1), epsilon), x.dtype)


def _is_filled_with(vector: Tensor, value: int, length: Dim) -> bool:
    is_known = vector.constant is not None and vector.size > 0 and dims.same_shape(vector.shape, (length,))
    return is_known and bool((p.known_value(vector) == value).all())


@operator("GroupNormalization", since=18)
def group_normalization_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    """GroupNormalization before opset 21, where a group's channels share one scale and one bias."""

    def repeated(name: str, vector: Tensor) -> Tensor:
        p.expect_shape(name, vector, (num_groups,))
        table = p.broadcast(p.unsqueeze(vector, 1), (num_groups, _channel_count(x) // max(num_groups, 1)))
        return p.reshape(table, (table.size,))

    y = _group_normalize(x, repeated("the scale", scale), repeated("the bias", bias), num_groups, epsilon)
    return p.cast(y, x.dtype)


@operator("GroupNormalization", since=21)
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return p.cast(_group_normalize(x, scale, bias, num_groups, epsilon), x.dtype)


def _activated_group_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, groups: int, epsilon: float, activation: int, channels_last: int
) -> Tensor:
    p.expect(activation in (0, 1), f"activation must be 0 or 1, not {activation}")
    y = _group_normalize(to_channels_first(x) if channels_last else x, gamma, beta, groups, epsilon)
    y = to_channels_last(y) if channels_last else y
    return swish(y) if activation else y


@operator("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    p.expect_rank("the input", x, 4)
    return p.cast(_activated_group_norm(x, gamma, beta, groups, epsilon, activation, channels_last), x.dtype)


@operator("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    p.expect_rank("the input", x, 4)
    images, channels = x.shape[0], x.shape[3 if channels_last else 1]
    one_pixel = (1, 1, channels) if channels_last else (channels, 1, 1)
    p.expect_shape("skip", skip, x.shape, (images, *one_pixel), (images, channels))
    total = p.widen(x) + p.widen(skip if skip.rank == 4 else p.reshape(skip, (images, *one_pixel)))
    if bias is not None:
        p.expect_shape("the bias", bias, (channels,))
        total = total + p.widen(p.reshape(bias, one_pixel))
    y = _activated_group_norm(total, gamma, beta, groups, epsilon, activation, channels_last)
    return p.cast(y, x.dtype), p.cast(total, x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    p.expect(size >= 1, f"size must be at least 1, not {size}")
    channels, wide = _channel_count(x), p.widen(x)
    squares = p.reshape(wide * wide, (x.shape[0], 1, channels, dims.product(x.shape[2:])))
    sliding = WindowSpec.checked(2, (size, 1), None, None, ((size - 1) // 2, 0, size // 2, 0))
    sums = p.reshape(pool("sum", squares, sliding.window_over(squares.shape[2:])), x.shape)
    return p.cast(wide / p.elementwise("power", sums * (alpha / size) + bias, beta), x.dtype)


@operator("MeanVarianceNormalization")  # before opset 9 it is onnxruntime's own
def mean_variance_normalization_of_images(
    x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1
) -> Tensor:
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    if normalize_variance:
        return mean_variance_normalization(x, axes=axes)
    p.expect_type("the input", x, dtypes.FLOATS)
    return p.cast(p.widen(x) - _mean_and_variance(x, axes)[0], x.dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    p.expect_type("the input", x, dtypes.FLOATS)
    mean, variance = _mean_and_variance(x, axes or range(x.rank))
    return p.cast((p.widen(x) - mean) / (p.sqrt(variance) + epsilon), x.dtype)
