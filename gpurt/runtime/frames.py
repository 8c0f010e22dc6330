"""Turns a run's arrays into the input tensors of a trace, with symbols for the sizes that change."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gpurt import dtypes, prims
from gpurt.dims import Scope
from gpurt.ep import Array, to_host
from gpurt.plan.signature import Fact, History
from gpurt.plan.wiring import Wiring
from gpurt.prims import Tensor
from gpurt.trace import Progress, Routine, Stop


@dataclass(frozen=True)
class Past:
    """State for resuming the trace of one node after a graph break.

    The next plan takes the earlier plans' inputs, their kept results, and the host's results. It reuses their
    symbols and bounds, so that retracing reproduces the nodes that have already run.
    """

    scope: Scope
    shapes: Sequence[Fact]  # the patterns of their inputs
    values: Sequence[Fact]  # and of those that they read
    read: tuple[int, ...]
    answers: Mapping[int, range]  # for each interruption, the inputs that answer it
    done: tuple[int, ...]  # nodes
    reused: tuple[int, ...]  # the inputs that are their results


class Frame:
    """The symbolic input tensors of one trace, and the patterns that its plan's guards will check."""
    def __init__(
        self,
        routine: Routine,
        history: History,
        arrays: Sequence[Array],
        read: tuple[int, ...],
        past: Past | None,
    ) -> None:
        self._past = past = past or Past(Scope(), (), (), (), {}, (), ())
        self._read = read
        shapes = [array.shape for array in arrays]
        values = [value_fact(arrays[index]) for index in read]
        self.scope = past.scope.moved_to(
            [*past.shapes, *past.values], [*shapes[: len(past.shapes)], *values[: len(past.values)]]
        )

        def name(index: int) -> Hashable:
            return routine.inputs[index] if index < len(routine.inputs) else (routine.calls[0], index)

        new = [index for index in range(len(past.shapes), len(arrays)) if index not in past.reused]
        facts: dict[Hashable, Fact] = {("shape", name(index)): shapes[index] for index in new}
        facts |= {
            ("value", name(index)): values[at] for at, index in enumerate(read) if at >= len(past.values)
        }
        general = history.generalise(facts, self.scope)
        patterns = dict(enumerate(map(self.scope.adopt, past.shapes))) | dict(zip(new, general, strict=False))
        self.values = [*map(self.scope.adopt, past.values), *general[len(new) :]]

        self.tensors = [Tensor(array.dtype, patterns.get(index, ())) for index, array in enumerate(arrays)]
        for index, elements in zip(read, self.values, strict=True):
            array, shape = arrays[index], [int(dim) for dim in patterns[index]]
            if array.dtype in dtypes.INDICES:
                self.tensors[index] = prims.sizes(np.array(elements, object).reshape(shape), array.dtype)
            else:
                self.tensors[index] = prims.literal(to_host(array))
        self.shapes = [patterns.get(index, ()) for index in range(len(arrays))]

    def progress(self) -> Progress:
        """Returns what the tracer needs to skip the work before earlier graph breaks."""
        answers = {
            number: tuple(self.tensors[i] for i in span) for number, span in self._past.answers.items()
        }
        return Progress(answers, self._past.done)

    def reuse(self, results: Sequence[Tensor]) -> None:
        """Fills in the inputs that are results of earlier plans, whose shapes only the trace knows."""
        for index, tensor in zip(self._past.reused, results, strict=True):
            self.tensors[index], self.shapes[index] = tensor, tensor.shape

    def then(self, stop: Stop, kept: int, answered: int) -> Past:
        """Returns the state for the next trace, whose inputs grow by the kept and the host's results."""
        past, start = self._past, len(self.tensors)
        answer = range(start + kept, start + kept + answered)
        return Past(
            self.scope,
            self.shapes,
            self.values,
            (*self._read, *(answer if stop.task is None else ())),
            {**past.answers, stop.number: answer},
            (*past.done, *stop.done),
            (*past.reused, *range(start, start + kept)),
        )

    def describe(self, routine: Routine, wiring: Wiring) -> tuple[str, ...]:
        """Returns the plan's guards as lines of `explain()`."""

        def show(tensor: Tensor) -> str:
            is_read = tensor.constant is not None or tensor.host is not None
            return f"{tensor} = {prims.known_value(tensor).tolist()}" if is_read else str(tensor)

        names = [value.name for value in routine.inputs]
        names += [f"intermediate {index}" for index in range(len(self.tensors) - len(names))]
        inputs = zip(names, self.tensors, wiring.inputs, strict=True)
        return (
            *(f"{name} is {show(tensor)} on {place}" for name, tensor, place in inputs),
            *(f"{routine.outputs[a].name} shares the buffer of {names[b]}" for a, b in wiring.shared),
            *self.scope.describe(),
        )


def pass_on(value: ir.Value, tensor: Tensor, history: History) -> None:
    """Marks an output's symbolic sizes as changing, so that plans that read it start with symbols."""
    history.expect_changes(("shape", value), tensor.shape)
    if tensor.host is not None:
        history.expect_changes(("value", value), tuple(tensor.host.flat))


def value_fact(array: Array) -> Fact:
    """Returns an array's content as a tuple that guards can compare."""
    host = to_host(array)
    is_listed = host.dtype in dtypes.INDICES or host.dtype == dtypes.STRING
    return tuple(host.ravel().tolist()) if is_listed else (host.tobytes(),)
