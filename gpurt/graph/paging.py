"""Rewrites a GroupQueryAttention decoder to take packed tokens and a paged KV cache.

The result has the inputs of the model builder's paged graphs. Inside, each token becomes a batch entry of
length 1, so that only the attention nodes change and every fusion of a decode step still applies. That is
right because all the other nodes are row-wise, which `pageable.py` checks before anything is edited.
"""

from collections.abc import Sequence

import onnx_ir as ir

from gpurt import errors
from gpurt.graph import decoding
from gpurt.graph.pageable import (
    IDS,
    MASK,
    POSITIONS,
    SEQUENCE_INPUTS,
    SHARED_ATTRIBUTES,
    NotPageable,
    check_decoder,
    is_attention,
    named_inputs,
)
from gpurt.graph.row_wise import NotRowWise
from gpurt.options import SessionSettings

KEY, OPTIONAL = "session.paged_kv_cache", "session.paged_kv_cache_optional"
_MAX_BLOCK_SIZE = 1 << 16


def apply_paging(model: ir.Model, options: SessionSettings) -> None:
    """Rewrites the model if the config asks for it. A model that is paged already is left as it is."""
    requested = options.config.get(KEY)
    if requested is None:
        return
    if not (requested.isdecimal() and 0 < int(requested) <= _MAX_BLOCK_SIZE):
        raise errors.InvalidArgument(f"{KEY} is a block size from 1 to {_MAX_BLOCK_SIZE}, not {requested!r}")
    if any(node.op_type == "PagedAttention" for node in model.graph):
        return
    try:
        length_nodes = check_decoder(model)
    except (NotPageable, NotRowWise) as reason:
        if options.config.get(OPTIONAL) != "1":
            raise errors.NotImplemented(f"{KEY} cannot be applied: {reason}") from None
        options.make_logger().info("the KV cache is not paged: %s", reason)
        return
    except (TypeError, ValueError) as error:  # onnx-ir's, for a malformed attribute
        raise errors.InvalidGraph(f"the model is not valid: {error}") from None
    _PagedRewrite(model, int(requested)).apply(length_nodes)


def is_added(node: ir.Node) -> bool:
    """Whether `apply_paging` made the node."""
    return bool(node.meta.get(KEY))


class _PagedRewrite:
    """Edits a decoder that has passed `check_decoder`."""

    def __init__(self, model: ir.Model, block_size: int) -> None:
        self._model, self._graph, self._block_size = model, model.graph, block_size
        values = (*self._graph.inputs, *(value for node in self._graph for value in node.outputs))
        self._names = {*self._graph.initializers, *(value.name for value in values)}
        self._first = self._graph[0]
        self._sequences = [
            ir.val(name, ir.DataType.INT32, ir.Shape(shape)) for name, shape in SEQUENCE_INPUTS.items()
        ]
        self._axis = self._add(self._first, "Constant", [], ir.AttrInt64s("value_ints", [1]))

    def apply(self, length_nodes: Sequence[ir.Node]) -> None:
        graph = self._graph
        self._pack_inputs()
        layers = list(filter(is_attention, graph))
        presents = {present for node in layers for present in node.outputs[1:3]}
        for value in [value for value in dict.fromkeys(graph.outputs) if value not in presents]:
            self._pack_output(value)
        for node in layers:
            self._replace_attention(node)
        graph.remove(length_nodes, safe=True)
        for value in (value for node in graph for value in node.outputs if not value.is_graph_output()):
            value.shape = None  # it was declared as [batch, sequence, ...]
        kept = [value for value in graph.inputs if value.name not in (MASK, POSITIONS)]
        graph.inputs.clear()
        graph.inputs.extend([*kept, *self._sequences])

    def _pack_inputs(self) -> None:
        """Makes input_ids [tokens], and computes position_ids from the sequences' lengths."""
        inputs = {value.name: value for value in self._graph.inputs}
        ids, readers = inputs[IDS], list(inputs[IDS].uses())
        ids.shape = ir.Shape(["num_tokens"])
        column = self._add(self._first, "Unsqueeze", [ids, self._axis])
        for reader, index in readers:
            reader.replace_input_with(index, column)
        if POSITIONS in inputs:
            self._model.opset_imports[decoding.DOMAIN] = 1
            operands = [ids, *self._sequences[:2]]
            positions = self._add(self._first, "TokenPositions", operands, domain=decoding.DOMAIN)
            positions.dtype = ir.DataType.INT64
            ir.convenience.replace_all_uses_with(inputs[POSITIONS], positions)

    def _pack_output(self, value: ir.Value) -> None:
        """Replaces an output [tokens, 1, features] with one of the same name that is [tokens, features]."""
        packed = self._add(None, "Squeeze", [value, self._axis])
        packed.name, value.name, packed.type = value.name, packed.name, value.type
        packed.shape = ir.Shape(["num_tokens", value.shape[-1] if value.shape else None])
        for index, output in enumerate(list(self._graph.outputs)):
            if output is value:
                self._graph.outputs[index] = packed

    def _replace_attention(self, node: ir.Node) -> None:
        x = named_inputs(node)
        qkv = [
            self._add(node, "Squeeze", [x[name], self._axis]) if name in x else None
            for name in ("query", "key", "value")
        ]
        pasts = x["past_key"], x["past_value"]
        rest = ("cos", "sin", "slot_mapping", "head_sink", "q_norm", "k_norm", "k_scale", "v_scale")
        attributes = [each for name, each in node.attributes.items() if name in SHARED_ATTRIBUTES]
        if node.attributes.get_int("kv_cache_bit_width") == 4:
            attributes += [ir.AttrString(f"{side}_cache_dtype", "int4") for side in "kv"]
        inputs = [*qkv, *pasts, *self._sequences, *map(x.get, rest)]
        paged = ir.Node(node.domain, "PagedAttention", inputs, attributes, num_outputs=3, name=node.name)
        paged.meta[KEY] = True
        paged.outputs[0].name, paged.outputs[0].type = self._new_name(), node.outputs[0].type
        for past, old, present in zip(pasts, node.outputs[1:], paged.outputs[1:], strict=False):
            assert past.shape is not None
            shape = "num_blocks", self._block_size, node.attributes.get_int("kv_num_heads"), past.shape[3]
            past.shape, present.shape = ir.Shape(shape), ir.Shape(shape)
            present.name, present.type = old.name, past.type
        self._graph.insert_before(node, paged)
        output = self._add(node, "Unsqueeze", [paged.outputs[0], self._axis])
        new = [output, *paged.outputs[1:]]
        ir.convenience.replace_all_uses_with(node.outputs[:3], new, replace_graph_outputs=True)
        self._graph.remove(node, safe=True)

    def _add(
        self,
        before: ir.Node | None,
        op_type: str,
        inputs: Sequence[ir.Value],
        *attributes: ir.Attr,
        domain: str = "",
    ) -> ir.Value:
        """Inserts a node before another, or at the end, and returns its output."""
        name = self._new_name()
        node = ir.Node(domain, op_type, inputs, attributes, outputs=[ir.val(name)], name=name)
        node.meta[KEY] = True
        if before is None:
            self._graph.append(node)
        else:
            self._graph.insert_before(before, node)
        return node.outputs[0]

    def _new_name(self) -> str:
        name = f"{KEY}/{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name
