"""Rounds up the row counts of cuBLASLt calls, so that a few CUDA graphs serve every size.

The arena has room for a plan's upper bounds, so a GEMM can run on rows past the real ones. Those hold stale
data, and produce output rows that nothing reads.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from gpurt import dims
from gpurt.backends.cuda.steps import (
    LibraryCall,
    RoundableRows,
    SizesBuffer,
    Step,
    WeightBuffer,
    flatten,
    pointers,
)
from gpurt.dims import Dim, Sym
from gpurt.plan.views import Buffer
from gpurt.prims.notes import Note, NoteKind

_BUCKETS_PER_OCTAVE = 8  # so that, from 64 rows on, a GEMM does at most an eighth more than it must
_LEAST_STEP = 8


def bucket(rows: int) -> int:
    """Rounds a row count up to its bucket."""
    return dims.round_up(rows, max(dims.next_power_of_two(rows) // (2 * _BUCKETS_PER_OCTAVE), _LEAST_STEP))


@dataclass(frozen=True)
class _BucketedRows:
    """Computes a run's bucketed row count from its symbol values."""

    rows: Sym = field(compare=False)
    terms: dims.Polynomial  # of the rows; comparing these records no guard
    most: int

    def __call__(self, symbol_values: Sequence[int]) -> int:
        return min(bucket(dims.evaluate(self.rows, symbol_values)), self.most)

    def __str__(self) -> str:
        return f"{self.rows}, rounded up to a bucket"


def round_rows(steps: list[Step], callers: Collection[Buffer], notes: list[Note]) -> list[Step]:
    """Returns the steps with bucketed row counts. `callers` are the buffers that the caller owns.

    If any call needs an exact size, a graph serves only that size anyway, and nothing is rounded.
    """

    def has_room(buffer: Buffer) -> bool:
        return not (buffer in callers or isinstance(buffer, WeightBuffer | SizesBuffer))

    changing: dict[int, tuple[LibraryCall, RoundableRows]] = {}
    for index, step in enumerate(steps):
        if isinstance(step, LibraryCall):
            frozen = [*flatten(step.arguments), *(pointer.offset for pointer in pointers(step))]
            symbols = sum(isinstance(each, Sym) for each in frozen)
            if symbols == 1 and step.rows is not None and all(map(has_room, step.rows.buffers)):
                changing[index] = step, step.rows
            elif symbols:
                reason = f"a graph serves one size only, because {step.name} needs its exact sizes here"
                notes.append(Note.of(NoteKind.GRAPH_PER_SIZE, f"{step.source.origins[0]}: {reason}"))
                return steps
    return [_with_bucketed_rows(*changing[i]) if i in changing else step for i, step in enumerate(steps)]


def bucketed(count: Dim) -> Dim:
    """Returns a size that is `count` rounded up to its bucket in each run. A fixed count stays exact."""
    if not isinstance(count, Sym):
        return count
    most = dims.upper_bound(count)
    return count.scope.derive(_BucketedRows(count, count.terms, most), (0, most))


def _with_bucketed_rows(step: LibraryCall, rows: RoundableRows) -> LibraryCall:
    rounded = bucketed(rows.count)
    return replace(step, arguments=tuple(rounded if each is rows.count else each for each in step.arguments))
