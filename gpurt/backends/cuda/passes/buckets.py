"""Rounds the row counts that library calls freeze into a graph, so that a few graphs serve every size.

The arena has room for a plan's bounds, so a GEMM can run on rows past the real ones. They hold whatever
was there before, and give rows of the result that nothing reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpurt import dims, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.steps import LibraryCall, Rows, SizesBuffer, WeightBuffer, flatten, pointers
from gpurt.dims import Sym
from gpurt.plan.plan import Plan
from gpurt.plan.views import Buffer, View
from gpurt.prims import Tensor
from gpurt.prims.notes import Note, NoteKind

_BUCKETS_PER_OCTAVE = 8  # so that, from 64 rows on, a GEMM does at most an eighth more than it must
_LEAST_STEP = 8


def bucket(rows: int) -> int:
    return dims.round_up(rows, max(dims.next_power_of_two(rows) // (2 * _BUCKETS_PER_OCTAVE), _LEAST_STEP))


@dataclass(frozen=True)
class _Rounded:
    rows: Sym = field(compare=False)
    terms: dims.Polynomial  # of the rows; comparing these records no guard
    most: int

    def __call__(self, atoms: Sequence[int]) -> int:
        return min(bucket(dims.evaluate(self.rows, atoms)), self.most)

    def __str__(self) -> str:
        return f"{self.rows}, rounded up to a bucket"


def ends_its_buffer(matrix: View) -> bool:
    """Whether further rows would lie past all that the buffer holds, and within its size at the bounds."""
    (rows, columns), (stride, step) = matrix.shape[-2:], matrix.strides[-2:]
    return (
        dims.is_static((columns, stride, step, matrix.offset))
        and (step == 1 or columns == 1)
        and matrix.offset + columns <= stride
        and dims.same(rows * stride * matrix.dtype.itemsize, matrix.buffer.nbytes)
    )


def in_reusable_memory(builder: StepBuilder, matrix: View) -> View:
    """A copy, if a graph that froze the matrix where it lies would serve only one size."""
    if dims.is_static((matrix.shape, matrix.strides, matrix.offset)):
        return matrix
    has_room = ends_its_buffer(matrix) and matrix.buffer not in callers_inputs(builder)
    return matrix if has_room else builder.copied(matrix)


def callers_inputs(builder: StepBuilder) -> set[Buffer]:
    places = zip(builder.inputs, builder.plan.wiring.inputs, strict=True)
    return {view.buffer for view, place in places if place != "cpu"}


def is_callers_output(plan: Plan, tensor: Tensor) -> bool:
    """Whether its kernel is likely to write into the caller's memory on the device."""
    places = zip(plan.outputs, plan.wiring.outputs, strict=True)
    outputs = (output for output, place in places if output is not None and place != "cpu")
    return any(_viewed(output) is tensor for output in outputs)


def _viewed(tensor: Tensor) -> Tensor:
    while tensor.node is not None and tensor.node.primitive in (prims.RESHAPE, prims.PERMUTE):
        (tensor,) = tensor.node.operands
    return tensor


def round_rows(builder: StepBuilder) -> None:
    """Unless some call needs an exact size: then a graph serves only that, and spare rows are a waste."""
    wiring = builder.plan.wiring
    ends = zip((*builder.inputs, *builder.outputs), (*wiring.inputs, *wiring.outputs), strict=True)
    callers = {view.buffer for view, place in ends if view is not None and place != "cpu"}

    def has_room(buffer: Buffer) -> bool:
        return not (buffer in callers or isinstance(buffer, WeightBuffer | SizesBuffer))

    changing: dict[int, LibraryCall] = {}
    for index, step in enumerate(builder.steps):
        if isinstance(step, LibraryCall):
            frozen = [*flatten(step.arguments), *(pointer.offset for pointer in pointers(step))]
            symbols = sum(isinstance(each, Sym) for each in frozen)
            if symbols == 1 and step.rows is not None and all(map(has_room, step.rows.buffers)):
                changing[index] = step
            elif symbols:
                reason = f"a graph serves one size only, because {step.name} needs its exact sizes here"
                builder.notes.append(Note.of(NoteKind.GRAPH_PER_SIZE, f"{step.source.origins[0]}: {reason}"))
                return
    for index, step in changing.items():
        assert step.rows is not None
        builder.steps[index] = _with_more_rows(step, step.rows)


def _with_more_rows(step: LibraryCall, rows: Rows) -> LibraryCall:
    most = dims.upper_bound(rows.count)
    rounded = rows.count.scope.derive(_Rounded(rows.count, rows.count.terms, most), (0, most))
    return replace(step, arguments=tuple(rounded if each is rows.count else each for each in step.arguments))
