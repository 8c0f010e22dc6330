"""What the recurrent operators share: directions, layouts, initial states and sequence lengths."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpurt import dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.prims import Tensor
from gpurt.prims.recurrent import RecurrentCell
from gpurt.prims.recurrent.activations import named_activations
from gpurt.prims.recurrent.cells import CellKind
from gpurt.prims.recurrent.decomposition import RnnDirection, run_directions

_REVERSALS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_DEFAULT_ACTIVATIONS = {"rnn": ["Tanh"], "gru": ["Sigmoid", "Tanh"], "lstm": ["Sigmoid", "Tanh", "Tanh"]}


@dataclass(frozen=True)
class RecurrentLayer:
    """The attributes of a recurrent operator, and the checks and layouts that follow from them."""

    kind: CellKind
    direction: str
    layout: int
    activations: Sequence[str]
    alphas: Sequence[float]
    betas: Sequence[float]
    clip: float | None
    input_forget: int = 0
    linear_before_reset: int = 0

    @property
    def reversals(self) -> tuple[bool, ...]:
        """For each direction, whether it runs backward."""
        if self.direction not in _REVERSALS:
            raise errors.InvalidGraph(f"direction is {self.direction!r}, not one of {', '.join(_REVERSALS)}")
        return _REVERSALS[self.direction]

    @property
    def count(self) -> int:
        """The number of directions."""
        return len(self.reversals)

    def cells(self) -> list[RecurrentCell]:
        """Returns a cell for each direction."""
        defaults = _DEFAULT_ACTIVATIONS[self.kind]
        names, each = self.activations or defaults * self.count, len(defaults)
        if len(names) not in (each * self.count, each * 2):
            raise errors.InvalidGraph(f"it needs {each * self.count} activations, not {len(names)}")
        p.expect(self.clip is None or self.clip > 0, f"clip is {self.clip}, but must be positive")
        functions = tuple(named_activations(names, self.alphas, self.betas))
        options = self.clip, bool(self.input_forget), bool(self.linear_before_reset)
        return [RecurrentCell(self.kind, functions[at * each :][:each], *options) for at in range(self.count)]

    def time_first(self, x: Tensor) -> Tensor:
        """Swaps the first two axes if the layout is batch first, and otherwise returns `x`."""
        p.expect(self.layout in (0, 1), f"layout is {self.layout}, but must be 0 or 1")
        p.expect_rank("an input", x, 3)
        return p.swap_axes(x, 0, 1) if self.layout else x

    def initial_states(self, given: Sequence[Tensor | None], batch: Dim, hidden: Dim) -> list[Tensor | None]:
        """Checks the initial states, and returns them as [directions, batch, hidden]."""
        states = [None if state is None else self.time_first(state) for state in given]
        for state in states:
            if state is not None:
                p.expect_shape("an initial state", state, (self.count, batch, hidden))
        return states

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Returns the results of a recurrence in the operator's layout."""
        y, *finals = results
        return p.permute(y, (1, 0, 2, 3) if self.layout else (0, 2, 1, 3)), *map(self.time_first, finals)

    def zero_outputs(self, length: Dim, batch: Dim, hidden: Dim, dtype: dtypes.DType) -> tuple[Tensor, ...]:
        """Returns the outputs for an empty input. As in onnxruntime, a sequence of no steps ends in zeros."""
        finals = [p.full((self.count, batch, hidden), 0, dtype)] * self.cells()[0].state_count
        return self.outputs([p.full((length, batch, self.count, hidden), 0, dtype), *finals])

    def run_step_by_step(
        self,
        directions: Sequence[RnnDirection],
        hidden: Dim,
        initial: Sequence[Tensor | None],
        sequence_lens: Tensor | None,
        dtype: dtypes.DType,
        used_outputs: Sequence[bool],
    ) -> tuple[Tensor, ...]:
        """Runs directions whose step is more than a cell. Returns the output Y and then the final states."""
        length, batch, _ = directions[0].projected.shape
        states = self.initial_states(initial, batch, hidden)
        lengths = checked_lengths(sequence_lens, length, batch)
        if length == 0:
            return self.zero_outputs(length, batch, hidden, dtype)
        keeps_output = any(used_outputs[:1])
        results = run_directions(
            directions, self.reversals, hidden, states, lengths, keeps_output=keeps_output
        )
        return self.outputs([p.cast(each, dtype) for each in results])


def summed_biases(b: Tensor) -> Tensor:
    """Returns the sum of the input bias and the recurrent bias, for each direction."""
    width = b.shape[1] // 2
    return p.widen(p.narrow(b, 1, 0, width)) + p.widen(p.narrow(b, 1, width, width))


def of_direction(x: Tensor | None, index: int) -> Tensor | None:
    """Returns one direction's part of an optional operand, in float32 or wider."""
    return None if x is None else p.widen(p.select(x, 0, index))


def checked_lengths(lengths: Tensor | None, length: Dim, batch: Dim) -> Tensor | None:
    """Returns `sequence_lens` as int64. A length outside the input fails the run."""
    if lengths is None:
        return None
    p.expect_type("sequence_lens", lengths, dtypes.INDICES)
    p.expect_shape("sequence_lens", lengths, (batch,))
    lengths = p.cast(lengths, dtypes.INT64)
    return p.require(lengths, (lengths >= 0) & (lengths <= length), "sequence_lens is out of range")
