"""Runs a plan as a flat list of numpy calls over numbered registers."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpurt import dims, profiling
from gpurt.backends.cpu.elementwise_fusion import fuse_large_chains
from gpurt.backends.cpu.steps import bind_step
from gpurt.backends.cpu.thread_choice import ThreadChoice
from gpurt.backends.cpu.threads import call_with_threads
from gpurt.backends.cpu.workers import call_with_workers
from gpurt.dtypes import NDArray
from gpurt.ep import HOST, Array, OutputTarget, copy_to, to_host
from gpurt.ep.devices import CPU
from gpurt.plan.plan import Plan, describe_nodes, node_cost, origins_of, view_source
from gpurt.prims import Node, Tensor
from gpurt.prims.buffers import BufferPool, current_pool
from gpurt.prims.node_errors import NODE_ERRORS, error_for_node


class _NumpyStep(NamedTuple):
    function: Callable[..., Any]  # with the attributes that never change
    changing: str  # the key of the attributes that hold symbols, if there are any
    operands: Callable[[list[Any]], Sequence[Any]]
    results: slice | int
    dead: list[int]  # the registers that nothing reads afterwards
    origin: str


class _OutputRegister(NamedTuple):
    position: int
    register: int
    shared: int | None  # the input whose buffer it is bound to
    is_fresh: bool
    origin: str


class NumpyExecutable:
    def __init__(
        self, plan: Plan, constants: Mapping[Tensor, NDArray], pool: BufferPool, threads: int
    ) -> None:
        self._plan, self._pool, self._threads = plan, pool, threads
        self._nodes = nodes = fuse_large_chains(plan)
        self._thread_choice = ThreadChoice(nodes)
        tensors: list[Tensor | None] = [*plan.inputs, None]
        tensors += [tensor for node in nodes for tensor in node.outputs]
        tensors += [tensor for node in nodes for tensor in node.inputs]
        self._register = {
            tensor: index for index, tensor in enumerate(dict.fromkeys([*tensors, *plan.outputs]))
        }
        self._constants = [None if tensor is None else constants.get(tensor) for tensor in self._register]
        self._host_values = [
            (index, tensor, tuple(tensor.host.flat))
            for tensor, index in self._register.items()
            if tensor is not None and tensor.host is not None
        ]
        last_use = {tensor: node for node in nodes for tensor in (*node.operands, *node.outputs)}
        for output in plan.outputs:
            last_use.pop(output, None)  # type: ignore[arg-type]
        self._changing: dict[str, dict[str, Any]] = {}  # layers repeat them, so a run evaluates each once
        self._steps = [self._make_step(node, last_use) for node in nodes]
        shared = dict(plan.bindings.aliased)
        self._outputs = [
            _OutputRegister(index, self._register[tensor], shared.get(index), is_fresh, tensor.origin)
            for index, (tensor, is_fresh) in enumerate(zip(plan.outputs, _fresh_outputs(plan), strict=True))
            if tensor is not None
        ]

    def describe(self) -> Iterable[str]:
        return describe_nodes(self._nodes, self._plan)

    def run(
        self, inputs: Sequence[Array], targets: Sequence[OutputTarget], symbol_values: Sequence[int]
    ) -> list[Array | None]:
        call = call_with_workers if self._thread_choice.uses_workers(symbol_values) else call_with_threads
        return call(self._threads, self._run, inputs, targets, symbol_values)

    def _run(
        self, inputs: Sequence[Array], targets: Sequence[OutputTarget], symbol_values: Sequence[int]
    ) -> list[Array | None]:
        registers: list[Any] = self._constants.copy()
        registers[: len(inputs)] = map(to_host, inputs)
        for index, tensor, elements in self._host_values:
            values = np.array(dims.evaluate_shape(elements, symbol_values), tensor.dtype)
            registers[index] = values.reshape(tensor.shape)
        current = {
            key: {name: dims.substitute(value, symbol_values) for name, value in attributes.items()}
            for key, attributes in self._changing.items()
        }
        steps = self._steps if profiling.current.get() is None else self._timed_steps
        token = current_pool.set(self._pool)
        try:
            with np.errstate(all="ignore"):
                for function, changing, operands, results, dead, origin in steps:  # noqa: B007
                    if changing:
                        registers[results] = function(*operands(registers), **current[changing])
                    else:
                        registers[results] = function(*operands(registers))
                    for index in dead:
                        registers[index] = None
        except NODE_ERRORS as fault:
            raise error_for_node(origin, fault)  # noqa: B904
        finally:
            current_pool.reset(token)
        return self._deliver_outputs(registers, inputs, targets)

    @functools.cached_property
    def _timed_steps(self) -> list[_NumpyStep]:
        """The steps, each wrapped to report its time to the profiler."""

        def timed(step: _NumpyStep, node: Node) -> _NumpyStep:
            cost = node_cost(node, self._plan)._asdict()
            described = profiling.ProfiledStep(node.primitive.name, CPU, origins_of(node), cost)
            return step._replace(function=profiling.timed(step.function, described))

        return list(map(timed, self._steps, self._nodes))

    def _make_step(self, node: Node, last_use: dict[Tensor, Node]) -> _NumpyStep:
        fixed = {name: value for name, value in node.attributes.items() if dims.is_static(value)}
        changing = {name: value for name, value in node.attributes.items() if name not in fixed}
        if key := repr(changing) if changing else "":
            self._changing[key] = changing
        if node.primitive.updates:
            fixed["in_place"] = {
                index for index, tensor in enumerate(node.outputs) if tensor in self._plan.in_place
            }
        first = self._register[node.outputs[0]]
        dead = [self._register[x] for x in {*node.operands, *node.outputs} if last_use.get(x) is node]
        operands = _sequence_getter([self._register[tensor] for tensor in node.inputs])
        results = first if len(node.outputs) == 1 else slice(first, first + len(node.outputs))
        return _NumpyStep(bind_step(node, fixed), key, operands, results, dead, node.origin)

    def _deliver_outputs(
        self, registers: list[Any], inputs: Sequence[Array], targets: Sequence[OutputTarget]
    ) -> list[Array | None]:
        """Returns the outputs as arrays that the caller owns, or copies them into their bound targets."""
        results: list[Array | None] = [None] * len(targets)
        copies = []
        for index, register, shared, is_fresh, origin in self._outputs:
            array, target = registers[register], targets[index]
            if target is None:
                continue
            if shared is not None and array is inputs[shared]:  # updated in place, or passed through
                results[index] = target  # type: ignore[assignment]
                continue
            # An output is made the caller's own before any is written out, since it may be a view of an input
            # that another output overwrites.
            try:
                array = np.array(array, order="C", copy=None if is_fresh else True)
            except MemoryError as fault:
                raise error_for_node(origin, fault) from None
            results[index] = array
            if target is not HOST:
                copies.append((index, array, target))
        for index, array, target in copies:
            results[index] = copy_to(array, target)
        return results


def _sequence_getter(indices: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Like `operator.itemgetter`, but returns a sequence for any number of indices."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _fresh_outputs(plan: Plan) -> list[bool]:
    """Returns, for each output, whether it is a new array of this run that no other output shares."""
    taken: set[Tensor | None] = set(plan.in_place)
    fresh = []
    for output in plan.outputs:
        tensor = None if output is None else view_source(output)
        node = None if tensor in taken or tensor is None else tensor.node
        fresh.append(node is not None and not node.primitive.is_view)
        taken.add(tensor)
    return fresh
