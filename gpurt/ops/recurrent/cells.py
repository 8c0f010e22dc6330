"""One time step of each recurrent layer, and the activations that their attributes name."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gpurt import errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops import activations
from gpurt.prims import Tensor

Activation: TypeAlias = Callable[[Tensor], Tensor]

# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "relu": (activations.relu, {}),
    "tanh": (p.tanh, {}),
    "sigmoid": (p.sigmoid, {}),
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (activations.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: p.where(x > alpha, x, 0), {"alpha": 1.0}),
    "scaledtanh": (lambda x, alpha, beta: p.tanh(x * beta) * alpha, {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (activations.elu, {"alpha": 1.0}),
    "softsign": (lambda x: x / (abs(x) + 1), {}),
    "softplus": (activations.softplus, {}),
}


def named_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Returns the named activations. The alphas and betas go, in order, to those that take one."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise errors.InvalidGraph(f"{name!r} is not an activation of a recurrent layer")
        function, defaults = _ACTIVATIONS[name.lower()]
        functions.append(functools.partial(function, **{k: next(given[k], v) for k, v in defaults.items()}))
    return functions


@dataclass(frozen=True)
class RecurrentCell:
    """One time step of RNN, GRU or LSTM: from the states and the projected input to the next states."""

    activations: Sequence[Activation]
    clip: float | None

    def rnn(self, states: Sequence[Tensor], x: Tensor, r: Tensor) -> list[Tensor]:
        return [self._activate(0, x + p.matmul(states[0], r))]

    def gru(self, states: Sequence[Tensor], x: Tensor, r_gates: Tensor, r_new: Tensor) -> list[Tensor]:
        (h,) = states
        size = h.shape[1]
        gates = self._activate(0, p.narrow(x, 1, 0, 2 * size) + p.matmul(h, r_gates))
        update, reset = _split_gates(gates, size, 2)
        new = self._activate(1, p.narrow(x, 1, 2 * size, size) + p.matmul(reset * h, r_new))
        return [(1 - update) * new + update * h]

    def gru_linear_before_reset(
        self, states: Sequence[Tensor], x: Tensor, r: Tensor, bias: Tensor
    ) -> list[Tensor]:
        (h,) = states
        x_update, x_reset, x_new = _split_gates(x, h.shape[1], 3)
        h_update, h_reset, h_new = _split_gates(p.matmul(h, r), h.shape[1], 3)
        update, reset = self._activate(0, x_update + h_update), self._activate(0, x_reset + h_reset)
        return [(1 - update) * self._activate(1, x_new + reset * (h_new + bias)) + update * h]

    def lstm(self, c: Tensor, sums: Tensor, peepholes: Tensor | None, *, input_forget: bool) -> list[Tensor]:
        """Returns the next hidden and cell states. `sums` are the four gates' pre-activations."""
        size = c.shape[1]

        def gate(index: int, state: Tensor) -> Tensor:
            total = p.narrow(sums, 1, index * size, size)
            seen = total if peepholes is None else total + p.narrow(peepholes, 0, index * size, size) * state
            return self._activate(0, seen)

        admit = gate(0, c)
        keep = 1 - admit if input_forget else gate(2, c)
        c = keep * c + admit * self._activate(1, p.narrow(sums, 1, 3 * size, size))
        return [gate(1, c) * self.activations[2](c), c]  # as in onnxruntime, the cell state is never clipped

    def _activate(self, index: int, x: Tensor) -> Tensor:
        return self.activations[index](x if self.clip is None else p.clip(x, -self.clip, self.clip))


def _split_gates(x: Tensor, size: Dim, count: int) -> list[Tensor]:
    return [p.narrow(x, 1, index * size, size) for index in range(count)]
