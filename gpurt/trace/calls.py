"""Nodes that are bound to their operator functions, and the interpreter that traces them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from gpurt import errors
from gpurt.dtypes import NDArray
from gpurt.prims import Tensor
from gpurt.prims.node_errors import NODE_ERRORS, error_for_node
from gpurt.prims.tape import check_result_limits, current_tape, weight

# An array is a weight of the main graph, which its name identifies.
Constants: TypeAlias = Mapping[ir.Value, NDArray | Tensor]


@dataclass(frozen=True, eq=False)
class OperatorCall:
    """An ONNX node, bound to the Python function that traces it."""

    label: str
    function: Callable[..., Any]
    inputs: tuple[ir.Value | None, ...]  # the node's own, and then what its subgraphs capture
    outputs: tuple[ir.Value | None, ...]
    keywords: Mapping[str, Any]


class CallInterpreter:
    """Runs operator calls on symbolic tensors, and holds the tensor of each ONNX value so far."""

    def __init__(self, inputs: Mapping[ir.Value, Tensor], constants: Constants) -> None:
        self._tensors = dict(inputs)
        self._constants = constants

    def __getitem__(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            constant = self._constants[value]
            is_traced = isinstance(constant, Tensor)
            self._tensors[value] = constant if is_traced else weight(value.name or "", constant)  # type: ignore[arg-type, assignment]
        return self._tensors[value]

    def each(self, values: Iterable[ir.Value | None]) -> tuple[Tensor | None, ...]:
        """Returns the tensor of each value, with None for an omitted one."""
        return tuple(None if value is None else self[value] for value in values)

    def run(self, call: OperatorCall) -> None:
        """Traces one call onto the current tape, and stores its outputs."""
        tape = current_tape()
        outer = tape.origin
        tape.origin = f"{outer}: {call.label}" if outer else call.label
        try:
            results = call.function(*self.each(call.inputs), **call.keywords)
            results = results if isinstance(results, tuple) else (results,)
            for result in results:
                if result is not None:
                    check_result_limits(result.dtype, result.shape)
        except NODE_ERRORS as fault:
            raise error_for_node(call.label, fault)  # noqa: B904
        finally:
            tape.origin = outer
        if any(call.outputs[len(results) :]):
            raise errors.InvalidGraph(f"{call.label}: the operator has only {len(results)} outputs")
        pairs = zip(call.outputs, results, strict=False)
        self._tensors.update({value: result for value, result in pairs if value is not None})


def needed_calls(calls: Sequence[OperatorCall], outputs: Iterable[ir.Value | None]) -> list[OperatorCall]:
    """Returns the calls that `outputs` depend on, in order."""
    needed, kept = set(outputs), []
    for call in reversed(calls):
        if any(value in needed for value in call.outputs if value):
            needed.update(call.inputs)
            kept.append(call)
    return kept[::-1]
