"""The specification of the recurrence primitive, which runs an RNN, GRU or LSTM cell along sequences.

T is the time, B the batch, D the directions, H the hidden size and G the cell's gates. The attributes are the
`cell`, `reversals`, which says for each direction whether it runs backward, `keeps_output`, and `dtype`.

The results have that dtype: the hidden state at each time as [T, B, D, H], with a T of 0 unless
`keeps_output`, and then each final state as [D, B, H]. Arithmetic and the carried states are in the dtype of
`projected`, which is float32 for half precision.

A backward direction starts at its sequence's own last step. Past a sequence's length the output is zero, and,
as in onnxruntime, a sequence of no steps ends in zeros whatever its initial states.
"""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class RecurrenceInputs(NamedTuple, Generic[T]):
    projected: T  # [T, B, D, G * H]: the input times its weights, plus the biases. Not empty.
    weights: T  # [D, G * H, H], like `projected` in dtype
    cell_weights: T | None  # [D, 3 * H] or [D, H], like `projected` in dtype; see `RecurrentCell.step`
    lengths: T | None  # int64 [B], from 0 to T
    initial_h: T | None  # [D, B, H], like the results in dtype
    initial_c: T | None
