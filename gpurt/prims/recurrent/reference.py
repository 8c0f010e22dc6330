"""The recurrence in numpy: about 16 calls a step, which the directions of a small layer share.

Inside the loop, arrays are indexed [units, directions, batch]. A small step's recorded buffers lie in that
order, so that each gate is contiguous. Other arrays keep the units innermost, as the operands have them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpurt.dtypes import DType, NDArray
from gpurt.prims.recurrent.activations import ArrayOps
from gpurt.prims.recurrent.cells import RecurrentCell
from gpurt.prims.recurrent.definition import RecurrenceInputs
from gpurt.prims.recurrent.replay import ArrayFunction, recorded
from gpurt.prims.scalars import SCALARS

_UFUNCS = {name: op.reference for name, op in SCALARS.items()} | {"sigmoid": lambda x: 1 / (1 + np.exp(-x))}
_NUMPY = ArrayOps(
    lambda op, *operands: _UFUNCS[op](*operands),
    np.where,
    lambda x, start, count: x[start : start + count],
    lambda x: x.shape[0],
    fuses=False,
)
_FEWEST_RECORDED_STEPS, _MOST_RECORDED_STATES = 8, 1024
# With more weights than this, directions take turns so that each has the L2 cache to itself, and a GEMV for
# each of a few rows beats one GEMM, which repacks the weights.
_MOST_SMALL_BYTES, _FEW_ROWS = 1 << 19, 4


def recurrence_reference(
    *operands: Any, cell: RecurrentCell, reversals: Sequence[bool], keeps_output: bool, dtype: DType
) -> tuple[NDArray, ...]:
    x = RecurrenceInputs(*operands)
    (length, batch, directions, _), hidden = x.projected.shape, x.weights.shape[2]
    y = np.zeros((length if keeps_output else 0, batch, directions, hidden), dtype)
    finals = [np.empty((directions, batch, hidden), dtype) for _ in range(cell.state_count)]
    together = directions if x.weights.nbytes <= _MOST_SMALL_BYTES else 1
    for first in range(0, directions, together):
        own = slice(first, first + together)
        orders = [slice(None, None, -1 if is_reversed else 1) for is_reversed in reversals[own]]
        for final, state in zip(finals, _run_directions(cell, x, own, orders, y), strict=True):
            state = state if x.lengths is None else np.where(x.lengths > 0, state, 0)
            final[own] = state.transpose(1, 2, 0)
    return y, *finals


def _run_directions(
    cell: RecurrentCell, x: RecurrenceInputs[Any], own: slice, orders: Sequence[slice], y: NDArray
) -> Sequence[NDArray]:
    """Runs the directions in `own` together, each in its order of time. Fills `y`, and returns the states."""
    dtype, steps = x.weights.dtype, len(x.projected) if x.lengths is None else int(x.lengths.max())
    shape = len(orders), x.projected.shape[1], x.weights.shape[2]
    states: Sequence[NDArray] = [
        (np.zeros(shape, dtype) if state is None else state[own].astype(dtype)).transpose(2, 0, 1)
        for state in (x.initial_h, x.initial_c)[: cell.state_count]
    ]
    sequences = [_in_step_order(x.projected[:steps, :, own], orders)]
    if is_ragged := x.lengths is not None and x.lengths.min() < steps:
        is_within = np.arange(steps)[:, None, None, None] < x.lengths[:, None, None]
        sequences.append(_in_step_order(is_within.repeat(len(orders), 2), orders))
    advance = _step_function(cell, x.weights[own], None if x.cell_weights is None else x.cell_weights[own])
    if steps >= _FEWEST_RECORDED_STEPS and states[0].size <= _MOST_RECORDED_STATES:
        advance = recorded(advance, *states, *(each[0] for each in sequences))

    outputs = np.empty((steps if len(y) else 1, *shape), dtype).transpose(0, 3, 1, 2)
    for step, items in enumerate(zip(*sequences, strict=True)):
        states = advance(*states, *items)
        outputs[step if len(y) else 0] = states[0]
    if len(y):
        outputs = np.where(sequences[1], outputs, 0) if is_ragged else outputs
        for index, order in enumerate(orders):
            y[:steps, :, own.start + index] = outputs[order, :, index].mT
    return states


def _step_function(cell: RecurrentCell, weights: NDArray, cell_weights: NDArray | None) -> ArrayFunction:
    """Returns the function from the states, a row of the input and perhaps its mask to the next states."""
    hidden, count = weights.shape[2], cell.state_count
    matmuls = [
        functools.partial(_multiply, weights[:, gates.start * hidden : gates.stop * hidden])
        for gates in cell.phases
    ]
    columns = None if cell_weights is None else cell_weights.T[:, :, None]

    def advance(*arguments: Any) -> Sequence[Any]:
        states, (row, *masks) = arguments[:count], arguments[count:]
        following = cell.step(_NUMPY, states, row, matmuls, columns)
        if masks:
            return [np.where(masks[0], new, old) for new, old in zip(following, states, strict=True)]
        return following

    return advance


def _multiply(weights: NDArray, h: Any) -> Any:
    """Multiplies [directions, n, units] by [units, directions, batch], giving [n, directions, batch]."""
    if weights.nbytes > _MOST_SMALL_BYTES and 1 < h.shape[2] <= _FEW_ROWS:
        return (weights @ h.transpose(2, 1, 0)[..., None])[..., 0].transpose(2, 1, 0)
    return (h.transpose(1, 2, 0) @ weights.mT).transpose(2, 0, 1)


def _in_step_order(x: NDArray, orders: Sequence[slice]) -> NDArray:
    """Rearranges [time, batch, directions, n] as [step, n, directions, batch]."""
    if len(orders) == 1:
        return x[orders[0]].transpose(0, 3, 2, 1)
    return np.stack([x[order, :, index] for index, order in enumerate(orders)], 1).transpose(0, 3, 1, 2)
