"""What the recurrent operators share: directions, layouts, initial states and sequence lengths."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpurt import dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.recurrent.cells import RecurrentCell, named_activations
from gpurt.ops.recurrent.stepping import run_over_time
from gpurt.prims import Tensor

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}  # whether reversed


class RnnDirection(NamedTuple):
    """One direction of a recurrent layer: its projected input, step function and weights."""

    projected: Tensor  # [time, batch, gates * hidden]
    step: Callable[..., list[Tensor]]  # from the states, a row of `projected` and the parameters
    parameters: Sequence[Tensor]


@dataclass(frozen=True)
class RecurrentLayer:
    """The attributes that RNN, GRU and LSTM share, and the loop over their directions."""

    direction: str
    layout: int
    activations: Sequence[str]
    alphas: Sequence[float]
    betas: Sequence[float]
    clip: float | None

    @property
    def count(self) -> int:
        """The number of directions."""
        if self.direction not in _DIRECTIONS:
            raise errors.InvalidGraph(f"direction is {self.direction!r}, not one of {', '.join(_DIRECTIONS)}")
        return len(_DIRECTIONS[self.direction])

    def cells(self, *defaults: str) -> list[RecurrentCell]:
        """Returns a cell for each direction, with the node's activations or else `defaults`."""
        names, each = self.activations or defaults * self.count, len(defaults)
        if len(names) not in (each * self.count, each * 2):
            raise errors.InvalidGraph(f"it needs {each * self.count} activations, not {len(names)}")
        p.expect(self.clip is None or self.clip > 0, f"clip is {self.clip}, but must be positive")
        functions = named_activations(names, self.alphas, self.betas)
        return [RecurrentCell(functions[index * each :][:each], self.clip) for index in range(self.count)]

    def time_first(self, x: Tensor) -> Tensor:
        """Swaps the first two axes if the layout is batch first, and otherwise returns `x`."""
        p.expect(self.layout in (0, 1), f"layout is {self.layout}, but must be 0 or 1")
        p.expect_rank("an input", x, 3)
        return p.swap_axes(x, 0, 1) if self.layout else x

    def run(
        self,
        passes: Sequence[RnnDirection],
        hidden: Dim,
        initial: Sequence[Tensor | None],
        lengths: Tensor | None,
        dtype: dtypes.DType,
        used_outputs: Sequence[bool],
    ) -> tuple[Tensor, ...]:
        """Runs each direction over the sequence, and returns the output Y and then the final states."""
        length, batch, _ = passes[0].projected.shape
        shape = (self.count, batch, hidden)
        zeros = p.full(shape, 0, dtypes.widened(dtype))
        starts = [zeros if state is None else p.widen(self.time_first(state)) for state in initial]
        for state in starts:
            p.expect_shape("an initial state", state, shape)
        masks = [] if lengths is None else [_time_mask(lengths, length, batch)]
        outputs, finals = [], []
        for index, (each, is_reversed) in enumerate(zip(passes, _DIRECTIONS[self.direction], strict=True)):
            states, y = [p.select(state, 0, index) for state in starts], None
            if length != 0:
                states, y = run_over_time(
                    functools.partial(_masked_step, each.step),
                    states,
                    [each.projected, *masks],
                    each.parameters,
                    is_reversed=is_reversed,
                    keeps_output=any(used_outputs[:1]),
                )
            if length == 0 or masks:  # as in onnxruntime, a sequence with no steps ends in zeros
                has_run = p.literal(False) if length == 0 else p.select(masks[0], 0, 0)
                states = [p.where(has_run, state, 0) for state in states]
            outputs.append(p.full((length, batch, hidden), 0, zeros.dtype) if y is None else y)
            finals.append(states)
        y = p.concat([p.unsqueeze(each, 1) for each in outputs], 1)
        ends = (p.concat([p.unsqueeze(state, 0) for state in each], 0) for each in zip(*finals, strict=True))
        results = (p.permute(y, (2, 0, 1, 3)) if self.layout else y, *map(self.time_first, ends))
        return tuple(p.cast(result, dtype) for result in results)


def lstm_pass(
    cell: RecurrentCell,
    projected: Tensor,
    multiply: Callable[..., Tensor],
    weights: Sequence[Tensor],
    peepholes: Tensor | None,
    *,
    input_forget: bool,
) -> RnnDirection:
    """Builds one direction of an LSTM whose recurrent matmul is `multiply(h, *weights)`."""
    count = len(weights)

    def step(states: Sequence[Tensor], x: Tensor, *parameters: Tensor) -> list[Tensor]:
        sums = x + multiply(states[0], *parameters[:count])
        return cell.lstm(states[1], sums, next(iter(parameters[count:]), None), input_forget=input_forget)

    return RnnDirection(projected, step, [*weights, *([] if peepholes is None else [peepholes])])


def summed_biases(b: Tensor | None, index: int) -> Tensor | None:
    """Returns the sum of the input bias and the recurrent bias for direction `index`, or None."""
    if b is None:
        return None
    halves = p.reshape(p.widen(p.select(b, 0, index)), (2, b.shape[1] // 2))
    return p.select(halves, 0, 0) + p.select(halves, 0, 1)


def _time_mask(lengths: Tensor, length: Dim, batch: Dim) -> Tensor:
    """Returns bool [time, batch, 1]: whether each step is within its sequence's length."""
    p.expect_type("sequence_lens", lengths, dtypes.INDICES)
    p.expect_shape("sequence_lens", lengths, (batch,))
    lengths = p.cast(lengths, dtypes.INT64)
    lengths = p.require(lengths, (lengths >= 0) & (lengths <= length), "sequence_lens is out of range")
    return p.iota(length, 0, 3) < p.reshape(lengths, (batch, 1))


def _masked_step(
    step: Callable[..., list[Tensor]],
    states: Sequence[Tensor],
    items: Sequence[Tensor],
    parameters: Sequence[Tensor],
) -> tuple[list[Tensor], Tensor]:
    """Runs one time step. Past its sequence's end, a state stays as it is and the output is zero."""
    x, *masks = items
    following = step(states, x, *parameters)
    if not masks:
        return following, following[0]
    kept = [p.where(masks[0], new, old) for new, old in zip(following, states, strict=True)]
    return kept, p.where(masks[0], kept[0], 0)
