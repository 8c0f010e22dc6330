"""Traces all iterations of a Loop at once, if each only reduces a slice of rows.

Both of PyTorch's exporters write `EmbeddingBag` that way, with an iteration for each bag. The body is
evaluated once, on values that stand for every iteration. Anything unexpected leaves it an ordinary Loop.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import onnx_ir as ir

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.graph import scopes, weights
from gpurt.graph.model import constant_value
from gpurt.graph.nodes import is_constant
from gpurt.prims import Tensor
from gpurt.prims.containers import SEQUENCE, make_sequence, traced_items
from gpurt.prims.node_errors import NODE_ERRORS
from gpurt.prims.segments import Segments
from gpurt.prims.tape import literal_from_array
from gpurt.trace.calls import OperatorCall

_REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min"}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater", "Cast"}
_RESHAPES = {"Reshape", "Unsqueeze"}
_OTHERS = {"Constant", "Identity", "CastLike", "Shape", "Gather", "Slice", "If", "SequenceInsert"}


class _Unsupported(Exception):
    """The loop does something that cannot be traced for all iterations at once."""


def _assume(condition: object) -> None:
    if not condition:
        raise _Unsupported


@dataclass(frozen=True)
class _Stacked:
    """A value of one shape in every iteration, stacked along a new first axis."""

    all: Tensor
    shift: int | None = None  # if the value is the iteration's number plus this


@dataclass(frozen=True)
class _Sliced:
    """`rows[start:end]`, whose bounds follow the iteration. With a table, the rows are indices into it."""

    rows: Tensor
    start: "_Stacked | Tensor"
    end: "_Stacked | Tensor"
    table: Tensor | None = None
    weights: Tensor | None = None  # one for each row


# A plain tensor is the same in every iteration.
_Value: TypeAlias = Tensor | _Stacked | _Sliced


class SegmentLoop:
    """A Loop node that may be a reduction of segments."""

    def __init__(self, node: ir.Node, bind: Callable[[ir.Node], OperatorCall]) -> None:
        self._node, self._bind = node, bind
        (self._body,) = scopes.subgraphs(node)

    @staticmethod
    def is_candidate(node: ir.Node) -> bool:
        """Whether the node is a Loop that slices and reduces, with no operator that this module lacks."""
        inner = list(scopes.nested_nodes(node)) if (node.domain, node.op_type) == ("", "Loop") else []
        kinds = {each.op_type if each.domain == "" else "" for each in inner}
        is_known = kinds <= {*_REDUCTIONS, *_ELEMENTWISE, *_RESHAPES, *_OTHERS}
        return is_known and "Slice" in kinds and not kinds.isdisjoint(_REDUCTIONS)

    def trace(
        self, inputs: Sequence[Tensor | None], outer: Mapping[ir.Value, Tensor]
    ) -> tuple[Tensor, ...] | None:
        """Returns the loop's outputs, or None if it has to iterate."""
        (trip_count, condition), initial = [*inputs, None, None][:2], inputs[2:]
        try:
            _assume(condition is None or _known_number(condition))
            if trip_count is not None and not initial:
                return self._trace_for_loop(trip_count, outer)
            carried = [each for each in initial if each is not None]
            arities = len(initial), len(carried), len(self._node.outputs), len(self._body.outputs) - 1
            _assume(trip_count is None and arities == (2, 2, 2, 2) and len(self._body.inputs) == 4)
            return self._trace_while_loop(carried, outer)
        except (_Unsupported, *NODE_ERRORS):  # if the error is real, the iteration that meets it raises it
            return None

    def _trace_for_loop(self, trip_count: Tensor, outer: Mapping[ir.Value, Tensor]) -> tuple[Tensor, ...]:
        """TorchScript's form: a trip count, and a scan output."""
        batch = _Iterations(_known_number(trip_count), self._bind)
        counter, condition = self._body.inputs
        _assume(not counter.shape)
        values: dict[ir.Value, _Value] = {**outer, counter: batch.counter, condition: p.literal(True)}
        goes_on, *results = batch.evaluate(self._body, list(self._body), values)
        _assume(_known_number(goes_on))
        return tuple(map(batch.stacked, results))

    def _trace_while_loop(
        self, initial: Sequence[Tensor], outer: Mapping[ir.Value, Tensor]
    ) -> tuple[Tensor, ...]:
        """Dynamo's form: `while i < n`, appending to a sequence that is then only concatenated."""
        order = 1 if initial[0].dtype == SEQUENCE else -1  # the exporter carries the two in either order
        (empty, first), (result, _) = initial[::order], self._node.outputs[::order]
        _assume(traced_items(empty) == [] and _is_only_concatenated(result))
        _assume(first.dtype == dtypes.INT64 and first.rank == 0 and _known_number(first) == 0)
        sequence, counter = self._body.inputs[2:][::order]
        longer, following = self._body.outputs[1:][::order]
        tested, limit = _inputs_of(self._body.outputs[0], "Less")
        shorter, item = _inputs_of(longer, "SequenceInsert")
        _assume(tested is following and limit in outer and shorter is sequence)
        batch = _Iterations(_known_number(outer[limit]), self._bind)
        nodes = [node for node in self._body if node is not longer.producer()]
        rows, step = batch.evaluate(self._body, nodes, {**outer, counter: batch.counter}, [item, following])
        stack = batch.stacked(rows)
        _assume(isinstance(step, _Stacked) and step.shift == 1 and step.all.rank == 1 and stack.rank >= 2)
        joined = p.reshape(stack, (stack.shape[0] * stack.shape[1], *stack.shape[2:]))
        return (make_sequence([joined]), p.sizes(batch.count))[::order]


