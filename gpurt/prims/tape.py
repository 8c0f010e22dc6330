"""Tracing: a primitive is constant-folded if its operands are known, and otherwise recorded on the tape."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpurt import dims, dtypes
from gpurt.dims import Dim, Shape, Sym
from gpurt.dtypes import DType, NDArray
from gpurt.graph import limits
from gpurt.prims.checks import expect
from gpurt.prims.core import ELEMENTWISE
from gpurt.prims.float16_folding import fold_in_float32
from gpurt.prims.notes import Note, NoteKind
from gpurt.prims.size_formulas import computes_index_table, derived_floats, derived_sizes
from gpurt.prims.tensor import (
    MAX_EAGER_ELEMENTS,
    LazyConstant,
    Node,
    Primitive,
    Tensor,
    TensorType,
    unlink_nodes,
)

# Host values are evaluated one by one on every run, so they are only for things the size of a shape.
MAX_HOST_SIZE = 64
_MAX_REEVALUATED_NODES = 64  # evaluated on the host to read one result

RUN_NUMBER = Primitive("run number", None)  # a plan turns it into an input


@dataclass
class Tape:
    """The state of a trace in progress: the nodes recorded so far, and the results of its graph breaks."""

    # Why the backend wants a node's decomposition instead of the node, or None if it takes the node.
    declines: Callable[[Node], str | None]
    origin: str = ""
    nodes: list[Node] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    # The results of the graph breaks that earlier traces stopped at, by number.
    answers: Mapping[int, tuple[Tensor, ...]] = field(default_factory=dict)
    graph_breaks: int = 0
    # Returns a tensor's value in this run, if the runtime knows it and will retrace with a guard on it.
    peek: Callable[[Tensor], NDArray | None] | None = None
    read: dict[Tensor, Tensor] = field(default_factory=dict)  # the value of each tensor that has been read


_tape: ContextVar[Tape] = ContextVar("tape")


@contextmanager
def recording(tape: Tape) -> Iterator[None]:
    """Makes `tape` the current tape inside the `with` block."""
    token = _tape.set(tape)
    try:
        yield
    finally:
        _tape.reset(token)


def current_tape() -> Tape:
    return _tape.get()


class GraphBreak(Exception):
    """Stops a trace until the host has run `task` on the operands or, with no task, read the one operand."""

    def __init__(self, number: int, task: Callable[..., Any] | None, operands: Sequence[Tensor]) -> None:
        self.number, self.task, self.operands = number, task, operands


def graph_break(task: Callable[..., Any] | None, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Has the host run `task` on the operands' data or, with no task, read the one operand.

    The first trace raises `GraphBreak` here. The runtime then traces again, and this returns the results.
    """
    tape = _tape.get()
    tape.graph_breaks += 1
    if tape.graph_breaks not in tape.answers:
        raise GraphBreak(tape.graph_breaks, task, operands)
    return tape.answers[tape.graph_breaks]


def run_number() -> Tensor:
    """Returns a 0-d int64 run-time counter that differs for every call, and for every run of the plan."""
    return record(RUN_NUMBER, [], [(dtypes.INT64, ())])[0]


def weight(name: str, value: NDArray) -> Tensor:
    """Returns a constant tensor for the weight that the model stores under `name`."""
    return Tensor(value.dtype, value.shape, LazyConstant(f"weight {name!r}".encode(), value))


def literal(value: Any, dtype: DType | None = None) -> Tensor:
    """Returns a constant tensor that holds a copy of `value`, keyed by its content."""
    return literal_from_array(np.array(value, dtype))


def literal_from_array(array: NDArray) -> Tensor:
    """Like `literal`, but keeps `array` itself instead of a copy."""
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.ravel().view(np.uint8).data
    identity = f"literal {array.dtype} {array.shape} ".encode()
    return Tensor(array.dtype, array.shape, LazyConstant(identity, array, content=content))


