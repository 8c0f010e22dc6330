"""If, Loop and Scan, which run subgraphs. A loop's body is planned once and replayed for each iteration."""

from collections.abc import Sequence

import numpy as np

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.host_tasks import (
    GraphBody,
    RowStack,
    TaskArray,
    TaskRuntime,
    read_scalar,
    run_queued,
    select_row,
    stack,
)


@operator("If")
def if_(
    condition: Tensor, *, then_branch: GraphBody, else_branch: GraphBody, used_outputs: Sequence[bool]
) -> tuple[Tensor, ...]:
    for name, branch in (("then_branch", then_branch), ("else_branch", else_branch)):
        expect_arity(name, branch, 0, len(used_outputs))
    p.expect_type("the condition", condition, dtypes.BOOL)
    p.expect(condition.size == 1, f"the condition has shape {dims.show(condition.shape)}, not one element")
    return then_branch() if p.known_value(condition).item() else else_branch()


@operator("Loop")
def loop(
    trip_count: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Tensor,
    body: GraphBody,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    carried = len(initial)
    expect_arity("the body", body, 2 + carried, 1 + max(len(used_outputs), carried))
    trip_count = p.literal(np.iinfo(np.int64).max, dtypes.INT64) if trip_count is None else trip_count
    condition = p.literal(True) if condition is None else condition
    p.expect_type("the trip count", trip_count, dtypes.INT64)
    p.expect_type("the condition", condition, dtypes.BOOL)

    def run_iterations(
        host: TaskRuntime, most: TaskArray, goes_on: TaskArray, *arrays: TaskArray
    ) -> list[TaskArray]:
        resident, limit = list(map(host.resident, arrays)), read_scalar(host, most, "the trip count")
        states, captures = resident[:carried], resident[carried:]
        stacks = [host.new_stack(limit) for _ in range(body.output_count - 1 - carried)]
        counter_rank, condition_rank = (len(body.declared_input(at)[1] or ()) for at in (0, 1))
        true = np.array(True, ndmin=condition_rank)
        for iteration in range(limit):
            if not read_scalar(host, goes_on, "the condition"):  # it waits only if the device computed that
                break
            counter = np.array(iteration, np.int64, ndmin=counter_rank)
            goes_on, *states = host.run(body, [counter, true, *states, *captures], stacks)
        return states + [_stacked_or_empty(rows, body, at) for at, rows in enumerate(stacks, 1 + carried)]

    return run_queued(run_iterations, [trip_count, condition, *initial, *body.captures])


@operator("Scan", since=9)
def scan(
    *operands: Tensor,
    body: GraphBody,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    carried = _count_states(operands, body, num_scan_inputs, len(used_outputs))
    gathered = body.output_count - carried
    input_axes = _list_or_zeros("scan_input_axes", scan_input_axes, num_scan_inputs)
    output_axes = _list_or_zeros("scan_output_axes", scan_output_axes, gathered)
    inputs_reversed = _reversed_flags("scan_input_directions", scan_input_directions, num_scan_inputs)
    outputs_reversed = _reversed_flags("scan_output_directions", scan_output_directions, gathered)
    sequences = [_move_axis(x, axis, 0) for x, axis in zip(operands[carried:], input_axes, strict=True)]
    _expect_same_extent("length", sequences, 0)

    def run_iterations(host: TaskRuntime, *arrays: TaskArray) -> list[TaskArray]:
        resident = list(map(host.resident, arrays))
        return _run_scan(host, body, resident, carried, inputs_reversed, arrays[carried].shape[0])

    if sequences[0].shape[0] == 0:  # the body is traced only for the types and shapes of its outputs
        items = (p.full(x.shape[1:], 0, x.dtype) for x in sequences)
        empty = (p.full((0, *y.shape), 0, y.dtype) for y in body(*operands[:carried], *items)[carried:])
        results = (*operands[:carried], *empty)
    else:
        results = run_queued(run_iterations, [*operands[:carried], *sequences, *body.captures])
    stacks = zip(results[carried:], outputs_reversed, output_axes, strict=True)
    moved = (_move_axis(p.flip(y, 0) if is_reversed else y, 0, axis) for y, is_reversed, axis in stacks)
    return (*results[:carried], *moved)


@operator("Scan", since=8)
def scan_batches(
    sequence_lens: Tensor | None = None,
    *operands: Tensor,
    body: GraphBody,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    """Scan in opset 8, where each operand has a batch axis first. Outputs are zero past a sequence's end."""
    carried, count = _count_states(operands, body, num_scan_inputs, len(used_outputs)), len(operands)
    is_reversed = _reversed_flags("directions", directions, num_scan_inputs)
    _expect_same_extent("batch size", operands, 0)
    _expect_same_extent("length", operands[carried:], 1)
    batch, longest = operands[-1].shape[:2]
    p.expect(batch > 0, "the batch is empty")
    lengths = p.full((batch,), longest, dtypes.INT64) if sequence_lens is None else sequence_lens
    p.expect_type("sequence_lens", lengths, dtypes.INT64)
    p.expect_shape("sequence_lens", lengths, (batch,))

    def run_iterations(host: TaskRuntime, lengths: TaskArray, *arrays: TaskArray) -> list[TaskArray]:
        resident, longest = list(map(host.resident, arrays)), arrays[carried].shape[1]
        items = []
        for index, length in enumerate(host.read(lengths).tolist()):
            p.expect(0 < length <= longest, f"sequence_lens has {length}, but must be from 1 to {longest}")
            own = [select_row(host, array, index) for array in resident[:count]] + resident[count:]
            results = _run_scan(host, body, own, carried, is_reversed, length)
            items.append([*results[:carried], *(_pad_rows(host, y, longest) for y in results[carried:])])
        return [stack(host, column) for column in zip(*items, strict=True)]

    return run_queued(run_iterations, [lengths, *operands, *body.captures])


def expect_arity(name: str, body: GraphBody, inputs: int, outputs: int) -> None:
    """Raises `InvalidGraph` unless the subgraph has these numbers of inputs and outputs."""
    if (body.input_count, body.output_count) != (inputs, outputs):
        raise errors.InvalidGraph(
            f"{name} has {body.input_count} inputs and {body.output_count} outputs, "
            f"but the node needs {inputs} and {outputs}"
        )


def _run_scan(
    host: TaskRuntime,
    body: GraphBody,
    arrays: Sequence[TaskArray],
    carried: int,
    is_reversed: Sequence[bool],
    length: int,
) -> list[TaskArray]:
    """Iterates a Scan over `arrays` (states, sequences, captures). Returns final states, then outputs."""
    states, captures = list(arrays[:carried]), arrays[body.input_count :]
    sequences = list(zip(map(host.rows, arrays[carried : body.input_count]), is_reversed, strict=True))
    stacks = [host.new_stack(length) for _ in range(body.output_count - carried)]
    for step in range(length):
        items = [row_at(length - 1 - step if is_backward else step) for row_at, is_backward in sequences]
        states = host.run(body, [*states, *items, *captures], stacks)
    return [*states, *(rows.stacked() for rows in stacks)]


def _pad_rows(host: TaskRuntime, array: TaskArray, length: int) -> TaskArray:
    """Appends rows of zeros, up to `length`."""
    count, *row = array.shape
    return host.join([array, np.zeros((length - count, *row), array.dtype)], (length, *row))


def _stacked_or_empty(rows: RowStack, body: GraphBody, output: int) -> TaskArray:
    """Returns a loop's per-iteration outputs or, with none, an empty array of the declared type."""
    if rows.length:
        return rows.stacked()
    dtype, shape = body.declared_output(output)
    if dtype is None:
        raise errors.InvalidGraph(
            f"the body never runs, and does not declare the type of its output {output}"
        )
    return np.empty((0, *(dim or 0 for dim in shape or ())), dtype)


def _count_states(operands: Sequence[Tensor], body: GraphBody, sequences: int, outputs: int) -> int:
    """Checks a Scan's arity, and returns its number of loop-carried states."""
    if not 0 < sequences <= len(operands):
        raise errors.InvalidGraph(f"num_scan_inputs is {sequences}, but must be from 1 to {len(operands)}")
    carried = len(operands) - sequences
    expect_arity("the body", body, len(operands), max(outputs, carried))
    return carried


def _list_or_zeros(name: str, values: Sequence[int], count: int) -> Sequence[int]:
    if values and len(values) != count:
        raise errors.InvalidGraph(f"{name} has {len(values)} entries, not {count}")
    return values or (0,) * count


def _reversed_flags(name: str, values: Sequence[int], count: int) -> list[bool]:
    if not set(values) <= {0, 1}:
        raise errors.InvalidGraph(f"{name} is {list(values)}, but a direction is 0 or 1")
    return list(map(bool, _list_or_zeros(name, values, count)))


def _expect_same_extent(what: str, tensors: Sequence[Tensor], axis: int) -> None:
    shapes = " and ".join(dims.show(tensor.shape) for tensor in tensors)
    is_same = all(x.rank > axis and x.shape[axis] == tensors[0].shape[axis] for x in tensors)
    p.expect(is_same, f"the inputs must have one {what}, on axis {axis} of {shapes}")


def _move_axis(x: Tensor, source: int, target: int) -> Tensor:
    axes = list(range(x.rank))
    axes.insert(p.normal_axis(target, x.rank), axes.pop(p.normal_axis(source, x.rank)))
    return p.permute(x, axes)
