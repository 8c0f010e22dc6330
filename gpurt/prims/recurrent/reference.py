"""The recurrence in numpy: a loop of about a dozen calls a step, which small layers' directions share."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpurt.dtypes import DType, NDArray
from gpurt.prims.recurrent.activations import ArrayOps
from gpurt.prims.recurrent.cells import RecurrentCell
from gpurt.prims.recurrent.definition import RecurrenceInputs
from gpurt.prims.scalars import SCALARS

_NUMPY = ArrayOps(
    lambda op, *operands: SCALARS[op].reference(*operands),
    np.where,
    lambda x, start, count: x[..., start : start + count],
    fuses=False,
)
# Directions with more weights than this take turns, so that each has the L2 cache to itself.
_MOST_SHARED_BYTES = 1 << 19


def recurrence_reference(
    *operands: Any, cell: RecurrentCell, reversals: Sequence[bool], keeps_output: bool, dtype: DType
) -> tuple[NDArray, ...]:
    x = RecurrenceInputs(*operands)
    (length, batch, directions, _), hidden = x.projected.shape, x.weights.shape[2]
    y = np.zeros((length if keeps_output else 0, batch, directions, hidden), dtype)
    finals = [np.empty((directions, batch, hidden), dtype) for _ in range(cell.state_count)]
    longest = length if x.lengths is None else int(x.lengths.max())
    together = directions if x.weights.nbytes <= _MOST_SHARED_BYTES else 1
    for first in range(0, directions, together):
        own = slice(first, first + together)
        orders = [slice(None, None, -1 if is_reversed else 1) for is_reversed in reversals[own]]
        states = _run_directions(cell, x, own, orders, longest, y[:longest, :, own])
        for final, state in zip(finals, states, strict=True):
            final[own] = state if x.lengths is None else np.where(x.lengths[:, None] > 0, state, 0)
    return y, *finals


def _run_directions(
    cell: RecurrentCell, x: RecurrenceInputs[Any], own: slice, orders: Sequence[slice], steps: int, y: NDArray
) -> list[NDArray]:
    """Runs the directions in `own` together, each through time in its order. Returns their final states."""
    weights, hidden = x.weights[own], x.weights.shape[2]
    matmuls = [
        functools.partial(_multiply, weights[:, gates.start * hidden : gates.stop * hidden].mT)
        for gates in cell.phases
    ]
    cell_weights = None if x.cell_weights is None else x.cell_weights[own, None]
    shape = len(orders), x.projected.shape[1], hidden
    states = [
        np.zeros(shape, weights.dtype) if initial is None else initial[own].astype(weights.dtype, copy=False)
        for initial in (x.initial_h, x.initial_c)[: cell.state_count]
    ]
    rows = _in_step_order(x.projected[:steps, :, own], orders)
    masks = None
    if x.lengths is not None and x.lengths.min() < steps:
        is_within = np.arange(steps)[:, None, None, None] < x.lengths[:, None, None]
        masks = _in_step_order(is_within.repeat(len(orders), 2), orders)

    outputs = np.empty((len(y), *shape), weights.dtype)
    for step, row in enumerate(rows):
        following = cell.step(_NUMPY, states, row, matmuls, cell_weights)
        if masks is not None:
            following = [np.where(masks[step], new, old) for new, old in zip(following, states, strict=True)]
        states = following
        if len(outputs):
            outputs[step] = states[0]
    if masks is not None and len(outputs):
        outputs = np.where(masks, outputs, 0)
    for index, order in enumerate(orders):
        y[:, :, index] = outputs[order, index]
    return states


def _multiply(weights: NDArray, h: NDArray) -> Any:
    return h @ weights


def _in_step_order(x: NDArray, orders: Sequence[slice]) -> NDArray:
    """Rearranges [time, batch, directions, n] as [step, directions, batch, n]."""
    if len(orders) == 1:
        return x[orders[0]].swapaxes(1, 2)
    return np.stack([x[order, :, index] for index, order in enumerate(orders)], 1)
