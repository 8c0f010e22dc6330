"""AttnLSTM: an LSTM whose input at each step includes its Bahdanau attention to a memory."""

import math
from collections.abc import Sequence

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.dtypes import INT32, INT64
from gpurt.ops.recurrent.directions import RecurrentLayer, of_direction, summed_biases
from gpurt.ops.recurrent.layers import check_operands, project_input
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.recurrent.decomposition import RnnDirection


@operator("AttnLSTM", domain=MICROSOFT)
def attn_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    query_weights: Tensor | None = None,
    memory_weights: Tensor | None = None,
    v: Tensor | None = None,
    memory: Tensor | None = None,
    memory_seq_lens: Tensor | None = None,
    attention_weights: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    if query_weights is None or memory_weights is None or v is None or memory is None:
        raise errors.InvalidGraph("QW, MW, V and M are required")
    attributes = direction, 0, activations, activation_alpha, activation_beta, clip
    layer = RecurrentLayer("lstm", *attributes, input_forget=input_forget)
    for name, operand, rank in (("X", x, 3), ("W", w, 3), ("M", memory, 3), ("V", v, 2)):
        p.expect_rank(name, operand, rank)
    (_, batch, features), depth = x.shape, memory.shape[2]
    p.expect(w.shape[2] >= features, f"W has shape {dims.show(w.shape)}, which is too narrow for X")
    attended = w.shape[2] - features  # W's last columns apply to the attention state
    input_weights, state_weights = p.narrow(w, 2, 0, features), p.narrow(w, 2, features, attended)
    others = initial_h, initial_c, peepholes, query_weights, memory_weights, v, memory, attention_weights
    hidden = check_operands(layer, hidden_size, x, input_weights, r, b, *others)
    p.expect_shape("M", memory, (batch, *memory.shape[1:]))
    p.expect_shape("QW", query_weights, (layer.count, hidden, v.shape[1]))
    p.expect_shape("MW", memory_weights, (layer.count, depth, v.shape[1]))
    p.expect_shape("V", v, (layer.count, v.shape[1]))
    if peepholes is not None:
        p.expect_shape("P", peepholes, (layer.count, 3 * hidden))
    if attention_weights is None:
        p.expect_shape("W", w, (layer.count, 4 * hidden, features + depth))
    else:
        p.expect_shape("AW", attention_weights, (layer.count, hidden + depth, attended))

    is_real = _memory_mask(memory, memory_seq_lens)
    values = p.where(is_real, p.widen(memory), 0)
    projected = project_input(layer, x, input_weights, None if b is None else summed_biases(b))
    passes = []
    for index, cell in enumerate(layer.cells()):

        def own(weights: Tensor, index: int = index) -> Tensor:
            return p.widen(p.select(weights, 0, index))

        to_gates = p.swap_axes(own(state_weights))
        if attention_weights is not None:
            to_gates = p.matmul(own(attention_weights), to_gates)
        lstm = RnnDirection.of_cell(
            cell,
            p.select(projected, 2, index),
            p.matmul,
            [[p.swap_axes(own(r))]],
            of_direction(peepholes, index),
        )
        keys = p.matmul(values, own(memory_weights))
        attention = [own(query_weights), keys, own(v), is_real, values]
        passes.append(_with_attention(lstm, attention, to_gates, reads_state=attention_weights is not None))
    initial = [initial_h, initial_c, None]
    return layer.run_step_by_step(passes, hidden, initial, sequence_lens, x.dtype, used_outputs)[:3]


def _memory_mask(memory: Tensor, lengths: Tensor | None) -> Tensor:
    """Returns bool [batch, memory steps, 1]: whether each row of the memory is within its length."""
    batch, steps, _ = memory.shape
    p.expect(steps > 0, "M has no steps")
    if lengths is None:
        return p.literal(True)
    p.expect_type("memory_seq_lens", lengths, INT32)
    p.expect_shape("memory_seq_lens", lengths, (batch,))
    lengths = p.require(lengths, (lengths > 0) & (lengths <= steps), "memory_seq_lens is out of range")
    return p.iota(steps, 1, 3) < p.reshape(p.cast(lengths, INT64), (batch, 1, 1))


def _attend(h: Tensor, to_query: Tensor, keys: Tensor, v: Tensor, is_real: Tensor, values: Tensor) -> Tensor:
    """Returns the context [batch, memory depth] that additive attention gives for the hidden state `h`."""
    scores = p.reduce("sum", v * p.tanh(keys + p.unsqueeze(p.matmul(h, to_query), 1)), [2])
    weights = p.softmax(p.swap_axes(p.where(is_real, scores, -math.inf)))
    return p.select(p.matmul(weights, values), 1, 0)


def _with_attention(
    lstm: RnnDirection, attention: Sequence[Tensor], to_gates: Tensor, *, reads_state: bool
) -> RnnDirection:
    """Adds to each step's gates the projected context of the step before, and its state if `reads_state`.

    The first step has no attention, whatever its initial state. A third state is 0 there, and 1 afterwards.
    """
    lstm_step, count = lstm.step, len(attention)

    def step(states: Sequence[Tensor], x: Tensor, projection: Tensor, *parameters: Tensor) -> list[Tensor]:
        h, c, has_begun = states
        context = _attend(h, *parameters[:count])
        extra = p.matmul(p.concat([h, context], 1) if reads_state else context, projection)
        x = x + p.where(p.narrow(has_begun, 1, 0, 1) > 0, extra, 0)
        return [*lstm_step([h, c], x, *parameters[count:]), p.full(h.shape, 1, h.dtype)]

    return RnnDirection(lstm.projected, step, [to_gates, *attention, *lstm.parameters])
