"""Separates the outputs that the backend computes from those that it need not or cannot.

Between plans, an input that is passed through stays where it is, and sizes and arithmetic on them stay on the
host. A sequence is put together from the backend's results.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

import numpy as np

from gpurt import dims, errors
from gpurt.dims import SymbolScope
from gpurt.ep import HOST, Array, OutputTarget
from gpurt.ep.arrays import ANYWHERE
from gpurt.plan.bindings import BufferBindings
from gpurt.plan.pipeline import apply_rewrites, make_plan
from gpurt.prims import Tensor, containers
from gpurt.prims.notes import Note
from gpurt.prims.tape import MAX_HOST_SIZE, RUN_NUMBER
from gpurt.prims.tensor import unlink_nodes
from gpurt.runtime.backend import Executable
from gpurt.runtime.context import RuntimeContext
from gpurt.runtime.host_arithmetic import HostFormula, host_formula
from gpurt.runtime.rows import OutputStack
from gpurt.trace import Trace
from gpurt.trace.tracer import needed_nodes

Item = TypeVar("Item")
# Fetches one output, from the inputs, the backend's results and the symbol values.
_Route: TypeAlias = Callable[[Sequence[Array], Sequence[Array | None], Sequence[int]], Array | None]


def prepare_executable(
    context: RuntimeContext,
    scope: SymbolScope,
    bindings: BufferBindings,
    inputs: tuple[Tensor, ...],
    traced: Trace,
) -> tuple[Executable, list[Note]]:
    """Optimises and lowers a trace, and returns the executable with the plan's notes."""
    for node in traced.nodes:
        takes_container = any(x.dtype in containers.CONTAINERS for x in node.operands)
        if takes_container and node.primitive is not containers.MAKE_SEQUENCE:
            raise errors.InvalidArgument(
                f"{node.origin}: it takes tensors, not a sequence or an empty optional"
            )
    traced = apply_rewrites(traced, context.backend.declines_fused)
    overwrites_inputs = bool(bindings.overlapping)
    if traced.stop is not None:  # its outputs are for the host and the next plan
        bindings = bindings.with_new_outputs((ANYWHERE.location,) * len(traced.outputs))
    has_containers = any(each is not None and each.dtype in containers.CONTAINERS for each in traced.outputs)
    uses_run_number = any(node.primitive is RUN_NUMBER for node in traced.nodes)
    if has_containers or uses_run_number or ANYWHERE.location in bindings.outputs:
        routed = _RoutedExecutable(context, scope, bindings, inputs, traced, overwrites_inputs)
        return routed, routed.notes
    plan = make_plan(scope, bindings, inputs, traced)
    return context.backend.prepare(plan), plan.notes


class _RoutedExecutable:
    """Wraps a backend's executable to supply run numbers, and to assemble the outputs that bypass it."""

    def __init__(
        self,
        context: RuntimeContext,
        scope: SymbolScope,
        bindings: BufferBindings,
        inputs: tuple[Tensor, ...],
        traced: Trace,
        overwrites_inputs: bool,
    ) -> None:
        self._context = context
        self._input_index = {tensor: index for index, tensor in enumerate(inputs)}
        self._input_locations = bindings.inputs
        self._overwrites_inputs = overwrites_inputs  # then nothing may be left as an alias of one
        # The backend's outputs are those that go directly to a target, followed by the extra ones.
        self._direct = [
            tensor is not None and location != ANYWHERE.location and tensor.dtype not in containers.CONTAINERS
            for tensor, location in zip(traced.outputs, bindings.outputs, strict=True)
        ]
        self._extra: dict[Tensor, int] = {}
        self._routes = [
            _backend_result(index) if tensor is None or self._direct[index] else self._route(tensor)
            for index, tensor in enumerate(traced.outputs)
        ]
        # The outputs that a device allocates for the runtime, and their positions among its own.
        self._allocated = [
            (index, len(self._direct) + self._extra[tensor])
            for index, tensor in enumerate(traced.outputs)
            if tensor in self._extra and not self._direct[index] and context.memory is not HOST
        ]
        outputs = (*self._only_direct(traced.outputs), *self._extra)
        locations = (*self._only_direct(bindings.outputs), *[context.memory.location] * len(self._extra))

        nodes = needed_nodes(traced.nodes, outputs)
        unlink_nodes(set(traced.nodes) - set(nodes))
        traced = replace(traced, nodes=nodes, outputs=outputs)
        plan = make_plan(scope, bindings._replace(outputs=locations), inputs, traced)
        self._run_number_count = len(plan.inputs) - len(inputs)
        self._executable = context.backend.prepare(plan) if any(locations) else None
        self.notes = plan.notes

    def describe(self) -> Iterable[str]:
        return () if self._executable is None else self._executable.describe()

    def run(
        self, inputs: Sequence[Array], targets: Sequence[OutputTarget], symbol_values: Sequence[int]
    ) -> list[Array | None]:
        results: list[Array | None] = [None] * len(targets)
        if self._executable is not None:
            numbers = [
                np.array(next(self._context.run_numbers), np.int64) for _ in range(self._run_number_count)
            ]
            all_targets = [*self._only_direct(targets), *[self._context.memory] * len(self._extra)]
            for index, position in self._allocated:
                if type(targets[index]) is OutputStack:
                    all_targets[position] = targets[index]
            results = self._executable.run([*inputs, *numbers], all_targets, symbol_values)
        return [route(inputs, results, symbol_values) for route in self._routes]

    def _only_direct(self, items: Sequence[Item]) -> list[Item | None]:
        """Replaces with None the items of outputs that the backend does not write to their targets."""
        return [item if is_direct else None for item, is_direct in zip(items, self._direct, strict=True)]

    def _route(self, tensor: Tensor) -> _Route:
        """Returns a function that fetches an output from the inputs, the host or the backend's results."""
        if (items := containers.traced_items(tensor)) is not None:
            routes = [self._route(item) for item in items]
            return lambda *state: containers.box([route(*state) for route in routes])
        index = self._input_index.get(tensor)
        if index is not None and (tensor.dtype in containers.CONTAINERS or not self._overwrites_inputs):
            return lambda inputs, results, symbol_values: inputs[index]
        formula = self._known_on_host(tensor)
        if formula is None and self._context.memory is not HOST:
            formula = host_formula(tensor, self._known_on_host)
        if formula is not None:
            return lambda inputs, results, symbol_values: formula(inputs, symbol_values)
        return _backend_result(len(self._direct) + self._extra.setdefault(tensor, len(self._extra)))

    def _known_on_host(self, tensor: Tensor) -> HostFormula | None:
        """Returns the formula of a host input, a small constant or sizes, and None for any other tensor."""
        index = self._input_index.get(tensor)
        if index is not None and self._input_locations[index] == "cpu" and not self._overwrites_inputs:
            return lambda inputs, symbol_values: inputs[index]
        if tensor.constant is not None and tensor.size <= MAX_HOST_SIZE:
            value = np.array(tensor.constant.evaluate(), order="C")
            return lambda inputs, symbol_values: value
        if tensor.host is not None:
            sizes, dtype, shape = tuple(tensor.host.flat), tensor.dtype, tensor.host.shape
            return lambda inputs, symbol_values: np.array(
                dims.evaluate_shape(sizes, symbol_values), dtype
            ).reshape(shape)
        return None


def _backend_result(index: int) -> _Route:
    return lambda inputs, results, symbol_values: results[index]
