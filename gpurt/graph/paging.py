"""Rewrites a GroupQueryAttention decoder to take packed tokens and a paged KV cache.

The result has the inputs of the model builder's paged graphs. Inside, each token becomes a batch entry of
length 1, so that only the attention nodes change and every fusion of a decode step still applies. That is
right because all the other nodes are row-wise, which `row_wise.py` proves before anything is edited.
"""

from collections.abc import Sequence

import onnx_ir as ir

from gpurt import errors
from gpurt.graph import decoding, scopes
from gpurt.graph.nodes import describe_node
from gpurt.graph.row_wise import HIDDEN_STATES, TOKEN_IDS, NotRowWise, RowWiseProof, stored_integers
from gpurt.options import SessionSettings

KEY, OPTIONAL = "session.paged_kv_cache", "session.paged_kv_cache_optional"
_MAX_BLOCK_SIZE = 1 << 16
_IDS, _MASK, _POSITIONS = "input_ids", "attention_mask", "position_ids"
_SEQUENCE_INPUTS = {
    "cumulative_sequence_lengths": ["batch_size + 1"],
    "past_sequence_lengths": ["batch_size"],
    "block_table": ["batch_size", "max_num_blocks"],
}
_ATTENTION_INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length", "cos", "sin"),
    *(
        "position_ids",
        "attention_bias",
        "head_sink",
        "k_scale",
        "v_scale",
        "q_norm",
        "k_norm",
        "query_seqlens",
    ),
)
_WEIGHTS = ("cos", "sin", "head_sink", "k_scale", "v_scale", "q_norm", "k_norm")
_SHARED_ATTRIBUTES = {
    *(
        "num_heads",
        "kv_num_heads",
        "scale",
        "local_window_size",
        "softcap",
        "do_rotary",
        "rotary_interleaved",
    ),
    *("qk_norm_epsilon", "k_quant_type", "v_quant_type"),
}
# PagedAttention lacks these attributes, and behaves as with these values.
_DROPPED_ATTRIBUTES = {
    "causal": (1,),
    "smooth_softmax": (-1, 0),
    "qk_output": (0,),
    "sliding_window_cache": (0, 1),
    "kv_cache_bit_width": (0, 4, 8),
}


class _NotPageable(Exception):
    """The graph is not a decoder of the form that can be rewritten. The message says why."""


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
        length_nodes = _check_decoder(model)
    except (_NotPageable, NotRowWise) as reason:
        if options.config.get(OPTIONAL) != "1":
            raise errors.NotImplemented(f"{KEY} cannot be applied: {reason}") from None
        options.make_logger().info("the KV cache is not paged: %s", reason)
        return
    _PagedRewrite(model, int(requested)).apply(length_nodes)


def is_added(node: ir.Node) -> bool:
    """Whether `apply_paging` made the node."""
    return bool(node.meta.get(KEY))


