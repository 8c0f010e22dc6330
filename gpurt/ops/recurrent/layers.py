"""RNN, GRU and LSTM. The input is projected for all time steps at once. Half precision runs in float32."""

from collections.abc import Sequence

from gpurt import dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.recurrent.directions import RecurrentLayer, RnnDirection, lstm_pass, summed_biases
from gpurt.ops.registry import operator
from gpurt.prims import Tensor


@operator("RNN", since=7)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    layer = RecurrentLayer(direction, layout, activations, activation_alpha, activation_beta, clip)
    hidden = check_operands(layer, 1, hidden_size, x, w, r, b, initial_h)
    passes = [
        RnnDirection(
            project_input(layer, x, w, summed_biases(b, index), index),
            cell.rnn,
            [transposed_weights(r, index)],
        )
        for index, cell in enumerate(layer.cells("Tanh"))
    ]
    return layer.run(passes, hidden, [initial_h], sequence_lens, x.dtype, used_outputs)


@operator("GRU", since=7)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    layer = RecurrentLayer(direction, layout, activations, activation_alpha, activation_beta, clip)
    hidden = check_operands(layer, 3, hidden_size, x, w, r, b, initial_h)
    b = p.full((layer.count, 6 * hidden), 0, x.dtype) if b is None else b
    passes = []
    for index, cell in enumerate(layer.cells("Sigmoid", "Tanh")):
        matrix, bias = transposed_weights(r, index), summed_biases(b, index)
        assert bias is not None
        if linear_before_reset:  # the reset gate scales the last of the recurrent biases, so that stays apart
            of_input, of_state = (
                p.narrow(p.widen(p.select(b, 0, index)), 0, at * hidden, hidden) for at in (2, 5)
            )
            bias = p.concat([p.narrow(bias, 0, 0, 2 * hidden), of_input], 0)
            projected = project_input(layer, x, w, bias, index)
            passes.append(RnnDirection(projected, cell.gru_linear_before_reset, [matrix, of_state]))
        else:
            parts = [p.narrow(matrix, 1, 0, 2 * hidden), p.narrow(matrix, 1, 2 * hidden, hidden)]
            passes.append(RnnDirection(project_input(layer, x, w, bias, index), cell.gru, parts))
    return layer.run(passes, hidden, [initial_h], sequence_lens, x.dtype, used_outputs)


@operator("LSTM", since=7)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    layer = RecurrentLayer(direction, layout, activations, activation_alpha, activation_beta, clip)
    hidden = check_operands(layer, 4, hidden_size, x, w, r, b, initial_h, initial_c, peepholes)
    if peepholes is not None:
        p.expect_shape("P", peepholes, (layer.count, 3 * hidden))
    passes = [
        lstm_pass(
            cell,
            project_input(layer, x, w, summed_biases(b, index), index),
            p.matmul,
            [transposed_weights(r, index)],
            None if peepholes is None else p.widen(p.select(peepholes, 0, index)),
            input_forget=bool(input_forget),
        )
        for index, cell in enumerate(layer.cells("Sigmoid", "Tanh", "Tanh"))
    ]
    return layer.run(passes, hidden, [initial_h, initial_c], sequence_lens, x.dtype, used_outputs)


def check_operands(
    layer: RecurrentLayer,
    gates: int,
    hidden: Dim | None,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    *others: Tensor | None,
) -> Dim:
    """Checks the dtypes and shapes of a layer's operands, and returns the hidden size."""
    p.common_type(each for each in (x, w, r, b, *others) if each is not None)
    p.expect_type("X", x, dtypes.FLOATS)
    p.expect_rank("X", x, 3)
    p.expect_rank("R", r, 3)
    hidden = r.shape[2] if hidden is None else hidden
    p.expect_shape("W", w, (layer.count, gates * hidden, x.shape[2]))
    p.expect_shape("R", r, (layer.count, gates * hidden, hidden))
    if b is not None:
        p.expect_shape("B", b, (layer.count, 2 * gates * hidden))
    return hidden


def transposed_weights(weights: Tensor, index: int) -> Tensor:
    """Returns the weights of direction `index`, transposed for a matmul and in float32 or wider."""
    return p.swap_axes(p.widen(p.select(weights, 0, index)))


def project_input(layer: RecurrentLayer, x: Tensor, w: Tensor, bias: Tensor | None, index: int) -> Tensor:
    product = p.matmul(p.widen(layer.time_first(x)), transposed_weights(w, index))
    return product if bias is None else product + bias
