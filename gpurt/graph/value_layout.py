"""The BNHS layout of GroupQueryAttention's value cache.

The operator itself always takes BNSH. Under BNHS the caller's buffers have their last two axes swapped, and
a Transpose stands on each side of the node. The operator fuses the three (see `ops/attention/`).
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from gpurt import errors
from gpurt.options import SessionSettings

KEY = "session.gqa_value_layout"
_SWAP = (0, 1, 3, 2)
_PAST, _PRESENT = 4, 2  # the value cache's input and output


class _Layout(enum.Enum):
    ABSENT = enum.auto()
    INTERNAL = enum.auto()  # not the caller's buffer, so it stays BNSH
    BNSH = enum.auto()
    BNHS = enum.auto()


@dataclass(frozen=True)
class _ValueCache:
    """The past and present value cache of one GroupQueryAttention node, and their layouts."""

    node: ir.Node

    @property
    def past(self) -> ir.Value | None:
        return self.node.inputs[_PAST] if len(self.node.inputs) > _PAST else None

    @property
    def present(self) -> ir.Value | None:
        outputs = self.node.outputs
        return outputs[_PRESENT] if len(outputs) > _PRESENT and outputs[_PRESENT].name else None

    @property
    def past_transpose(self) -> ir.Node | None:
        producer = None if self.past is None else self.past.producer()
        return producer if producer is not None and _is_axis_swap(producer) else None

    @property
    def present_transpose(self) -> ir.Node | None:
        return None if self.present is None else next(filter(_is_axis_swap, self.present.consumers()), None)

    @property
    def past_state(self) -> _Layout:
        if self.past is None:
            return _Layout.ABSENT
        if self.past.is_graph_input():
            return _Layout.BNSH
        source = self.past_transpose and self.past_transpose.inputs[0]
        return _Layout.BNHS if source and source.is_graph_input() else _Layout.INTERNAL

    @property
    def present_state(self) -> _Layout:
        if self.present is None:
            return _Layout.ABSENT
        if self.present.is_graph_output():
            return _Layout.BNSH
        swapped = self.present_transpose and self.present_transpose.outputs[0]
        return _Layout.BNHS if swapped and swapped.is_graph_output() else _Layout.INTERNAL


def requested_layout(options: SessionSettings) -> str | None:
    layout = options.config.get(KEY)
    if layout not in (None, "BNSH", "BNHS"):
        raise errors.InvalidArgument(f"{KEY} must be 'BNSH' or 'BNHS', not {layout!r}")
    return layout


def apply_layout(graph: ir.Graph, layout: str | None, options: SessionSettings) -> None:
    """Inserts the Transposes that make the model's value caches BNHS, or checks that they are BNSH."""
    caches = [_ValueCache(node) for node in graph if _is_attention(node)]
    if layout != "BNHS":
        if any(_Layout.BNHS in (cache.past_state, cache.present_state) for cache in caches):
            if layout == "BNSH":
                raise errors.Fail(f"{KEY} is 'BNSH', but this model's value caches are already BNHS")
            options.warn(f"this model's value caches are BNHS; set {KEY} to 'BNHS' to confirm that")
        return

    if any(_is_attention(node) for subgraph in graph.subgraphs() for node in subgraph):
        raise errors.Fail(f"{KEY} 'BNHS' cannot reach a GroupQueryAttention inside a subgraph")
    if not caches and not any(node.op_type == "PagedAttention" for node in graph):
        options.warn(f"{KEY} is 'BNHS', but the model has no GroupQueryAttention")
    for cache in caches:
        if problem := _why_not_convertible(cache):
            raise errors.Fail(
                f"{KEY} 'BNHS' cannot be applied to GroupQueryAttention {cache.node.name!r}: {problem}"
            )
    names = {value.name for value in (*graph.inputs, *(value for node in graph for value in node.outputs))}
    names.update(graph.initializers)
    for cache in caches:
        for value, state in ((cache.past, cache.past_state), (cache.present, cache.present_state)):
            if value is not None and state is _Layout.INTERNAL:
                options.warn(
                    f"the value cache {value.name!r} is not an input or output of the model, so it stays BNSH"
                )
            elif value is not None and state is _Layout.BNSH:
                _insert_transpose(graph, cache.node, value, names)


def unfused_transposes(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Yields each cache Transpose that really copies, because only one of past and present is BNHS."""
    for cache in map(_ValueCache, filter(_is_attention, graph)):
        past, present = cache.past_transpose, cache.present_transpose
        if cache.past_state is _Layout.BNHS and past and cache.present and not present:
            yield past, past.inputs[0] or past.outputs[0]
        if cache.present_state is _Layout.BNHS and present and not past:
            yield present, present.outputs[0]


def is_added(node: ir.Node) -> bool:
    """Whether `apply_layout` made the node."""
    return bool(node.meta.get(KEY))


def _is_attention(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", "GroupQueryAttention")


def _is_axis_swap(node: ir.Node) -> bool:
    is_transpose = (node.domain, node.op_type) == ("", "Transpose")
    return is_transpose and tuple(node.attributes.get_ints("perm", ())) == _SWAP


def _why_not_convertible(cache: _ValueCache) -> str | None:
    states = {cache.past_state, cache.present_state}
    attributes = cache.node.attributes
    is_quantized = attributes.get_string("v_quant_type", "NONE") != "NONE"
    if (
        states & {_Layout.BNSH, _Layout.BNHS}
        and is_quantized
        and attributes.get_int("kv_cache_bit_width") == 4
    ):
        return "a 4-bit cache packs two channels into each byte"
    if states == {_Layout.BNSH, _Layout.BNHS}:
        return "one side of its value cache is BNHS already, and the other is not"
    for value, state, readers in ((cache.past, cache.past_state, 1), (cache.present, cache.present_state, 0)):
        if value is None or state is not _Layout.BNSH:
            continue
        if len(value.uses()) != readers or (value.is_graph_input() and value.is_graph_output()):
            return f"{value.name!r} has another reader, which expects BNSH"
        if value.is_initializer():
            return f"{value.name!r} has a default value, which is BNSH"
        if value.shape is not None and len(value.shape) != len(_SWAP):
            return f"{value.name!r} is declared with rank {len(value.shape)}, not 4"
    return None


def _insert_transpose(graph: ir.Graph, node: ir.Node, outer: ir.Value, names: set[str | None]) -> None:
    """Puts a Transpose between the node and a graph input or output, which keeps its name."""
    name = f"{outer.name}_bnsh"
    while name in names:
        name += "_"
    names.add(name)
    shape = outer.shape
    swapped = None if shape is None else ir.Shape([shape[axis] for axis in _SWAP])
    transpose = ir.Node("", "Transpose", [outer], [ir.AttrInt64s("perm", _SWAP)], name=f"{name}_transpose")
    transpose.meta[KEY] = True
    (result,) = transpose.outputs
    result.type = outer.type
    if outer.is_graph_input():
        result.name, result.shape, outer.shape = name, shape, swapped
        node.replace_input_with(_PAST, result)
        graph.insert_before(node, transpose)
    else:
        result.name, result.shape, outer.name = outer.name, swapped, name
        graph.insert_after(node, transpose)
        for index, output in enumerate(list(graph.outputs)):
            if output is outer:
                graph.outputs[index] = result
