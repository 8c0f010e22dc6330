"""RNN, GRU and LSTM. One GEMM projects the input for all time steps, and one primitive runs the rest."""

from collections.abc import Sequence

from gpurt import dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.recurrent.directions import RecurrentLayer, checked_lengths, summed_biases
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.recurrent import RecurrenceInputs, recurrence
from gpurt.prims.recurrent.cells import GATES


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
    layer = RecurrentLayer("rnn", direction, layout, activations, activation_alpha, activation_beta, clip)
    check_operands(layer, hidden_size, x, w, r, b, initial_h)
    bias = None if b is None else summed_biases(b)
    return _run(
        layer, project_input(layer, x, w, bias), r, None, sequence_lens, [initial_h, None], used_outputs
    )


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
    attributes = direction, layout, activations, activation_alpha, activation_beta, clip
    layer = RecurrentLayer("gru", *attributes, linear_before_reset=linear_before_reset)
    hidden = check_operands(layer, hidden_size, x, w, r, b, initial_h)
    bias, new_bias = None if b is None else summed_biases(b), None
    if b is not None and linear_before_reset:
        # The reset gate scales the last of the recurrent biases, so that one stays apart.
        of_input, new_bias = (p.widen(p.narrow(b, 1, at * hidden, hidden)) for at in (2, 5))
        bias = p.concat([p.narrow(summed_biases(b), 1, 0, 2 * hidden), of_input], 1)
    projected = project_input(layer, x, w, bias)
    return _run(layer, projected, r, new_bias, sequence_lens, [initial_h, None], used_outputs)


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
    attributes = direction, layout, activations, activation_alpha, activation_beta, clip
    layer = RecurrentLayer("lstm", *attributes, input_forget=input_forget)
    hidden = check_operands(layer, hidden_size, x, w, r, b, initial_h, initial_c, peepholes)
    if peepholes is not None:
        p.expect_shape("P", peepholes, (layer.count, 3 * hidden))
        peepholes = p.widen(peepholes)
    projected = project_input(layer, x, w, None if b is None else summed_biases(b))
    return _run(layer, projected, r, peepholes, sequence_lens, [initial_h, initial_c], used_outputs)


def check_operands(
    layer: RecurrentLayer,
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
    hidden, gates = r.shape[2] if hidden is None else hidden, GATES[layer.kind]
    p.expect_shape("W", w, (layer.count, gates * hidden, x.shape[2]))
    p.expect_shape("R", r, (layer.count, gates * hidden, hidden))
    if b is not None:
        p.expect_shape("B", b, (layer.count, 2 * gates * hidden))
    return hidden


def project_input(layer: RecurrentLayer, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """Returns [time, batch, directions, gates * hidden] in float32 or wider, from one GEMM."""
    x, (directions, width, features) = layer.time_first(x), w.shape
    stored, axes = p.unpermuted(x)
    is_batch_first = axes == (1, 0, 2)  # then transposing the result saves a copy of the input
    rows = stored if is_batch_first else x
    sums = p.widen(p.matmul(rows, p.swap_axes(p.reshape(w, (directions * width, features)))))
    if bias is not None:
        sums = sums + p.reshape(bias, (directions * width,))
    sums = p.reshape(sums, (*rows.shape[:2], directions, width))
    return p.swap_axes(sums, 0, 1) if is_batch_first else sums


def _run(
    layer: RecurrentLayer,
    projected: Tensor,
    r: Tensor,
    cell_weights: Tensor | None,
    sequence_lens: Tensor | None,
    initial: Sequence[Tensor | None],
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    """Traces the recurrence: once for both directions, unless their activations differ."""
    (length, batch, *_), hidden, cells = projected.shape, r.shape[2], layer.cells()
    states = layer.initial_states(initial, batch, hidden)
    lengths = checked_lengths(sequence_lens, length, batch)
    if projected.size == 0:
        return layer.zero_outputs(length, batch, hidden, r.dtype)

    def run(first: int, count: int) -> tuple[Tensor, ...]:
        optional = (cell_weights, *states)
        own, h, c = (None if each is None else p.narrow(each, 0, first, count) for each in optional)
        weights = p.widen(p.narrow(r, 0, first, count))
        inputs = RecurrenceInputs(p.narrow(projected, 2, first, count), weights, own, lengths, h, c)
        reversals = layer.reversals[first : first + count]
        return recurrence(inputs, cells[first], reversals, r.dtype, keeps_output=any(used_outputs[:1]))

    if cells[0] == cells[-1]:
        return layer.outputs(run(0, layer.count))
    outputs, *finals = zip(run(0, 1), run(1, 1), strict=True)
    return layer.outputs([p.concat(outputs, 2), *(p.concat(pair, 0) for pair in finals)])
