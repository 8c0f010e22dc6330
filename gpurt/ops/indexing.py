"""Operators that select elements."""

from collections.abc import Sequence

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.generic import gather_along


def _slice(
    x: Tensor, starts: Sequence[Dim], ends: Sequence[Dim], axes: Sequence[int], steps: Sequence[int]
) -> Tensor:
    """Applies ONNX's Slice, with its clamping of starts and ends, as one view for each axis."""
    p.expect(
        len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length"
    )
    for start, end, axis, step in zip(starts, ends, p.normal_axes(axes, x.rank), steps, strict=True):
        p.expect(step != 0, "a step is zero")
        length = x.shape[axis]
        start, end = (index + length if index < 0 else index for index in (start, end))
        if step > 0:
            start = min(length, max(start, 0))
            span = min(length, end) - start
        else:
            start = min(length - 1, max(start, 0))
            # Exporters write the largest integer for "to the end" in both directions.
            span = start - (-1 if end in (2**31 - 1, 2**63 - 1) else max(end, -1))
        if span <= abs(step):  # at most one element, so a huge step never reaches a stride
            x = p.narrow(x, axis, *((start, 1) if span > 0 else (0, 0)))
        else:
            x = p.narrow(x, axis, start, (span + abs(step) - 1) // abs(step), step)
    return x


@operator("Slice")
def slice_by_attributes(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    return _slice(x, starts, ends, range(len(starts)) if axes is None else axes, [1] * len(starts))


@operator("Slice", since=10)
def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    first = p.known_dims(starts)
    return _slice(
        x,
        first,
        p.known_dims(ends),
        range(len(first)) if axes is None else p.known_ints(axes),
        [1] * len(first) if steps is None else p.known_ints(steps),
    )


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.constant is not None and indices.rank == 0 and indices.dtype in dtypes.INDICES:
        axis, (index,) = p.normal_axis(axis, x.rank), p.known_ints(indices)
        length = x.shape[axis]
        if -length <= index < length:  # one fixed position, such as a first token, is a view
            return p.select(x, axis, index if index >= 0 else length + index)
    return p.gather(x, indices, axis)


@operator("GatherElements", since=11)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    p.expect_rank("the indices", indices, x.rank)
    return gather_along(x, indices, axis)


def index_columns(indices: Tensor) -> list[Tensor]:
    """Splits index tuples along the last axis into one tensor for each coordinate."""
    return [p.select(indices, -1, each) for each in range(indices.shape[-1])]


@operator("GatherND", since=11)
@operator("GatherND", domain=MICROSOFT)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    p.expect_type("the indices", indices, dtypes.INDICES)
    fits = 0 <= batch_dims < indices.rank and 1 <= indices.shape[-1] <= x.rank - batch_dims
    p.expect(
        fits and indices.shape[:batch_dims] == x.shape[:batch_dims],
        f"indices of shape {dims.show(indices.shape)} do not fit data of shape {dims.show(x.shape)}",
    )
    batches = [p.iota(extent, axis, indices.rank - 1) for axis, extent in enumerate(x.shape[:batch_dims])]
    return p.gather_at(x, batches + index_columns(indices))


@operator("ReverseSequence", since=10)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    p.expect({batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be 0 and 1, in either order")
    p.expect(x.rank >= 2, f"the input has shape {dims.show(x.shape)}, but needs two axes or more")
    p.expect_type("sequence_lens", lengths, dtypes.INT64)
    p.expect_shape("sequence_lens", lengths, (x.shape[batch_axis],))
    fits = (lengths >= 0) & (lengths <= x.shape[time_axis])
    lengths = p.unsqueeze(p.require(lengths, fits, "a sequence length is out of range"), time_axis)
    coordinates = [p.iota(x.shape[axis], axis, 2) for axis in range(2)]
    time = coordinates[time_axis]
    coordinates[time_axis] = p.where(time < lengths, lengths - 1 - time, time)
    return p.gather_at(x, coordinates)


@operator("Trilu", since=14)
@operator("Trilu", domain=MICROSOFT)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    p.expect(x.rank >= 2, f"the input has shape {dims.show(x.shape)}, but needs two axes or more")
    diagonal = p.iota(x.shape[-1]) - p.iota(x.shape[-2], 0, 2)
    offset = 0 if k is None else p.reshape(k, ())
    blank = p.literal("" if x.dtype == dtypes.STRING else 0, x.dtype)
    return p.where(diagonal >= offset if upper else diagonal <= offset, x, blank)
