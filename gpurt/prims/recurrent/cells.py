"""One time step of RNN, GRU and LSTM, written once for traced tensors and for numpy arrays.

`kernels/recurrent/cell.cuh` is the same on the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from gpurt.prims.recurrent.activations import ArrayOps, RecurrentActivation

CellKind: TypeAlias = Literal["rnn", "gru", "lstm"]
GATES: dict[CellKind, int] = {"rnn": 1, "gru": 3, "lstm": 4}


@dataclass(frozen=True)
class RecurrentCell:
    """The function from a layer's states and a row of its projected input to its next states.

    The gates lie side by side in ONNX's order: update, reset and new for GRU, and input, output, forget and
    cell for LSTM. The states are the hidden state and, for LSTM, the cell state.
    """

    kind: CellKind
    activations: tuple[RecurrentActivation, ...]
    clip: float | None = None
    input_forget: bool = False
    linear_before_reset: bool = False

    @property
    def gates(self) -> int:
        return GATES[self.kind]

    @property
    def state_count(self) -> int:
        return 2 if self.kind == "lstm" else 1

    @property
    def phases(self) -> tuple[range, ...]:
        """The gates of each recurrent matmul. GRU has two if its reset gate scales the second's input."""
        is_split = self.kind == "gru" and not self.linear_before_reset
        return (range(2), range(2, 3)) if is_split else (range(self.gates),)

    def step(
        self,
        ops: ArrayOps,
        states: Sequence[Any],
        x: Any,
        matmuls: Sequence[Callable[[Any], Any]],
        cell_weights: Any | None,
    ) -> list[Any]:
        """Returns the next states. Each of `matmuls` multiplies by the recurrent weights of one phase.

        `cell_weights` are LSTM's peepholes or, with `linear_before_reset`, the new gate's recurrent bias.
        """
        if self.kind == "lstm":
            return self._lstm(ops, states[1], x + matmuls[0](states[0]), cell_weights)
        if self.kind == "gru":
            return [self._gru(ops, states[0], x, matmuls, cell_weights)]
        return [self._activate(ops, 0, x + matmuls[0](states[0]))]

    def _gru(
        self, ops: ArrayOps, h: Any, x: Any, matmuls: Sequence[Callable[[Any], Any]], bias: Any | None
    ) -> Any:
        size, products = ops.width(h), matmuls[0](h)
        sums = ops.narrow(x, 0, 2 * size) + ops.narrow(products, 0, 2 * size)
        update, reset = self._open_gates(ops, sums, size, 2)
        if self.linear_before_reset:
            recalled = ops.narrow(products, 2 * size, size)
            recalled = reset * (recalled if bias is None else recalled + bias)
        else:
            recalled = matmuls[1](reset * h)
        return (1 - update) * self._activate(ops, 1, ops.narrow(x, 2 * size, size) + recalled) + update * h

    def _lstm(self, ops: ArrayOps, c: Any, sums: Any, peepholes: Any | None) -> list[Any]:
        size = ops.width(c)

        def peeping(gate: int, state: Any) -> Any:
            total, peephole = ops.narrow(sums, gate * size, size), ops.narrow(peepholes, gate * size, size)
            return self._activate(ops, 0, total + peephole * state)

        if peepholes is None:
            admit, emit, keep = self._open_gates(ops, sums, size, 3)
        else:
            admit, emit, keep = peeping(0, c), None, peeping(2, c)
        candidate = self._activate(ops, 1, ops.narrow(sums, 3 * size, size))
        c = (1 - admit if self.input_forget else keep) * c + admit * candidate
        emit = peeping(1, c) if emit is None else emit
        return [emit * self.activations[2](ops, c), c]  # as in onnxruntime, the cell state is never clipped

    def _open_gates(self, ops: ArrayOps, sums: Any, size: Any, count: int) -> list[Any]:
        """Applies the first activation to the first `count` gates of `sums`, and returns each of them."""
        if ops.fuses:
            return [self._activate(ops, 0, ops.narrow(sums, gate * size, size)) for gate in range(count)]
        gates = self._activate(ops, 0, ops.narrow(sums, 0, count * size))
        return [ops.narrow(gates, gate * size, size) for gate in range(count)]

    def _activate(self, ops: ArrayOps, index: int, x: Any) -> Any:
        return self.activations[index](ops, x if self.clip is None else ops.clip(x, -self.clip, self.clip))
