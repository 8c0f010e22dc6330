"""The recurrence as a matmul and elementwise ops for each step.

It serves steps that are large enough for the tuned GEMMs, and layers whose step is more than a cell.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpurt.dims import Dim
from gpurt.dtypes import DType
from gpurt.prims.gemm import matmul
from gpurt.prims.generic import concat, iota
from gpurt.prims.pointwise import cast, elementwise, full, unwidened, where, widen
from gpurt.prims.recurrent.activations import ArrayOps
from gpurt.prims.recurrent.cells import RecurrentCell
from gpurt.prims.recurrent.definition import RecurrenceInputs
from gpurt.prims.recurrent.stepping import run_over_time
from gpurt.prims.tensor import Tensor
from gpurt.prims.views import narrow, reshape, select, swap_axes, unsqueeze

_TRACED = ArrayOps(
    elementwise, where, lambda x, start, count: narrow(x, -1, start, count), lambda x: x.shape[-1], fuses=True
)


class RnnDirection(NamedTuple):
    """One direction of a recurrent layer: its projected input, step function and weights."""

    projected: Tensor  # [time, batch, gates * hidden]
    step: Callable[..., list[Tensor]]  # from the states, a row of `projected` and the parameters
    parameters: Sequence[Tensor]

    @classmethod
    def of_cell(
        cls,
        cell: RecurrentCell,
        projected: Tensor,
        multiply: Callable[..., Tensor],
        weights: Sequence[Sequence[Tensor]],
        cell_weights: Tensor | None,
    ) -> "RnnDirection":
        """Builds a direction whose recurrent matmul in each phase is `multiply(h, *weights[phase])`."""
        width, end = len(weights[0]), sum(map(len, weights))

        def step(states: Sequence[Tensor], x: Tensor, *parameters: Tensor) -> list[Tensor]:
            def of_phase(start: int, h: Tensor) -> Tensor:
                return multiply(h, *parameters[start : start + width])

            matmuls = [functools.partial(of_phase, start) for start in range(0, end, width)]
            return cell.step(_TRACED, states, x, matmuls, next(iter(parameters[end:]), None))

        matrices = [each for phase in weights for each in phase]
        return cls(projected, step, matrices if cell_weights is None else [*matrices, cell_weights])


def decompose_recurrence(
    *operands: Any, cell: RecurrentCell, reversals: Sequence[bool], keeps_output: bool, dtype: DType
) -> tuple[Tensor, ...]:
    x = RecurrenceInputs(*operands)
    weights, hidden = unwidened(x.weights, dtype), x.weights.shape[2]

    def direction(index: int) -> RnnDirection:
        matrix = select(weights, 0, index)
        return RnnDirection.of_cell(
            cell,
            select(x.projected, 2, index),
            lambda h, matrix: widen(matmul(cast(h, matrix.dtype), matrix)),
            [[swap_axes(narrow(matrix, 0, each.start * hidden, len(each) * hidden))] for each in cell.phases],
            None if x.cell_weights is None else select(x.cell_weights, 0, index),
        )

    directions = list(map(direction, range(len(reversals))))
    initial = (x.initial_h, x.initial_c)[: cell.state_count]
    results = run_directions(directions, reversals, hidden, initial, x.lengths, keeps_output=keeps_output)
    return tuple(cast(each, dtype) for each in results)


def run_directions(
    directions: Sequence[RnnDirection],
    reversals: Sequence[bool],
    hidden: Dim,
    initial: Sequence[Tensor | None],
    lengths: Tensor | None,
    *,
    keeps_output: bool,
) -> list[Tensor]:
    """Runs each direction's step function along the sequences. The results are those of `definition.py`."""
    length, batch, _ = directions[0].projected.shape
    zeros = full((len(directions), batch, hidden), 0, directions[0].projected.dtype)
    masks = [] if lengths is None else [iota(length, 0, 3) < reshape(lengths, (batch, 1))]
    outputs, finals = [], []
    for index, (direction, is_reversed) in enumerate(zip(directions, reversals, strict=True)):
        states, y = run_over_time(
            functools.partial(_masked_step, direction.step),
            [select(zeros if state is None else widen(state), 0, index) for state in initial],
            [direction.projected, *masks],
            direction.parameters,
            is_reversed=is_reversed,
            keeps_output=keeps_output,
        )
        outputs.append(full((0, batch, hidden), 0, zeros.dtype) if y is None else y)
        finals.append([where(select(masks[0], 0, 0), state, 0) for state in states] if masks else states)
    ends = (concat([unsqueeze(state, 0) for state in each], 0) for each in zip(*finals, strict=True))
    return [concat([unsqueeze(each, 2) for each in outputs], 2), *ends]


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
    kept = [where(masks[0], new, old) for new, old in zip(following, states, strict=True)]
    return kept, where(masks[0], kept[0], 0)
