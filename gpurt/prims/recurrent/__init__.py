"""The recurrence of RNN, GRU and LSTM as one primitive. `definition.py` specifies it."""

from gpurt.dtypes import DType
from gpurt.prims.recurrent.cells import RecurrentCell
from gpurt.prims.recurrent.decomposition import decompose_recurrence
from gpurt.prims.recurrent.definition import RecurrenceInputs
from gpurt.prims.recurrent.reference import recurrence_reference
from gpurt.prims.tape import record
from gpurt.prims.tensor import Primitive, Tensor

__all__ = ["RECURRENCE", "RecurrenceInputs", "RecurrentCell", "recurrence"]

RECURRENCE = Primitive("recurrence", recurrence_reference, decomposition=decompose_recurrence)


def recurrence(
    x: RecurrenceInputs[Tensor],
    cell: RecurrentCell,
    reversals: tuple[bool, ...],
    dtype: DType,
    *,
    keeps_output: bool,
) -> tuple[Tensor, ...]:
    """Traces the recurrence. Returns the hidden state at each time, and then the final states."""
    (length, batch, directions, _), hidden = x.projected.shape, x.weights.shape[2]
    output = dtype, (length if keeps_output else 0, batch, directions, hidden)
    results = [output, *[(dtype, (directions, batch, hidden))] * cell.state_count]
    return record(
        RECURRENCE, x, results, cell=cell, reversals=reversals, keeps_output=keeps_output, dtype=dtype
    )
