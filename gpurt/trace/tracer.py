"""The tracer: runs each node's operator on symbolic tensors, and keeps the primitives that are needed."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from gpurt import prims
from gpurt.dtypes import NDArray
from gpurt.prims import Node, Tensor
from gpurt.prims.containers import MAKE_SEQUENCE
from gpurt.prims.host_tasks import HostTask
from gpurt.prims.notes import Note
from gpurt.prims.tape import GraphBreak, Tape, recording
from gpurt.prims.tensor import unlink_nodes
from gpurt.trace.calls import CallInterpreter, Constants, OperatorCall, needed_calls
from gpurt.trace.reading import InputReader


@dataclass(frozen=True)
class TraceProgress:
    """What earlier plans have computed of one operator, so that retracing it continues from there."""

    answers: Mapping[int, tuple[Tensor, ...]] = field(default_factory=dict)  # host results, by graph break
    done: tuple[int, ...] = ()  # the nodes whose results were kept, by their position on the tape


@dataclass(frozen=True)
class TraceStop:
    """The graph break at which a trace ends. It outputs the task's operands, then the results of `done`."""

    label: str
    number: int  # of the graph break, within its operator
    task: HostTask | None  # None to read the one operand
    operand_count: int
    done: tuple[int, ...]


@dataclass(frozen=True)
class Trace:
    """The primitives that tracing recorded, in order, and the tensors of the outputs."""

    nodes: list[Node]
    outputs: tuple[Tensor | None, ...]
    notes: list[Note]
    reused: tuple[Tensor, ...] = ()  # the results of `TraceProgress.done`, which are now inputs
    stop: TraceStop | None = None


class HostSyncRequired(Exception):
    """`call` needs a graph break: the host must read data, or run a task, before it can be traced."""

    def __init__(self, call: OperatorCall) -> None:
        self.call = call


class InputValuesRequired(Exception):
    """Operators need the values of these inputs, so the graph must be traced again with them."""

    def __init__(self, values: Sequence[ir.Value]) -> None:
        self.values = values


def trace(
    calls: Sequence[OperatorCall],
    inputs: Mapping[ir.Value, Tensor],
    constants: Constants,
    outputs: Sequence[ir.Value | None],
    declines: Callable[[Node], str | None],
    progress: TraceProgress | None = None,
    read: Callable[[ir.Value], NDArray] | None = None,
) -> Trace:
    """Traces the calls that `outputs` need into primitives.

    At a graph break it raises `HostSyncRequired` or, given `progress`, returns the trace so far. Given
    `read`, which returns an input's value in this run, it raises `InputValuesRequired` where that avoids the
    break.
    """
    interpreter = CallInterpreter(inputs, constants)
    tape = Tape(declines, answers={} if progress is None else progress.answers)
    reader = None if read is None or tape.answers else InputReader(inputs, read)
    result = Trace([], (), [])
    try:
        interruption = None
        with recording(tape):
            for call in needed_calls(calls, outputs):
                if reader is not None:
                    tape.peek = functools.partial(reader.try_evaluate, operands=interpreter.each(call.inputs))
                try:
                    interpreter.run(call)
                except GraphBreak as error:
                    interruption = error.with_traceback(None)
                    break
        if reader and reader.wanted:
            raise InputValuesRequired(reader.wanted)
        if interruption and progress is None:
            raise HostSyncRequired(call)
        reused = _detach(tape, progress)
        if interruption:
            result = _trace_up_to_break(tape, interruption, call.label, reused)
        else:
            wanted = interpreter.each(outputs)
            result = Trace(needed_nodes(tape.nodes, wanted), wanted, tape.notes, reused)
    finally:
        unlink_nodes(set(tape.nodes) - set(result.nodes))
    return result


def _detach(tape: Tape, progress: TraceProgress | None) -> tuple[Tensor, ...]:
    """Turns the results that earlier plans computed into inputs of this trace, and returns them."""
    reused = tuple(t for index in (progress.done if progress else ()) for t in tape.nodes[index].outputs)
    for tensor in reused:
        tensor.node = None
    return reused


def _trace_up_to_break(tape: Tape, interruption: GraphBreak, label: str, reused: tuple[Tensor, ...]) -> Trace:
    """Returns the trace up to a graph break, which also outputs what is costly or unsafe to recompute.

    Views and elementwise nodes are not kept, since they fuse into their readers.
    """
    nodes = needed_nodes(tape.nodes, interruption.operands)
    cheap = (*prims.ELEMENTWISE, MAKE_SEQUENCE)
    kept = {node for node in nodes if not (node.primitive.is_view or node.primitive in cheap)}
    done = tuple(index for index, node in enumerate(tape.nodes) if node in kept)
    outputs = (*interruption.operands, *(tensor for index in done for tensor in tape.nodes[index].outputs))
    stop = TraceStop(label, interruption.number, interruption.task, len(interruption.operands), done)
    return Trace(nodes, outputs, tape.notes, reused, stop)


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[Tensor | None]) -> list[Node]:
    """Returns the nodes that `outputs` depend on, in order."""
    needed = {tensor.node for tensor in outputs if tensor is not None}
    for node in reversed(nodes):
        if node in needed:
            needed.update(tensor.node for tensor in node.operands)
    return [node for node in nodes if node in needed]