def sizes(values: Any, dtype: DType = dtypes.INT64) -> Tensor:
    """Returns a tensor that holds these `Dim`s: a host value, or a constant if none is symbolic."""
    array = np.array(values, object)
    if dims.is_static(tuple(array.flat)):
        return literal(array.astype(dtype))
    return Tensor(dtype, array.shape, host=array)


def known_value(tensor: Tensor) -> NDArray:
    """Returns the tensor's value while tracing. Run-time data costs a guard or a graph break."""
    if tensor.constant is not None:
        return tensor.constant.evaluate()
    if tensor.host is not None:
        return tensor.host
    if dims.same(tensor.size, 0):
        return np.empty([int(dim) for dim in tensor.shape], tensor.dtype)
    if tensor.dtype in dtypes.FLOATS and (value := derived_floats(tensor)) is not None:
        return value
    if (on_host := _reevaluate_on_host(tensor, {})) is not tensor:
        return known_value(on_host)
    tape = _tape.get()
    if tape.peek is not None and (value := tape.peek(tensor)) is not None:
        return value
    if tensor not in tape.read:
        (tape.read[tensor],) = graph_break(None, [tensor])
    return known_value(tape.read[tensor])


def known_dims(tensor: Tensor) -> list[Dim]:
    """Returns the elements of an integer tensor, such as a shape. Dynamic ones stay symbolic."""
    expect(tensor.dtype in dtypes.INTEGERS, f"sizes and axes must be integers, not {tensor.dtype}")
    limits.check("the number of sizes or axes", dims.traced_value(tensor.size), limits.MAX_SIZES_READ)
    values: list[Dim] = known_value(tensor).ravel().tolist()
    return values


def known_ints(tensor: Tensor) -> list[int]:
    """Returns the elements of an integer tensor, such as axes, and ties the plan to those values."""
    return [int(value) for value in known_dims(tensor)]


def check_result_limits(dtype: DType, shape: Shape) -> None:
    """Raises if an operator's output, even a view, exceeds the limits on rank or bytes."""
    limits.check("the rank of a result", len(shape), limits.MAX_RANK)
    _check_bytes(dtype, shape)


def _check_bytes(dtype: DType, shape: Shape) -> None:
    """Raises if a tensor is too large. An empty axis counts as 1, since the others still have strides."""
    nbytes = dtype.itemsize
    for dim in shape:
        nbytes *= dims.traced_value(dim) or 1
    if nbytes > limits.MAX_TENSOR_BYTES:
        limits.check(f"the number of bytes in {dtype}{dims.show(shape)}", nbytes, limits.MAX_TENSOR_BYTES)


def apply(
    primitive: Primitive, inputs: Sequence[Tensor | None], result: TensorType, /, **attributes: Any
) -> Tensor:
    """Applies a primitive with one output: constant-folds it if possible, and otherwise records it."""
    folded = _fold(primitive, inputs, result, attributes)
    return record(primitive, inputs, [result], **attributes)[0] if folded is None else folded


def record(
    primitive: Primitive, inputs: Sequence[Tensor | None], results: Sequence[TensorType], /, **attributes: Any
) -> tuple[Tensor, ...]:
    """Appends a node to the tape, or traces its decomposition if the backend declines it. Never folds."""
    tape = _tape.get()
    for result in () if primitive.is_view else results:
        _check_bytes(*result)
    # Derived sizes follow the rule for inputs, so that no pass or kernel meets a symbol that is 0 or 1.
    for size in [dim for _, shape in results for dim in shape if isinstance(dim, Sym) and dim < 2]:
        results = [(dtype, dims.specialize(shape, size)) for dtype, shape in results]
        attributes = {name: dims.specialize(value, size) for name, value in attributes.items()}
    node = Node(primitive, tuple(inputs), attributes, tape.origin)
    node.outputs = tuple(Tensor(dtype, shape, node=node) for dtype, shape in results)
    if primitive.decomposition is not None and (reason := tape.declines(node)):
        text = f"{tape.origin}: {primitive} runs as its decomposition, because {reason}"
        tape.notes.append(Note.of(NoteKind.DECOMPOSED, text))
        unlink_nodes([node])
        outputs = primitive.decomposition(*inputs, **attributes)
        return outputs if isinstance(outputs, tuple) else (outputs,)
    tape.nodes.append(node)
    return node.outputs