def _check_decoder(model: ir.Model) -> list[ir.Node]:
    """Raises unless the model can be paged. Returns the nodes that compute lengths from the mask."""
    graph = model.graph
    layers = list(filter(_is_attention, graph))
    inputs = {value.name: value for value in graph.inputs if not value.is_initializer()}
    pasts = [past for node in layers for past in node.inputs[3:5]]
    presents = [present for node in layers for present in node.outputs[1:3]]
    if not layers or not {_IDS, _MASK} <= inputs.keys():
        raise _NotPageable(f"the model needs GroupQueryAttention, and the inputs {_IDS} and {_MASK}")
    for name, value in inputs.items():
        if name not in (_IDS, _MASK, _POSITIONS) and value not in pasts:
            raise _NotPageable(f"the input {name!r} is neither tokens nor a KV cache")
        if name in (_IDS, _POSITIONS) and (value.shape is None or len(value.shape) != 2):
            raise _NotPageable(f"the input {name!r} is not [batch, sequence]")
    if model.functions or model.opset_imports.get("", 0) < 13:
        raise _NotPageable("the model has local functions, or an opset before 13")

    proof = RowWiseProof({inputs[name]: TOKEN_IDS for name in (_IDS, _POSITIONS) if name in inputs})
    lengths, length_nodes = {inputs[_MASK]}, []
    defined = {None, *graph.inputs, *graph.initializers.values()}
    for node in graph:
        if any(True for _ in scopes.subgraphs(node)) or not defined.issuperset(node.inputs):
            raise _NotPageable(f"the {describe_node(node)} has a subgraph, or comes before its inputs")
        defined.update(node.outputs)
        if _is_attention(node):
            _check_attention(node, proof, lengths, inputs)
            proof.layouts[node.outputs[0]] = HIDDEN_STATES
        elif lengths.isdisjoint(node.inputs):
            proof.add(node)
        elif any(value in proof.layouts for value in node.inputs):
            raise _NotPageable(f"the {describe_node(node)} depends on {_MASK}")
        else:
            lengths.update(node.outputs)
            length_nodes.append(node)
    for value in graph.outputs:
        layout = proof.layouts.get(value)
        if value not in presents and (layout is None or layout[:2] != HIDDEN_STATES[:2]):
            raise _NotPageable(f"the output {value.name!r} is not [batch, sequence, features]")
    if clash := _SEQUENCE_INPUTS.keys() & {value.name for value in defined if value is not None}:
        raise _NotPageable(f"the name {min(clash)!r} is taken")
    return length_nodes


def _check_attention(
    node: ir.Node, proof: RowWiseProof, lengths: set[ir.Value], inputs: dict[str | None, ir.Value]
) -> None:
    """Raises unless PagedAttention can replace this GroupQueryAttention."""
    x, label = _named_inputs(node), f"the {describe_node(node)}"
    pasts, presents = [x.get("past_key"), x.get("past_value")], node.outputs[1:3]
    is_own_cache = all(each in inputs.values() and len(each.uses()) == 1 for each in pasts if each) and all(
        each.is_graph_output() and not each.uses() for each in presents
    )
    if not (is_own_cache and all(pasts) and len(presents) == 2):
        raise _NotPageable(
            f"{label} does not have a KV cache of its own among the model's inputs and outputs"
        )
    if any(each and (each.shape is None or len(each.shape) != 4) for each in pasts):
        raise _NotPageable(f"{label} has a KV cache that is not declared with rank 4")
    if not _is_mask_sum_minus_one(x.get("seqlens_k"), inputs[_MASK]):
        raise _NotPageable(f"{label} does not take its lengths from the sum of {_MASK}")
    expected: dict[str, bool] = {
        **{
            name: proof.layouts.get(x[name]) == HIDDEN_STATES
            for name in ("query", "key", "value")
            if name in x
        },
        **{name: x[name] not in proof.layouts and x[name] not in lengths for name in _WEIGHTS if name in x},
        **dict.fromkeys(("past_key", "past_value", "seqlens_k", "total_sequence_length"), True),
        "position_ids": x.get("position_ids") is inputs.get(_POSITIONS),
    }
    unsupported = [name for name in x if not expected.get(name)]
    unsupported += [
        name
        for name, attribute in node.attributes.items()
        if name not in _SHARED_ATTRIBUTES and attribute.value not in _DROPPED_ATTRIBUTES.get(name, ())
    ]
    if unsupported or "query" not in x or any(each.name for each in node.outputs[3:]):
        raise _NotPageable(f"PagedAttention cannot take the {(*unsupported, 'operands')[0]} of {label}")


def _is_mask_sum_minus_one(value: ir.Value | None, mask: ir.Value) -> bool:
    for op_type in ("Sub", "ReduceSum"):
        node = (value := _before_casts(value)) and value.producer()
        if not node or node.op_type != op_type or len(node.inputs) != 2:
            return False
        if stored_integers(node.inputs[1]) not in (1, [1]):
            return False
        value = node.inputs[0]
    return _before_casts(value) is mask


