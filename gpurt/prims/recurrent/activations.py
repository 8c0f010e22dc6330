"""The activations of recurrent layers, written once for traced tensors and for numpy arrays.

`kernels/recurrent/activations.cuh` is the same on the device.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpurt import errors


class ArrayOps(NamedTuple):
    """What a recurrent cell needs besides arithmetic, from the primitives or from numpy."""

    apply: Callable[..., Any]  # an operation of `SCALARS`, by name, to its operands
    where: Callable[..., Any]
    narrow: Callable[..., Any]  # the axis of hidden units, given a start and a count
    width: Callable[[Any], Any]  # the size of that axis
    fuses: bool  # elementwise work is cheaper in one chain than in few calls

    def clip(self, x: Any, low: float, high: float) -> Any:
        return self.apply("minimum", self.apply("maximum", x, low), high)


def _softplus(ops: ArrayOps, x: Any) -> Any:
    return ops.apply("maximum", x, 0) + ops.apply("log1p", ops.apply("exp", -abs(x)))


# Each with the defaults of the alpha and the beta that it takes.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "Relu": (lambda ops, x: ops.apply("maximum", x, 0), ()),
    "Tanh": (lambda ops, x: ops.apply("tanh", x), ()),
    "Sigmoid": (lambda ops, x: ops.apply("sigmoid", x), ()),
    "Affine": (lambda ops, x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "LeakyRelu": (lambda ops, x, alpha: ops.where(x < 0, x * alpha, x), (0.01,)),
    "ThresholdedRelu": (lambda ops, x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
    "ScaledTanh": (lambda ops, x, alpha, beta: ops.apply("tanh", x * beta) * alpha, (1.0, 1.0)),
    "HardSigmoid": (lambda ops, x, alpha, beta: ops.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "Elu": (lambda ops, x, alpha: ops.where(x < 0, alpha * ops.apply("expm1", x), x), (1.0,)),
    "Softsign": (lambda ops, x: x / (abs(x) + 1), ()),
    "Softplus": (_softplus, ()),
}
_SPELLINGS = {name.lower(): name for name in _FUNCTIONS}


class RecurrentActivation(NamedTuple):
    name: str
    parameters: tuple[float, ...]  # alpha and beta, as far as it takes them

    def __call__(self, ops: ArrayOps, x: Any) -> Any:
        return _FUNCTIONS[self.name][0](ops, x, *self.parameters)


def named_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[RecurrentActivation]:
    """Returns the named activations. The alphas and betas go, in order, to those that take one."""
    given, activations = (iter(alphas), iter(betas)), []
    for spelling in names:
        if (name := _SPELLINGS.get(spelling.lower())) is None:
            raise errors.InvalidGraph(f"{spelling!r} is not an activation of a recurrent layer")
        activations.append(RecurrentActivation(name, tuple(map(next, given, _FUNCTIONS[name][1]))))
    return activations