def _fold(
    primitive: Primitive, inputs: Sequence[Tensor | None], result: TensorType, attributes: Mapping[str, Any]
) -> Tensor | None:
    """Returns the result as a lazy constant or a host value, or None if it must be computed at run time."""
    dtype, shape = result
    operands = [tensor for tensor in inputs if tensor is not None]
    if not (dims.is_static(shape) and dims.is_static(attributes)):
        return None
    size = dims.product(shape)
    if all(tensor.constant is not None for tensor in operands):
        if (unrounded := fold_in_float32(apply, primitive, inputs, result, attributes)) is not None:
            return unrounded
        if size == 0 or not primitive.is_view:
            _check_bytes(dtype, shape)
        keys = [None if tensor is None else tensor.constant and tensor.constant.key for tensor in inputs]
        constant = LazyConstant(
            repr((primitive, keys, attributes)).encode(), None, primitive, tuple(inputs), attributes
        )
        if size <= MAX_EAGER_ELEMENTS:
            constant.value = constant.evaluate()
        elif (tape := _tape.get(None)) is not None:  # a lowering rearranges weights with no tape
            constant.origin = tape.origin
        return Tensor(dtype, shape, constant)
    return _evaluate_on_sizes(primitive, operands, result, attributes, allow_index_tables=False)


def _reevaluate_on_host(tensor: Tensor, known: dict[Tensor, Tensor]) -> Tensor:
    """Returns a host value for a traced tensor that depends only on sizes and constants, or else `tensor`."""
    node = tensor.node
    if node is None or tensor in known or len(known) >= _MAX_REEVALUATED_NODES:
        return known.get(tensor, tensor)
    known[tensor] = tensor
    is_static = dims.is_static((tensor.shape, node.attributes))
    if node.primitive.symbolic is not None and _can_hold_sizes(tensor.dtype) and is_static:
        operands = [_reevaluate_on_host(each, known) for each in node.operands]
        result = tensor.dtype, tensor.shape
        value = _evaluate_on_sizes(node.primitive, operands, result, node.attributes, allow_index_tables=True)
        known[tensor] = tensor if value is None else value
    return known[tensor]


def _evaluate_on_sizes(
    primitive: Primitive,
    operands: Sequence[Tensor],
    result: TensorType,
    attributes: Mapping[str, Any],
    *,
    allow_index_tables: bool,
) -> Tensor | None:
    """Evaluates a primitive symbolically, as a host value, or None unless its operands come from sizes."""
    dtype, shape = result
    if primitive.symbolic is None or dims.product(shape) > MAX_HOST_SIZE or not _can_hold_sizes(dtype):
        return None
    if any(tensor.dtype in dtypes.FLOATS for tensor in operands):
        value = derived_sizes(primitive, operands, dtype, attributes, allow_index_tables=allow_index_tables)
    elif all(map(_is_shape_operand, operands)):
        if not allow_index_tables and primitive in ELEMENTWISE and computes_index_table(operands):
            return None
        value = primitive.symbolic(*(known_value(tensor).astype(object) for tensor in operands), **attributes)
    else:
        return None
    if value is None:
        return None
    # What overflows is left to the backend, which wraps it around.
    low, high = dtypes.limits(dtype)
    return sizes(value, dtype) if all(low <= each <= high for each in np.array(value, object).flat) else None


def _can_hold_sizes(dtype: DType) -> bool:
    return dtype in dtypes.INDICES or dtype == dtypes.BOOL


def _is_shape_operand(tensor: Tensor) -> bool:
    """Whether the tensor is a host value, or an integer or bool constant small enough to be a shape."""
    if tensor.constant is not None:
        return _can_hold_sizes(tensor.dtype) and tensor.size <= MAX_HOST_SIZE
    return tensor.host is not None
