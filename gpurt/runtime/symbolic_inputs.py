"""Turns a run's arrays into the input tensors of a trace, with symbols for the sizes that change."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gpurt import dtypes, prims
from gpurt.dims import SymbolScope, same
from gpurt.ep import Array, to_host
from gpurt.graph import declared_shape
from gpurt.plan.bindings import BufferBindings
from gpurt.plan.signature import Observation, ShapeHistory
from gpurt.prims import Tensor
from gpurt.trace import TraceableGraph, TraceProgress, TraceStop


@dataclass(frozen=True)
class ResumeState:
    """State for resuming the trace of one node after a graph break.

    The next plan takes the earlier plans' inputs, their kept results, and the host's results. It reuses their
    symbols and bounds, so that retracing reproduces the nodes that have already run.
    """

    scope: SymbolScope
    shapes: Sequence[Observation]  # the patterns of the earlier plans' inputs
    values: Sequence[Observation]  # the patterns of the values that they read
    read: tuple[int, ...]  # the inputs that are read as values
    answers: Mapping[int, range]  # for each graph break, the inputs that are the host's results
    done: tuple[int, ...]  # the nodes that have run, by position on the tape
    reused: tuple[int, ...]  # the inputs that are their results


class SymbolicInputs:
    """The symbolic input tensors of one trace, and the patterns that its plan's guards will check."""

    def __init__(
        self,
        graph: TraceableGraph,
        history: ShapeHistory,
        arrays: Sequence[Array],
        read: tuple[int, ...],
        resume: ResumeState | None,
    ) -> None:
        self._resume = resume = resume or ResumeState(SymbolScope(), (), (), (), {}, (), ())
        self._read = read
        shapes = [array.shape for array in arrays]
        values = [observe_value(arrays[index]) for index in read]
        self.scope = resume.scope.copy_for_run(
            [*resume.shapes, *resume.values], [*shapes[: len(resume.shapes)], *values[: len(resume.values)]]
        )

        def name(index: int) -> Hashable:
            return graph.inputs[index] if index < len(graph.inputs) else (graph.calls[0], index)

        new = [index for index in range(len(resume.shapes), len(arrays)) if index not in resume.reused]
        observed: dict[Hashable, Observation] = {("shape", name(index)): shapes[index] for index in new}
        observed |= {
            ("value", name(index)): values[at] for at, index in enumerate(read) if at >= len(resume.values)
        }
        general = _generalise(history, observed, self.scope, graph.inputs)
        patterns = dict(enumerate(map(self.scope.adopt, resume.shapes)))
        patterns.update(zip(new, general, strict=False))
        self.values = [*map(self.scope.adopt, resume.values), *general[len(new) :]]

        self.tensors = [Tensor(array.dtype, patterns.get(index, ())) for index, array in enumerate(arrays)]
        for index, elements in zip(read, self.values, strict=True):
            array, shape = arrays[index], [int(dim) for dim in patterns[index]]
            if array.dtype in dtypes.INDICES:
                self.tensors[index] = prims.sizes(np.array(elements, object).reshape(shape), array.dtype)
            else:
                self.tensors[index] = prims.literal(to_host(array))
        self.shapes = [patterns.get(index, ()) for index in range(len(arrays))]

    def progress(self) -> TraceProgress:
        """Returns what the tracer needs to skip the work before earlier graph breaks."""
        answers = {
            number: tuple(self.tensors[i] for i in span) for number, span in self._resume.answers.items()
        }
        return TraceProgress(answers, self._resume.done)

    def reuse(self, results: Sequence[Tensor]) -> None:
        """Fills in the inputs that are results of earlier plans, whose shapes only the trace knows."""
        for index, tensor in zip(self._resume.reused, results, strict=True):
            self.tensors[index], self.shapes[index] = tensor, tensor.shape

    def resume_state(self, stop: TraceStop, kept_count: int, result_count: int) -> ResumeState:
        """Returns the state for the next trace, whose inputs grow by the kept and the host's results."""
        resume, start = self._resume, len(self.tensors)
        host_results = range(start + kept_count, start + kept_count + result_count)
        return ResumeState(
            self.scope,
            self.shapes,
            self.values,
            (*self._read, *(host_results if stop.task is None else ())),
            {**resume.answers, stop.number: host_results},
            (*resume.done, *stop.done),
            (*resume.reused, *range(start, start + kept_count)),
        )

    def describe(self, graph: TraceableGraph, bindings: BufferBindings) -> tuple[str, ...]:
        """Returns the plan's guards as lines of `explain()`."""

        def show(tensor: Tensor) -> str:
            is_read = tensor.constant is not None or tensor.host is not None
            return f"{tensor} = {prims.known_value(tensor).tolist()}" if is_read else str(tensor)

        names = [value.name for value in graph.inputs]
        names += [f"intermediate {index}" for index in range(len(self.tensors) - len(names))]
        inputs = zip(names, self.tensors, bindings.inputs, strict=True)
        return (
            *(f"{name} is {show(tensor)} on {location}" for name, tensor, location in inputs),
            *(f"{graph.outputs[a].name} shares the buffer of {names[b]}" for a, b in bindings.aliased),
            *self.scope.describe(),
        )


def _generalise(
    history: ShapeHistory,
    observed: dict[Hashable, Observation],
    scope: SymbolScope,
    inputs: Sequence[ir.Value],
) -> list[Observation]:
    """Returns the history's patterns, in which the length of a vector declared as "n + 1" follows n.

    Such a vector holds the offsets of n sequences. With a symbol of its own, 65 of them would double the
    bound of a batch of 64, for which kernels are chosen.
    """
    declared = {("shape", value): declared_shape(value) or () for value in inputs}
    leading = {shape[0]: key for key, shape in declared.items() if shape and observed.get(key)}
    followers: dict[Hashable, Hashable] = {
        key: base
        for key, shape in declared.items()
        if len(shape) == 1 and str(shape[0]).endswith(" + 1")
        if (base := leading.get(str(shape[0]).removesuffix(" + 1")))
        if observed.get(key) == (observed[base][0] + 1,)
    }
    hidden = dict.fromkeys(followers, (0,))  # 0 never becomes a symbol
    patterns = dict(zip(observed, history.generalise(observed | hidden, scope), strict=False))
    return [
        (patterns[followers[key]][0] + 1,) if key in followers and same(pattern[0], 0) else pattern
        for key, pattern in patterns.items()
    ]


def propagate_symbolic_sizes(value: ir.Value, tensor: Tensor, history: ShapeHistory) -> None:
    """Marks an output's symbolic sizes as changing, so that plans that read it start with symbols."""
    history.expect_changes(("shape", value), tensor.shape)
    if tensor.host is not None:
        history.expect_changes(("value", value), tuple(tensor.host.flat))


def observe_value(array: Array) -> Observation:
    """Returns an array's content as a tuple that guards can compare."""
    host = to_host(array)
    is_listed = host.dtype in dtypes.INDICES or host.dtype == dtypes.STRING
    return tuple(host.ravel().tolist()) if is_listed else (host.tobytes(),)
