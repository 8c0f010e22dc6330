"""Runs a step function over time. A plan holds a few steps, and the host replays it for longer sequences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gpurt.prims.generic import concat
from gpurt.prims.host_tasks import GraphBody, TaskArray, TaskRuntime, run_queued, slice_rows
from gpurt.prims.tensor import Tensor
from gpurt.prims.views import select, unsqueeze

# From the states, one row of each sequence and the parameters: the next states, and a row of the output.
Step: TypeAlias = Callable[
    [Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], tuple[list[Tensor], Tensor]
]

# Steps to a plan: enough to hide the cost of a launch. What is left over runs in smaller powers of two.
_UNROLLED = 16


def run_over_time(
    step: Step,
    states: Sequence[Tensor],
    sequences: Sequence[Tensor],
    parameters: Sequence[Tensor],
    *,
    is_reversed: bool,
    keeps_output: bool,
) -> tuple[list[Tensor], Tensor | None]:
    """Applies `step` along non-empty sequences. Returns the final states and the stacked outputs.

    `step` outlives this trace, so any tensor that it needs must be among its arguments.
    """
    carried, scanned, length = len(states), len(sequences), sequences[0].shape[0]
    constants = [None if each.constant is None else each for each in parameters]
    operands = [*states, *sequences, *(each for each in parameters if each.constant is None)]
    steps = {
        count: _UnrolledSteps(step, count, carried, scanned, constants, is_reversed, keeps_output)
        for count in range(1, _UNROLLED + 1)
    }

    def run_in_pieces(host: TaskRuntime, *arrays: TaskArray) -> list[TaskArray]:
        resident = list(map(host.resident, arrays))
        current, length = resident[:carried], resident[carried].shape[0]
        pieces = []
        for done, count in _pieces(length):
            start = length - done - count if is_reversed else done
            slices = [slice_rows(host, each, start, count) for each in resident[carried : carried + scanned]]
            results = host.run(steps[count], [*current, *slices, *resident[carried + scanned :]])
            current = results[:carried]
            pieces += results[carried:]
        if not pieces:
            return current
        return [*current, host.join(pieces[::-1] if is_reversed else pieces, (length, *pieces[0].shape[1:]))]

    is_short = isinstance(length, int) and length <= _UNROLLED
    results = steps[int(length)](*operands) if is_short else run_queued(run_in_pieces, operands)
    return list(results[:carried]), results[carried] if keeps_output else None


def _pieces(length: int) -> Iterator[tuple[int, int]]:
    """Splits a length into runs of steps that one plan executes, and yields each one's start and count."""
    done = 0
    while done < length:
        count = min(1 << (length - done).bit_length() - 1, _UNROLLED)
        yield done, count
        done += count


@dataclass(eq=False)
class _UnrolledSteps(GraphBody):
    """`count` unrolled steps. Takes the states, rows of each sequence and the non-constant parameters."""

    step: Step
    count: int
    carried: int
    scanned: int
    constants: Sequence[Tensor | None]
    is_reversed: bool
    keeps_output: bool

    def __post_init__(self) -> None:
        self.input_count = self.carried + self.scanned + self.constants.count(None)
        self.output_count = self.carried + self.keeps_output

    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        states, sequences = arguments[: self.carried], arguments[self.carried : self.carried + self.scanned]
        variables = iter(arguments[self.carried + self.scanned :])
        parameters = [next(variables) if each is None else each for each in self.constants]
        outputs = {}
        for time in range(self.count)[:: -1 if self.is_reversed else 1]:
            items = [select(each, 0, time) for each in sequences]
            following, outputs[time] = self.step(states, items, parameters)
            states = tuple(following)
        if not self.keeps_output:
            return states
        return (*states, concat([unsqueeze(outputs[time], 0) for time in range(self.count)], 0))
