"""Applying a primitive: fold it if its operands are known, and otherwise record it."""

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
from gpurt.prims.formulas import derived_floats, derived_sizes, makes_table
from gpurt.prims.notes import Note, NoteKind
from gpurt.prims.tensor import SMALL, Node, Primitive, Recipe, Tensor, TensorType, unlink
from gpurt.prims.unrounded import fold_unrounded

# Host values are evaluated one by one on every run, so they are only for things the size of a shape.
MAX_HOST_SIZE = 64
_LONGEST_TABLE_HISTORY = 64  # of the nodes that are worked out on the host because their result is read

RUN_NUMBER = Primitive("run number", None)  # a plan turns it into an input


@dataclass
class Tape:
    # Why the backend wants a node's decomposition instead of the node, or None if it takes the node.
    declines: Callable[[Node], str | None]
    origin: str = ""
    nodes: list[Node] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    # What the host gave for the interruptions of earlier traces, by their number.
    answers: Mapping[int, tuple[Tensor, ...]] = field(default_factory=dict)
    interruptions: int = 0
    # A tensor's value in this run, where the engine can tell it and will trace again with it guarded.
    peek: Callable[[Tensor], NDArray | None] | None = None
    read: dict[Tensor, Tensor] = field(default_factory=dict)  # the value of each tensor that has been read


_tape: ContextVar[Tape] = ContextVar("tape")


@contextmanager
def recording(tape: Tape) -> Iterator[None]:
    token = _tape.set(tape)
    try:
        yield
    finally:
        _tape.reset(token)


def current_tape() -> Tape:
    return _tape.get()


class Interruption(Exception):
    """A trace cannot go on until the host has run `task` on the operands or, with no task, read the one."""

    def __init__(self, number: int, task: Callable[..., Any] | None, operands: Sequence[Tensor]) -> None:
        self.number, self.task, self.operands = number, task, operands


