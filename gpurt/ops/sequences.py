"""Sequences and optionals.

A short sequence that is built in the same plan is a list of tensors there, and costs nothing. Any other is
handled by the host between two plans, so that no plan depends on its length. Its tensors stay on the device.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.control import expect_arity
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.containers import (
    CONTAINERS,
    EMPTY_OPTIONAL,
    SEQUENCE,
    box,
    empty_optional,
    make_sequence,
    traced_items,
    unbox,
)
from gpurt.prims.host_tasks import GraphBody, TaskArray, TaskRuntime, read_scalar, run_on_host, run_queued

# Parts of a SplitToSequence. An empty tensor can have any length, so memory alone is no limit.
_MOST_TRACED, _MOST_PARTS = 64, 1 << 24


@operator("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> Tensor:
    return make_sequence([])


@operator("SequenceConstruct", since=11)
def sequence_construct(*items: Tensor) -> Tensor:
    _expect_one_type(items)
    return make_sequence(items)


@operator("SequenceLength", since=11)
def sequence_length(sequence: Tensor) -> Tensor:
    if (items := _checked_traced_items(sequence)) is not None:
        return p.sizes(len(items))
    return run_on_host(lambda host, held: [np.array(len(unbox(held)), np.int64)], [sequence])[0]


@operator("SequenceAt", since=11)
def sequence_at(sequence: Tensor, position: Tensor) -> Tensor:
    return _call_on_items(
        lambda items, at: items[_checked_index(at, len(items), len(items) - 1)], sequence, position
    )


@operator("SequenceInsert", since=11)
def sequence_insert(sequence: Tensor, item: Tensor, position: Tensor | None = None) -> Tensor:
    def insert(items: list[Any], at: int | None, item: Any) -> list[Any]:
        _expect_one_type([*items[:1], item])
        items.insert(len(items) if at is None else _checked_index(at, len(items), len(items)), item)
        return items

    return _call_on_items(insert, sequence, position, item)


@operator("SequenceErase", since=11)
def sequence_erase(sequence: Tensor, position: Tensor | None = None) -> Tensor:
    def erase(items: list[Any], at: int | None) -> list[Any]:
        del items[_checked_index(-1 if at is None else at, len(items), len(items) - 1)]
        return items

    return _call_on_items(erase, sequence, position)


@operator("SplitToSequence", since=11)
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    axis = p.normal_axis(axis, x.rank)
    is_squeezed = split is None and not keepdims
    split = p.literal(1, dtypes.INT64) if split is None else split
    p.expect_type("split", split, dtypes.INDICES)
    p.expect_rank("split", split, 0, 1)
    length = x.shape[axis]
    count = split.shape[0] if split.rank else _count_parts(length, *p.known_dims(split))
    if isinstance(count, int) and count <= _MOST_TRACED:
        parts = [p.narrow(x, axis, *span) for span in _spans(length, p.known_dims(split), split.rank)]
        return make_sequence(
            [p.reshape(part, _without(part.shape, axis)) if is_squeezed else part for part in parts]
        )

    p.expect(count <= _MOST_PARTS, f"it would make {dims.traced_value(count)} parts, more than {_MOST_PARTS}")
    restore = _RestoreAxis(axis, is_squeezed)

    def split_rows(host: TaskRuntime, rows: TaskArray, extents: TaskArray) -> list[TaskArray]:
        rows, inner = host.resident(rows), rows.shape[1:]
        spans = _spans(rows.shape[0], host.read(extents).ravel().tolist(), len(extents.shape))
        parts = (host.part(rows, int(start) * math.prod(inner), (int(n), *inner)) for start, n in spans)
        return [box([restore.apply(host, part) for part in parts])]

    return run_queued(split_rows, [p.permute(x, [axis, *_without(range(x.rank), axis)]), split])[0]


@operator("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    if (items := _checked_traced_items(sequence)) is not None:
        p.expect(items, "the sequence is empty")
        return p.concat([p.unsqueeze(item, axis) if new_axis else item for item in items], axis)

    def join_items(host: TaskRuntime, held: TaskArray) -> list[TaskArray]:
        """Joins the tensors end to end, and returns the indices that gather them into a concatenation."""
        items = unbox(held)
        p.expect(items, "the sequence is empty")
        at = p.normal_axis(axis, len(items[0].shape) + bool(new_axis))
        shapes = [(*x.shape[:at], 1, *x.shape[at:]) if new_axis else x.shape for x in items]
        first = next((shape for shape in shapes if math.prod(shape)), shapes[0])
        for shape in shapes:
            fits = len(shape) == len(first) and _without(shape, at) == _without(first, at)
            is_ignored = math.prod(first) and not math.prod(shape) and not new_axis  # as in Concat
            p.expect(fits or is_ignored, f"cannot join {list(first)} and {list(shape)} on axis {at}")
        extents = np.array([s[at] if math.prod(s) or not math.prod(first) else 0 for s in shapes], np.int64)
        outer, total = math.prod(first[:at]), int(extents.sum())
        starts = np.repeat((np.cumsum(extents) - extents) * (outer - 1), extents) + np.arange(total)
        joined = host.join(items, (outer * total, *first[at + 1 :]))
        return [joined, starts, np.repeat(extents, extents), np.empty((*first[:at], 0), np.uint8)]

    joined, starts, strides, leading = run_queued(join_items, [sequence])
    outer = dims.product(leading.shape[:-1])
    shape = (*leading.shape[:-1], *starts.shape, *joined.shape[1:])
    return p.reshape(
        joined if outer == 1 else p.gather(joined, starts + p.iota(outer, 0, 2) * strides), shape
    )


@operator("SequenceMap", since=17)
def sequence_map(
    sequence: Tensor, *others: Tensor, body: GraphBody, used_outputs: Sequence[bool]
) -> tuple[Tensor, ...]:
    _checked_traced_items(sequence)
    expect_arity("the body", body, 1 + len(others), len(used_outputs))

    def map_body(host: TaskRuntime, *arrays: TaskArray) -> list[TaskArray]:
        length = len(unbox(arrays[0]))
        columns = [
            unbox(array)
            if at < body.input_count and array.dtype == SEQUENCE
            else [host.resident(array)] * length
            for at, array in enumerate(arrays)
        ]
        lengths = sorted(set(map(len, columns)))
        p.expect(len(lengths) == 1, f"the sequences must have one length, not {lengths}")
        results = [host.run(body, arguments) for arguments in zip(*columns, strict=True)]
        return [box(each[index] for each in results) for index in range(body.output_count)]

    return run_queued(map_body, [sequence, *others, *body.captures])


@operator("Optional", since=15)
def optional(value: Tensor | None = None, *, type: ir.TypeAndShape | None = None) -> Tensor:
    return empty_optional() if value is None else value


@operator("OptionalHasElement", since=15)
def optional_has_element(value: Tensor | None = None) -> Tensor:
    return p.literal(value is not None and value.dtype != EMPTY_OPTIONAL)


@operator("OptionalGetElement", since=15)
def optional_get_element(value: Tensor) -> Tensor:
    p.expect(value.dtype != EMPTY_OPTIONAL, "the optional is empty")
    return value


def _checked_traced_items(sequence: Tensor) -> list[Tensor] | None:
    """Checks that the input is a sequence. Returns its tensors if this trace built it, and otherwise None."""
    p.expect(sequence.dtype == SEQUENCE, "the input is not a sequence of tensors")
    return traced_items(sequence)


def _call_on_items(
    function: Callable[..., Any], sequence: Tensor, position: Tensor | None, *others: Tensor
) -> Tensor:
    """Calls `function(items, position, *others)` while tracing if those are known, or else as a host task."""
    items = _checked_traced_items(sequence)
    if position is not None:
        p.expect_type("the position", position, dtypes.INDICES)
        p.expect(position.size == 1, f"the position has shape {dims.show(position.shape)}, not one element")
    if items is not None and (position is None or position.constant is not None):
        result: Tensor | list[Tensor] = function(
            items, None if position is None else p.known_ints(position)[0], *others
        )
        return make_sequence(result) if isinstance(result, list) else result
    count = len(others)

    def edit_arrays(host: TaskRuntime, held: TaskArray, *arrays: TaskArray) -> list[TaskArray]:
        at = read_scalar(host, arrays[count], "the position") if arrays[count:] else None
        result = function(list(unbox(held)), at, *arrays[:count])
        return [box(result) if isinstance(result, list) else result]

    return run_on_host(edit_arrays, [sequence, *others, *([] if position is None else [position])])[0]


def _checked_index(position: int, length: int, highest: int) -> int:
    p.expect(-length <= position <= highest, f"position {position} is outside a sequence of {length}")
    return position + length if position < 0 else position


def _expect_one_type(items: Sequence[Any]) -> None:
    p.expect(all(item.dtype not in CONTAINERS for item in items), "a sequence holds only tensors")
    p.common_type(items)


def _count_parts(length: Dim, extent: Dim) -> Dim:
    p.expect(extent > 0, "split must be positive")
    return (length + extent - 1) // extent


def _spans(length: Dim, extents: Sequence[Dim], rank: int) -> list[tuple[Dim, Dim]]:
    """Returns the start and extent of each part. A `split` of rank 0 is the extent of all but the last."""
    if not rank:
        (extent,) = extents
        return [(extent * i, min(extent, length - extent * i)) for i in range(_count_parts(length, extent))]
    fits = all(extent >= 0 for extent in extents) and sum(extents) == length
    p.expect(fits, f"cannot split {dims.traced_value(length)} elements into {dims.show(extents)}")
    return list(zip(itertools.accumulate(extents, initial=0), extents, strict=False))


def _without(items: Sequence[Any], index: int) -> tuple[Any, ...]:
    return (*items[:index], *items[index + 1 :])


class _RestoreAxis(GraphBody):
    """Moves the split axis of a part, which was sliced with that axis first, back to its position."""

    input_count = output_count = 1

    def __init__(self, axis: int, is_squeezed: bool) -> None:
        self._axis, self._is_squeezed = axis, is_squeezed

    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        (part,) = arguments
        return (p.permute(part, [*range(1, self._axis + 1), 0, *range(self._axis + 1, part.rank)]),)

    def apply(self, host: TaskRuntime, part: TaskArray) -> TaskArray:
        """Restores the axis of `part`: as a view where no element moves, or else by running this body."""
        extent, *others = part.shape
        if extent > 1 and self._axis:
            return host.run(self, [part])[0]
        kept = [] if self._is_squeezed else [extent]
        return host.part(part, 0, (*others[: self._axis], *kept, *others[self._axis :]))
