"""Indexes a packed batch of variable-length sequences, each of which continues a short history."""

from gpurt import dims
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import INT32, INT64
from gpurt.prims import Tensor
from gpurt.prims.attention.block_table import BAD_STARTS
from gpurt.prims.scatter import scatter_rows

_MAX_CAPTURED_STATES = 8  # as in onnxruntime


def segment_indices(starts: Tensor, count: Dim) -> Tensor:
    """Returns the segment that each of `count` elements is in, from the segments' sorted int64 starts."""
    later = p.narrow(starts, 0, 1, starts.size - 1)
    rows = p.where((later >= 0) & (later < count), later, -1)
    return p.running_sum(
        scatter_rows(p.full((count,), 0, INT64), rows, p.full(rows.shape, 1, INT64), op="sum")
    )


class VarlenBatch:
    """The checked bounds of the sequences in a packed batch. `starts` and `lengths` are int64 [batch]."""

    def __init__(self, cumulative_lengths: Tensor, tokens: Dim) -> None:
        p.expect_type("cumulative_sequence_length", cumulative_lengths, INT32)
        p.expect_rank("cumulative_sequence_length", cumulative_lengths, 1)
        self.tokens, self.size = tokens, cumulative_lengths.size - 1
        p.expect(1 <= self.size <= tokens, BAD_STARTS)
        starts, ends = (p.cast(p.narrow(cumulative_lengths, 0, at, self.size), INT64) for at in (0, 1))
        sequence = p.iota(self.size)
        is_anchored = ((sequence > 0) | p.equal(starts, 0)) & (
            (sequence < self.size - 1) | p.equal(ends, tokens)
        )
        self.starts = p.require(starts, is_anchored & (starts < ends), BAD_STARTS)
        self.lengths = ends - self.starts

    def token_windows(self, x: Tensor, history: Tensor, step: int = 1) -> Tensor:
        """Returns [tokens, window, ...]: every `step`-th of the rows that each token sees, itself last.

        `x` is [tokens, ...], and `history` is the [batch, held, ...] rows before each sequence, oldest first.
        """
        held = history.shape[1]
        sequences = segment_indices(self.starts, self.tokens)
        positions = p.unsqueeze(p.iota(self.tokens) - p.gather(self.starts, sequences), 1)
        offsets = p.iota(held // step + 1) * step - held
        return self._rows_at(x, history, p.unsqueeze(sequences, 1), positions + offsets)

    def final_history(self, x: Tensor, history: Tensor) -> Tensor:
        """Returns `history` as it is after each sequence's last token."""
        return p.select(self.histories_after(x, history, p.unsqueeze(self.lengths, 1)), 1, 0)

    def histories_after(self, x: Tensor, history: Tensor, counts: Tensor) -> Tensor:
        """Returns [batch, n, held, ...]: `history` after each of the [batch, n] `counts` of tokens."""
        held = history.shape[1]
        positions = p.unsqueeze(counts, 2) + (p.iota(held) - held)
        return self._rows_at(x, history, p.iota(self.size, 0, 3), positions)

    def captured_positions(self, capture_count: Tensor | None, capacity: int) -> Tensor:
        """Returns the [batch, capacity] positions whose states speculation keeps, with -1 in unused slots."""
        p.expect(
            0 <= capacity <= _MAX_CAPTURED_STATES,
            f"state_update_capacity must be from 0 to {_MAX_CAPTURED_STATES}, not {capacity}",
        )
        p.expect(
            (capture_count is None) == (capacity == 0), "capture_count and state_update_capacity go together"
        )
        if capture_count is None:
            return p.full((self.size, 0), -1, INT64)
        p.expect_type("capture_count", capture_count, INT32)
        p.expect_shape("capture_count", capture_count, (self.size,))
        counts, slots = p.minimum(p.cast(capture_count, INT64), self.lengths), p.iota(capacity)
        return p.where(slots < p.unsqueeze(counts, 1), slots, -1)

    def _rows_at(self, x: Tensor, history: Tensor, sequences: Tensor, positions: Tensor) -> Tensor:
        """Gathers rows by sequence and by position in it. Negative positions are in the history."""
        held, remembered = history.shape[1], dims.product(history.shape[:2])
        rows = p.concat([p.reshape(history, (remembered, *x.shape[1:])), x], 0)
        origins = p.where(
            positions < 0, (sequences + 1) * held, p.gather(self.starts, sequences) + remembered
        )
        return p.gather(rows, origins + positions)