def _inputs_of(value: ir.Value, op_type: str) -> list[ir.Value]:
    """Returns the two inputs of the `op_type` node that makes a value."""
    node = value.producer()
    inputs = [each for each in node.inputs if each is not None] if node and node.op_type == op_type else []
    _assume(len(inputs) == 2)
    return inputs


def _is_only_concatenated(sequence: ir.Value) -> bool:
    """Whether a sequence's readers could not tell it from one that holds its concatenation on axis 0."""

    def joins_rows(node: ir.Node) -> bool:
        settings = node.attributes.get_int("axis"), node.attributes.get_int("new_axis", 0)
        return (node.domain, node.op_type) == ("", "ConcatFromSequence") and settings == (0, 0)

    return not sequence.is_graph_output() and all(map(joins_rows, sequence.consumers()))


def _known_number(x: _Value) -> Dim:
    """Returns an integer or a boolean that is the same in every iteration, and needs no graph break."""
    if not isinstance(x, Tensor) or (x.constant is None and x.host is None):
        raise _Unsupported
    _assume(x.size == 1 and x.dtype in (dtypes.INT64, dtypes.BOOL))
    number: Dim = p.known_value(x).item()
    return number


class _Iterations:
    """Evaluates the nodes of a loop's body for all of `count` iterations."""

    def __init__(self, count: Dim, bind: Callable[[ir.Node], OperatorCall]) -> None:
        _assume(0 < count < 2**31)
        self.count, self._bind = count, bind
        self.counter = _Stacked(p.iota(count), 0)

    def evaluate(
        self,
        graph: ir.Graph,
        nodes: Sequence[ir.Node],
        values: MutableMapping[ir.Value, _Value],
        wanted: Sequence[ir.Value] | None = None,
    ) -> list[_Value]:
        """Returns the `wanted` values, by default the graph's outputs."""
        for value in graph.initializers.values():
            if value.const_value is not None:
                values[value] = literal_from_array(weights.to_array(value.const_value))
        for node in nodes:
            _assume(len(node.outputs) == 1 and all(each in values for each in node.inputs))
            operands = [values[each] for each in node.inputs if each is not None]
            values[node.outputs[0]] = self._evaluate_node(node, operands, values)
        wanted = graph.outputs if wanted is None else wanted
        _assume(all(each in values for each in wanted))
        return [values[each] for each in wanted]

    def stacked(self, x: _Value) -> Tensor:
        """Returns the value of each iteration, along a new first axis."""
        if isinstance(x, _Sliced):
            raise _Unsupported
        return x.all if isinstance(x, _Stacked) else p.broadcast(x, (self.count, *x.shape))

    def _evaluate_node(
        self, node: ir.Node, operands: list[_Value], values: Mapping[ir.Value, _Value]
    ) -> _Value:
        if is_constant(node):
            return literal_from_array(constant_value(node))
        if node.op_type == "If":
            return self._choose(node, operands[0], values)
        call = self._bind(node)

        def apply(*tensors: _Value) -> Tensor:
            _assume(all(isinstance(each, Tensor) for each in tensors))
            result: Tensor = call.function(*tensors, **call.keywords)
            return result

        first, *rest = operands
        match node.op_type, first, rest:
            case _ if all(isinstance(each, Tensor) for each in operands):
                return apply(*operands)
            case "Identity", _, []:
                return first
            case "CastLike", Tensor(), [_Stacked(like)]:
                return apply(first, like)
            case "Gather", Tensor(), [index] if node.attributes.get_int("axis", 0) == 0:
                return self._gather(first, index)
            case "Slice", Tensor(), [_Stacked() | Tensor() as start, _Stacked() | Tensor() as end, *axes]:
                _assume(len(axes) <= 1 and all(_known_number(each) == 0 for each in axes))
                return self._slice(first, start, end)
            case kind, _Stacked(stack, shift), _ if kind in _RESHAPES:
                shape = apply(p.select(stack, 0, 0), *rest).shape
                return _Stacked(p.reshape(stack, (self.count, *shape)), shift)
            case "Unsqueeze", _Sliced(rows, table=None), _:
                column = apply(rows, *rest)
                _assume(rows.rank == 1 and dims.same_shape(column.shape, (rows.size, 1)) and rows.size > 1)
                return replace(first, rows=column)
            case "Mul", _Sliced(rows, start, end, Tensor() as table, None), [_Sliced(table=None) as factors]:
                _assume(factors.start is start and factors.end is end and factors.rows.dtype == table.dtype)
                _assume(factors.rows.shape == (rows.size, 1))
                return replace(first, weights=p.reshape(factors.rows, rows.shape))
            case kind, _Sliced(), _ if kind in _REDUCTIONS:
                return self._reduce(node, first, rest)
            case kind, _, _ if kind in _ELEMENTWISE:
                return self._elementwise(kind, operands, apply)
        raise _Unsupported

    def _elementwise(self, kind: str, operands: Sequence[_Value], apply: Callable[..., Tensor]) -> _Stacked:
        stacks = list(map(self.stacked, operands))
        _assume(kind != "Div" or stacks[0].dtype in dtypes.FLOATS)  # a branch that is not taken must not fail
        rank = max(x.rank for x in stacks)
        result = apply(*(p.reshape(x, (self.count, *[1] * (rank - x.rank), *x.shape[1:])) for x in stacks))
        match kind, operands:
            case "Add", [_Stacked(_, int(shift)), Tensor(size=1) as step] if step.constant is not None:
                return _Stacked(result, shift + int(_known_number(step)))
        return _Stacked(result)

    def _gather(self, x: Tensor, index: _Value) -> _Value:
        if isinstance(index, _Sliced):
            _assume(index.table is None and index.rows.rank == 1 and index.rows.dtype in dtypes.INDICES)
            return replace(index, table=x)
        return _Stacked(p.gather(x, self.stacked(index)))

    def _slice(self, x: Tensor, start: _Stacked | Tensor, end: _Stacked | Tensor) -> _Value:
        for bound in map(self.stacked, (start, end)):
            _assume(bound.dtype == dtypes.INT64 and bound.shape[1:] == (1,))
        match start, end:
            case _Stacked(_, int(first)), _Stacked(_, int(last)) if last == first + 1:
                _assume(0 <= first <= x.shape[0] - self.count)
                return _Stacked(p.unsqueeze(p.narrow(x, 0, first, self.count), 1))
        return _Sliced(x, start, end)

    def _reduce(self, node: ir.Node, x: _Sliced, axes_input: Sequence[_Value]) -> _Stacked:
        axes = [*map(_known_number, axes_input), *node.attributes.get_ints("axes", ())]
        table, indices = (x.rows, None) if x.table is None else (x.table, x.rows)
        _assume(axes == [0] and table.rank == 2 and table.dtype in dtypes.FLOATS)
        starts, ends = (p.reshape(self.stacked(bound), (self.count,)) for bound in (x.start, x.end))
        rows = Segments(table, indices, x.weights, starts, ends).reduce(_REDUCTIONS[node.op_type])
        return _Stacked(p.unsqueeze(rows, 1) if node.attributes.get_int("keepdims", 1) else rows)

    def _choose(self, node: ir.Node, condition: _Value, values: Mapping[ir.Value, _Value]) -> _Value:
        """Evaluates both branches of an If, and selects between them."""
        _assume(all(each.op_type != "Gather" for each in scopes.nested_nodes(node)))  # which could fail
        branches = (node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
        (chosen,), (other,) = (self.evaluate(each, list(each), dict(values)) for each in branches)

        def select(a: _Value, b: _Value) -> _Stacked:
            a, b = self.stacked(a), self.stacked(b)
            _assume(a.shape == b.shape)
            return _Stacked(
                p.where(p.reshape(self.stacked(condition), (self.count, *[1] * (a.rank - 1))), a, b)
            )

        if isinstance(chosen, _Sliced) and isinstance(other, _Sliced):
            _assume(replace(chosen, start=other.start, end=other.end) == other)
            return replace(other, start=select(chosen.start, other.start), end=select(chosen.end, other.end))
        return select(chosen, other)
