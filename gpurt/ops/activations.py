"""Activation functions and softmax."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.ops import integers
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor, normalization
from gpurt.prims.arg_reduce import arg_reduce


def computed_in_float32(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorates an operator to compute half-precision inputs in float32, and round only its result."""

    @functools.wraps(formula)
    def widened(*inputs: Tensor | None, **attributes: Any) -> Tensor:
        dtype = p.common_type(x for x in inputs if x is not None)
        return p.cast(formula(*(None if x is None else p.widen(x) for x in inputs), **attributes), dtype)

    return widened


@operator("Relu", since=6)
def relu(x: Tensor) -> Tensor:
    return p.maximum(x, 0)


@operator("LeakyRelu", since=6)
@computed_in_float32
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return p.where(x < 0, x * alpha, x)


@operator("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return p.where(x < 0, x * slope, x)


@operator("Elu", since=6)
@computed_in_float32
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return p.where(x < 0, alpha * p.elementwise("expm1", x), x)


@operator("Celu", since=12)
@computed_in_float32
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return p.where(x < 0, alpha * p.elementwise("expm1", x / alpha), x)


@operator("Selu", since=6)
@computed_in_float32
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@operator("ThresholdedRelu")  # onnxruntime has it in every opset, ONNX from 10
@computed_in_float32
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return p.where(x > alpha, x, 0)


@operator("Shrink", since=9)
@computed_in_float32
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.dtype in dtypes.FLOATS else p.cast(x, dtypes.FLOAT64)
    if x.dtype in dtypes.INTEGERS and bias.is_integer():
        shift = integers.wrapped_literal(int(bias), x.dtype)
        raised, lowered = x + shift, x - shift
    else:
        raised, lowered = p.cast(real + bias, x.dtype), p.cast(real - bias, x.dtype)
    return p.where(real < -lambd, raised, p.where(real > lambd, lowered, 0))


@operator("Softsign")
@computed_in_float32
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@operator("HardSigmoid", since=6)
@computed_in_float32
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return p.clip(x * alpha + beta, 0, 1)


@operator("HardSwish", since=14)
@computed_in_float32
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Softplus")
@computed_in_float32
def softplus(x: Tensor) -> Tensor:
    return p.maximum(x, 0) + p.elementwise("log1p", p.exp(-abs(x)))


@operator("Mish", since=18)
@computed_in_float32
def mish(x: Tensor) -> Tensor:
    return x * p.tanh(softplus(x))


@operator("Swish", since=24)
@computed_in_float32
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * p.sigmoid(x if alpha == 1 else x * alpha)


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@operator("Gelu", since=20)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    p.expect(approximate in ("none", "tanh"), f"approximate must be none or tanh, not {approximate!r}")
    return p.elementwise("gelu_tanh" if approximate == "tanh" else "gelu", x)


@operator("Gelu", domain=MICROSOFT)
def exact_gelu(x: Tensor) -> Tensor:
    return gelu(x)


@operator("BiasGelu", domain=MICROSOFT)
@computed_in_float32
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(x + bias)


@operator("FastGelu", domain=MICROSOFT)
@computed_in_float32
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@operator("SwiGLU", since=28)
@computed_in_float32
def swi_glu(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    p.expect_shape("B", value, gate.shape)
    return swish(gate, alpha=alpha) * value


@operator("GeGLU", since=29)
@computed_in_float32
def ge_glu(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    p.expect_shape("B", value, gate.shape)
    return gelu(gate, approximate=approximate) * value


# What onnxruntime's optimiser folds into a GEMM or a convolution, with the names of its parameters.
_FUSED_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "Clip": (p.clip, ("low", "high")),
    "Elu": (elu, ("alpha",)),
    "HardSigmoid": (hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (hard_swish, ()),
    "LeakyRelu": (leaky_relu, ("alpha",)),
    "Relu": (relu, ()),
    "Selu": (selu, ("alpha", "gamma")),
    "Sigmoid": (p.sigmoid, ()),
    "Softplus": (softplus, ()),
    "Softsign": (softsign, ()),
    "Tanh": (p.tanh, ()),
    "ThresholdedRelu": (thresholded_relu, ("alpha",)),
}


def apply_named(x: Tensor, name: str, parameters: Sequence[float] | Mapping[str, float] = ()) -> Tensor:
    """Applies a fused operator's activation, given by name, with its parameters in order or by key."""
    p.expect_one_of("the activation", name, _FUSED_ACTIVATIONS)
    function, names = _FUSED_ACTIVATIONS[name]
    if not isinstance(parameters, Mapping):
        p.expect(len(parameters) == len(names), f"{name} needs {len(names)} activation_params")
        parameters = dict(zip(names, parameters, strict=True))
    p.expect(set(parameters) <= set(names), f"{name} takes only the parameters {list(names)}")
    return function(x, **parameters)


@operator("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = p.normal_axis(axis, x.rank)
    return p.swap_axes(p.softmax(p.swap_axes(x, axis)), axis)


@operator("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = p.normal_axis(axis, x.rank)
    return p.swap_axes(normalization.log_softmax(p.swap_axes(x, axis)), axis)


@operator("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = p.normal_axis(axis, x.rank)
    if x.shape[axis] == 0:
        return x
    return p.cast(p.equal(p.iota(x.shape[axis], axis, x.rank), arg_reduce("max", x, axis)), x.dtype)


def _register_flattening_form(name: str, function: Callable[[Tensor], Tensor]) -> None:
    """Registers the operator's form before opset 13, in which `axis` and all later axes count as one."""

    @operator(name)
    def flattened(x: Tensor, *, axis: int = 1) -> Tensor:
        axis = p.normal_axis(axis, x.rank)
        return p.reshape(function(p.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))), x.shape)


_register_flattening_form("Hardmax", hardmax)
_register_flattening_form("Softmax", softmax)
_register_flattening_form("LogSoftmax", log_softmax)