def interrupt(task: Callable[..., Any] | None, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The engine runs what precedes this, gets the answer, and traces the operator again."""
    tape = _tape.get()
    tape.interruptions += 1
    if tape.interruptions not in tape.answers:
        raise Interruption(tape.interruptions, task, operands)
    return tape.answers[tape.interruptions]


def run_number() -> Tensor:
    """A 0-d int64 that is data, and that counts up: no two calls and no two runs of a group get the same."""
    return record(RUN_NUMBER, [], [(dtypes.INT64, ())])[0]


def weight(name: str, value: NDArray) -> Tensor:
    """A constant that the model stores under `name`."""
    return Tensor(value.dtype, value.shape, Recipe(f"weight {name!r}".encode(), value))


def literal(value: Any, dtype: DType | None = None) -> Tensor:
    """A constant that is identified by its content."""
    return identified_by_content(np.array(value, dtype))


def identified_by_content(array: NDArray) -> Tensor:
    """A literal that keeps `array` itself."""
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.ravel().view(np.uint8).data
    identity = f"literal {array.dtype} {array.shape} ".encode()
    return Tensor(array.dtype, array.shape, Recipe(identity, array, content=content))


def sizes(values: Any, dtype: DType = dtypes.INT64) -> Tensor:
    """A tensor of `Dim`s: a host value, or a constant if none of them changes."""
    array = np.array(values, object)
    if dims.is_static(tuple(array.flat)):
        return literal(array.astype(dtype))
    return Tensor(dtype, array.shape, host=array)


def known_value(tensor: Tensor) -> NDArray:
    """The value of a constant or a host value. For data, the engine arranges to read it and traces again."""
    if tensor.constant is not None:
        return tensor.constant.evaluate()
    if tensor.host is not None:
        return tensor.host
    if dims.same(tensor.size, 0):
        return np.empty([int(dim) for dim in tensor.shape], tensor.dtype)
    if tensor.dtype in dtypes.FLOATS and (value := derived_floats(tensor)) is not None:
        return value
    if (table := _table_as_sizes(tensor, {})) is not tensor:
        return known_value(table)
    tape = _tape.get()
    if tape.peek is not None and (value := tape.peek(tensor)) is not None:
        return value
    if tensor not in tape.read:
        (tape.read[tensor],) = interrupt(None, [tensor])
    return known_value(tape.read[tensor])


def known_dims(tensor: Tensor) -> list[Dim]:
    """The elements of an integer tensor, such as a shape. They stay symbolic where they change."""
    expect(tensor.dtype in dtypes.INTEGERS, f"sizes and axes must be integers, not {tensor.dtype}")
    limits.check("the number of sizes or axes", dims.traced_value(tensor.size), limits.MAX_SIZES_READ)
    values: list[Dim] = known_value(tensor).ravel().tolist()
    return values


def known_ints(tensor: Tensor) -> list[int]:
    """The elements of an integer tensor, such as a list of axes. The plan is tied to their values."""
    return [int(value) for value in known_dims(tensor)]


def check_result(dtype: DType, shape: Shape) -> None:
    """An operator's own results are held to the limits even if they are views."""
    limits.check("the rank of a result", len(shape), limits.MAX_RANK)
    _check_bytes(dtype, shape)


def _check_bytes(dtype: DType, shape: Shape) -> None:
    """An empty axis counts as 1, since the other axes still have strides."""
    nbytes = dtype.itemsize
    for dim in shape:
        nbytes *= dims.traced_value(dim) or 1
    if nbytes > limits.MAX_TENSOR_BYTES:
        limits.check(f"the number of bytes in {dtype}{dims.show(shape)}", nbytes, limits.MAX_TENSOR_BYTES)


def apply(
    primitive: Primitive, inputs: Sequence[Tensor | None], result: TensorType, /, **attributes: Any
) -> Tensor:
    folded = _fold(primitive, inputs, result, attributes)
    return record(primitive, inputs, [result], **attributes)[0] if folded is None else folded


def record(
    primitive: Primitive, inputs: Sequence[Tensor | None], results: Sequence[TensorType], /, **attributes: Any
) -> tuple[Tensor, ...]:
    tape = _tape.get()
    for result in () if primitive.is_view else results:
        _check_bytes(*result)
    # Derived sizes follow the rule for inputs, so that no pass or kernel meets a symbol that is 0 or 1.
    for size in [dim for _, shape in results for dim in shape if isinstance(dim, Sym) and dim < 2]:
        results = [(dtype, dims.fixed(shape, size)) for dtype, shape in results]
        attributes = {name: dims.fixed(value, size) for name, value in attributes.items()}
    node = Node(primitive, tuple(inputs), attributes, tape.origin)
    node.outputs = tuple(Tensor(dtype, shape, node=node) for dtype, shape in results)
    if primitive.decomposition is not None and (reason := tape.declines(node)):
        tape.notes.append(
            Note.of(
                NoteKind.DECOMPOSED, f"{tape.origin}: {primitive} runs as its decomposition, because {reason}"
            )
        )
        unlink([node])
        outputs = primitive.decomposition(*inputs, **attributes)
        return outputs if isinstance(outputs, tuple) else (outputs,)
    tape.nodes.append(node)
    return node.outputs


def _fold(
    primitive: Primitive, inputs: Sequence[Tensor | None], result: TensorType, attributes: Mapping[str, Any]
) -> Tensor | None:
    dtype, shape = result
    operands = [tensor for tensor in inputs if tensor is not None]
    if not (dims.is_static(shape) and dims.is_static(attributes)):
        return None
    size = dims.product(shape)
    if all(tensor.constant is not None for tensor in operands):
        if (unrounded := fold_unrounded(apply, primitive, inputs, result, attributes)) is not None:
            return unrounded
        if size == 0 or not primitive.is_view:
            _check_bytes(dtype, shape)
        keys = [None if tensor is None else tensor.constant and tensor.constant.key for tensor in inputs]
        recipe = Recipe(
            repr((primitive, keys, attributes)).encode(), None, primitive, tuple(inputs), attributes
        )
        if size <= SMALL:
            recipe.value = recipe.evaluate()
        elif (tape := _tape.get(None)) is not None:  # a lowering rearranges weights with no tape
            recipe.origin = tape.origin
        return Tensor(dtype, shape, recipe)
    return _as_sizes(primitive, operands, result, attributes, takes_tables=False)


def _table_as_sizes(tensor: Tensor, known: dict[Tensor, Tensor]) -> Tensor:
    """A host value in place of data that comes only from sizes and tables. Any other tensor stays."""
    node = tensor.node
    if node is None or tensor in known or len(known) >= _LONGEST_TABLE_HISTORY:
        return known.get(tensor, tensor)
    known[tensor] = tensor
    is_static = dims.is_static((tensor.shape, node.attributes))
    if node.primitive.symbolic is not None and _holds_sizes(tensor.dtype) and is_static:
        operands = [_table_as_sizes(each, known) for each in node.operands]
        result = tensor.dtype, tensor.shape
        value = _as_sizes(node.primitive, operands, result, node.attributes, takes_tables=True)
        known[tensor] = tensor if value is None else value
    return known[tensor]


def _as_sizes(
    primitive: Primitive,
    operands: Sequence[Tensor],
    result: TensorType,
    attributes: Mapping[str, Any],
    *,
    takes_tables: bool,
) -> Tensor | None:
    """The result as a host value, if the operands come only from sizes. Its shape is static."""
    dtype, shape = result
    if primitive.symbolic is None or dims.product(shape) > MAX_HOST_SIZE or not _holds_sizes(dtype):
        return None
    if any(tensor.dtype in dtypes.FLOATS for tensor in operands):
        value = derived_sizes(primitive, operands, dtype, attributes, takes_tables=takes_tables)
    elif all(map(_is_shape_operand, operands)):
        if not takes_tables and primitive in ELEMENTWISE and makes_table(operands):
            return None
        value = primitive.symbolic(*(known_value(tensor).astype(object) for tensor in operands), **attributes)
    else:
        return None
    if value is None:
        return None
    # What overflows is left to the backend, which wraps it around.
    low, high = dtypes.limits(dtype)
    return sizes(value, dtype) if all(low <= each <= high for each in np.array(value, object).flat) else None


def _holds_sizes(dtype: DType) -> bool:
    return dtype in dtypes.INDICES or dtype == dtypes.BOOL


def _is_shape_operand(tensor: Tensor) -> bool:
    if tensor.constant is not None:
        return _holds_sizes(tensor.dtype) and tensor.size <= MAX_HOST_SIZE
    return tensor.host is not None