def _before_casts(value: ir.Value | None) -> ir.Value | None:
    while value is not None and (node := value.producer()) is not None and node.op_type == "Cast":
        value = node.inputs[0] if node.inputs else None
    return value


class _PagedRewrite:
    """Edits a decoder that has passed `_check_decoder`."""

    def __init__(self, model: ir.Model, block_size: int) -> None:
        self._model, self._graph, self._block_size = model, model.graph, block_size
        values = (*self._graph.inputs, *(value for node in self._graph for value in node.outputs))
        self._names = {*self._graph.initializers, *(value.name for value in values)}
        self._first = self._graph[0]
        self._sequences = [
            ir.val(name, ir.DataType.INT32, ir.Shape(shape)) for name, shape in _SEQUENCE_INPUTS.items()
        ]
        self._axis = self._add(self._first, "Constant", [], ir.AttrInt64s("value_ints", [1]))

    def apply(self, length_nodes: Sequence[ir.Node]) -> None:
        graph = self._graph
        self._pack_inputs()
        layers = list(filter(_is_attention, graph))
        presents = {present for node in layers for present in node.outputs[1:3]}
        for value in [value for value in dict.fromkeys(graph.outputs) if value not in presents]:
            self._pack_output(value)
        for node in layers:
            self._replace_attention(node)
        graph.remove(length_nodes, safe=True)
        for value in (value for node in graph for value in node.outputs if not value.is_graph_output()):
            value.shape = None  # it was declared as [batch, sequence, ...]
        kept = [value for value in graph.inputs if value.name not in (_MASK, _POSITIONS)]
        graph.inputs.clear()
        graph.inputs.extend([*kept, *self._sequences])

    def _pack_inputs(self) -> None:
        """Makes input_ids [tokens], and computes position_ids from the sequences' lengths."""
        inputs = {value.name: value for value in self._graph.inputs}
        ids, readers = inputs[_IDS], list(inputs[_IDS].uses())
        ids.shape = ir.Shape(["num_tokens"])
        column = self._add(self._first, "Unsqueeze", [ids, self._axis])
        for reader, index in readers:
            reader.replace_input_with(index, column)
        if _POSITIONS in inputs:
            self._model.opset_imports[decoding.DOMAIN] = 1
            operands = [ids, *self._sequences[:2]]
            positions = self._add(self._first, "TokenPositions", operands, domain=decoding.DOMAIN)
            positions.dtype = ir.DataType.INT64
            ir.convenience.replace_all_uses_with(inputs[_POSITIONS], positions)

    def _pack_output(self, value: ir.Value) -> None:
        """Replaces an output [tokens, 1, features] with one of the same name that is [tokens, features]."""
        packed = self._add(None, "Squeeze", [value, self._axis])
        packed.name, value.name, packed.type = value.name, packed.name, value.type
        packed.shape = ir.Shape(["num_tokens", value.shape[-1] if value.shape else None])
        for index, output in enumerate(list(self._graph.outputs)):
            if output is value:
                self._graph.outputs[index] = packed

    def _replace_attention(self, node: ir.Node) -> None:
        x = _named_inputs(node)
        qkv = [
            self._add(node, "Squeeze", [x[name], self._axis]) if name in x else None
            for name in ("query", "key", "value")
        ]
        pasts = x["past_key"], x["past_value"]
        rest = ("cos", "sin", "slot_mapping", "head_sink", "q_norm", "k_norm", "k_scale", "v_scale")
        attributes = [each for name, each in node.attributes.items() if name in _SHARED_ATTRIBUTES]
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


def _is_attention(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", "GroupQueryAttention")


def _named_inputs(node: ir.Node) -> dict[str, ir.Value]:
    """Returns the inputs that a GroupQueryAttention node has, by name."""
    return {name: value for name, value in zip(_ATTENTION_INPUTS, node.inputs, strict=False) if value}
