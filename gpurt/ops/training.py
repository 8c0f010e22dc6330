"""Losses, and the update steps of `ai.onnx.preview.training`."""

from collections.abc import Callable, Sequence

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.ops.activations import log_softmax
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.generic import gather_along

_TRAINING = "ai.onnx.preview.training"


@operator("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    x: Tensor,
    target: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    p.expect(reduction in ("none", "sum", "mean"), f"reduction must be none, sum or mean, not {reduction!r}")
    p.expect(x.rank >= 2, f"the input has shape {dims.show(x.shape)}, but needs two axes or more")
    p.expect_type("the target", target, dtypes.INDICES)
    p.expect_shape("the target", target, (x.shape[0], *x.shape[2:]))
    target = p.cast(target, dtypes.INT64)
    ignored = (
        p.full(target.shape, False, dtypes.BOOL) if ignore_index is None else p.equal(target, ignore_index)
    )
    target = p.where(ignored, 0, target)
    target = p.require(target, (target >= 0) & (target < x.shape[1]), "a target is not one of the classes")
    losses = -p.widen(p.reshape(gather_along(x, p.unsqueeze(target, 1), 1), target.shape))
    shares = p.cast(~ignored, losses.dtype)
    if weights is not None:
        p.expect_shape("the weights", weights, (x.shape[1],))
        shares = p.where(ignored, 0, p.cast(p.gather(weights, target), losses.dtype))
    losses = p.where(ignored, 0, losses * shares)
    if reduction == "none":
        return p.cast(losses, x.dtype)
    total = p.reduce("sum", losses, range(losses.rank))
    total = total / p.reduce("sum", shares, range(shares.rank)) if reduction == "mean" else total
    return p.cast(p.reshape(total, ()), x.dtype)


@operator("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(p.widen(scores), axis=1)
    loss = negative_log_likelihood(logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return p.cast(loss, scores.dtype), p.cast(logs, scores.dtype)


def _as_float64_scalar(scalar: Tensor) -> Tensor:
    return p.cast(p.reshape(scalar, ()), dtypes.FLOAT64)


def _update_each(
    step: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], *, kinds: int
) -> tuple[Tensor, ...]:
    """Applies an optimiser `step` to each parameter. Inputs and outputs are grouped by kind, as in ONNX."""
    count, rest = divmod(len(tensors), kinds)
    p.expect(count > 0 and rest == 0, f"{len(tensors)} tensors are not {kinds} for each that is optimised")
    results = [step(*tensors[index::count]) for index in range(count)]
    return tuple(tensor for kind in zip(*results, strict=True) for tensor in kind)


@operator("Adagrad", domain=_TRAINING)
def adagrad(
    rate: Tensor,
    time: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Tensor, ...]:
    rate = _as_float64_scalar(rate) / (1 + _as_float64_scalar(time) * decay_factor)

    def step(x: Tensor, gradient: Tensor, squares: Tensor) -> Sequence[Tensor]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        return x - p.cast(rate, x.dtype) * gradient / (p.sqrt(squares) + epsilon), squares

    return _update_each(step, tensors, kinds=3)


@operator("Adam", domain=_TRAINING)
def adam(
    rate: Tensor,
    time: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Tensor, ...]:
    time = _as_float64_scalar(time)
    correction = p.sqrt(1 - p.elementwise("power", beta, time)) / (1 - p.elementwise("power", alpha, time))
    rate = _as_float64_scalar(rate) * p.where(time > 0, correction, 1)

    def step(x: Tensor, gradient: Tensor, velocity: Tensor, squares: Tensor) -> Sequence[Tensor]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        x = x - p.cast(rate, x.dtype) * velocity / (p.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * x, velocity, squares

    return _update_each(step, tensors, kinds=4)


@operator("Momentum", domain=_TRAINING)
def momentum(
    rate: Tensor,
    time: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Tensor, ...]:
    p.expect(mode in ("standard", "nesterov"), f"mode must be standard or nesterov, not {mode!r}")

    def step(x: Tensor, gradient: Tensor, velocity: Tensor) -> Sequence[Tensor]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + p.where(_as_float64_scalar(time) > 0, beta * gradient, gradient)
        direction = gradient + alpha * velocity if mode == "nesterov" else velocity
        return x - p.cast(_as_float64_scalar(rate), x.dtype) * direction, velocity

    return _update_each(step, tensors, kinds=3)
