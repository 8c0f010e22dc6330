"""Checks that a model is a GroupQueryAttention decoder of the form that `paging.py` can rewrite."""

import onnx_ir as ir

from gpurt.graph import scopes
from gpurt.graph.nodes import describe_node
from gpurt.graph.row_wise import HIDDEN_STATES, TOKEN_IDS, RowWiseProof, stored_integers

IDS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"
SEQUENCE_INPUTS = {
    "cumulative_sequence_lengths": ["batch_size + 1"],
    "past_sequence_lengths": ["batch_size"],
    "block_table": ["batch_size", "max_num_blocks"],
}
_ATTENTION_INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length", "cos", "sin"),
    *("position_ids", "attention_bias", "head_sink", "k_scale", "v_scale", "q_norm", "k_norm"),
    "query_seqlens",
)
_WEIGHTS = ("cos", "sin", "head_sink", "k_scale", "v_scale", "q_norm", "k_norm")
SHARED_ATTRIBUTES = {
    *("num_heads", "kv_num_heads", "scale", "local_window_size", "softcap"),
    *("do_rotary", "rotary_interleaved", "qk_norm_epsilon", "k_quant_type", "v_quant_type"),
}
# PagedAttention lacks these attributes, and behaves as with these values.
_DROPPED_ATTRIBUTES = {
    "causal": (1,),
    "smooth_softmax": (-1, 0),
    "qk_output": (0,),
    "sliding_window_cache": (0, 1),
    "kv_cache_bit_width": (0, 4, 8),
}


class NotPageable(Exception):
    """The graph is not a decoder of the form that can be rewritten. The message says why."""


def check_decoder(model: ir.Model) -> list[ir.Node]:
    """Raises unless the model can be paged. Returns the nodes that compute lengths from the mask."""
    graph = model.graph
    layers = list(filter(is_attention, graph))
    inputs = {value.name: value for value in graph.inputs if not value.is_initializer()}
    pasts = [past for node in layers for past in node.inputs[3:5]]
    presents = [present for node in layers for present in node.outputs[1:3]]
    if not layers or not {IDS, MASK} <= inputs.keys():
        raise NotPageable(f"the model needs GroupQueryAttention, and the inputs {IDS} and {MASK}")
    for name, value in inputs.items():
        if name not in (IDS, MASK, POSITIONS) and value not in pasts:
            raise NotPageable(f"the input {name!r} is neither tokens nor a KV cache")
        if name in (IDS, POSITIONS) and (value.shape is None or len(value.shape) != 2):
            raise NotPageable(f"the input {name!r} is not [batch, sequence]")
    if model.functions or model.opset_imports.get("", 0) < 13:
        raise NotPageable("the model has local functions, or an opset before 13")

    proof = RowWiseProof({inputs[name]: TOKEN_IDS for name in (IDS, POSITIONS) if name in inputs})
    lengths, length_nodes = {inputs[MASK]}, []
    defined = {None, *graph.inputs, *graph.initializers.values()}
    redundant = _position_reshape(inputs)
    for node in graph:
        if any(True for _ in scopes.subgraphs(node)):
            raise NotPageable(f"the {describe_node(node)} has a subgraph")
        if not defined.issuperset(node.inputs):
            raise NotPageable(f"the {describe_node(node)} comes before its inputs")
        defined.update(node.outputs)
        if node in redundant:
            proof.layouts[redundant[0].outputs[0]] = TOKEN_IDS
        elif is_attention(node):
            _check_attention(node, proof, lengths, inputs)
            proof.layouts[node.outputs[0]] = HIDDEN_STATES
        elif lengths.isdisjoint(node.inputs):
            proof.add(node)
        elif any(value in proof.layouts for value in node.inputs):
            raise NotPageable(f"the {describe_node(node)} depends on {MASK}")
        else:
            lengths.update(node.outputs)
            length_nodes.append(node)
    for value in graph.outputs:
        layout = proof.layouts.get(value)
        if value not in presents and (layout is None or layout[:2] != HIDDEN_STATES[:2]):
            raise NotPageable(f"the output {value.name!r} is not [batch, sequence, features]")
    if clash := SEQUENCE_INPUTS.keys() & {value.name for value in defined if value is not None}:
        raise NotPageable(f"the name {min(clash)!r} is taken")
    return length_nodes


def _check_attention(
    node: ir.Node, proof: RowWiseProof, lengths: set[ir.Value], inputs: dict[str | None, ir.Value]
) -> None:
    """Raises unless PagedAttention can replace this GroupQueryAttention."""
    x, label = named_inputs(node), f"the {describe_node(node)}"
    pasts, presents = [x[name] for name in ("past_key", "past_value") if name in x], node.outputs[1:]
    are_own_inputs = all(each in inputs.values() and len(each.uses()) == 1 for each in pasts)
    are_own_outputs = all(each.is_graph_output() and not each.uses() for each in presents)
    if not ("query" in x and len(pasts) == len(presents) == 2 and are_own_inputs and are_own_outputs):
        raise NotPageable(f"{label} does not have a KV cache of its own among the model's inputs and outputs")
    if any(each.shape is None or len(each.shape) != 4 for each in pasts):
        raise NotPageable(f"{label} has a KV cache that is not declared with rank 4")
    if not _is_mask_sum_minus_one(x.get("seqlens_k"), inputs[MASK]):
        raise NotPageable(f"{label} does not take its lengths from the sum of {MASK}")

    def is_supported(name: str, value: ir.Value) -> bool:
        if name in ("query", "key", "value"):
            return proof.layouts.get(value) == HIDDEN_STATES
        if name in _WEIGHTS:
            return value not in proof.layouts and value not in lengths
        if name == "position_ids":
            return value is inputs.get(POSITIONS)
        return name not in ("attention_bias", "query_seqlens")

    unsupported = [name for name, value in x.items() if not is_supported(name, value)]
    unsupported += [
        name
        for name, attribute in node.attributes.items()
        if name not in SHARED_ATTRIBUTES and attribute.value not in _DROPPED_ATTRIBUTES.get(name, ())
    ]
    if unsupported:
        raise NotPageable(f"PagedAttention cannot take the {unsupported[0]} of {label}")


def _position_reshape(inputs: dict[str | None, ir.Value]) -> list[ir.Node]:
    """Returns the nodes with which earlier builders reshape position_ids to [-1, sequence], last first."""
    readers = inputs[POSITIONS].consumers() if POSITIONS in inputs else ()
    nodes = [node for node in readers if node.op_type == "Reshape" and len(node.inputs) == 2][:1]
    # For each producer: which input of the node before leads to it, and the value of its other input.
    steps = (("Concat", 1, [-1]), ("Unsqueeze", 1, [0]), ("Gather", 0, 1), ("Shape", 0, None))
    for op_type, index, constant in steps if nodes else ():
        value = nodes[-1].inputs[index]
        node = value.producer() if value and len(value.uses()) == 1 else None
        if not node or node.op_type != op_type or len(node.inputs) != 1 + (constant is not None):
            return []
        if constant is not None and stored_integers(node.inputs[op_type != "Concat"]) != constant:
            return []
        nodes.append(node)
    return nodes if nodes and nodes[-1].inputs[0] is inputs[IDS] and not nodes[-1].attributes else []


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


def is_attention(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", "GroupQueryAttention")


def named_inputs(node: ir.Node) -> dict[str, ir.Value]:
    """Returns the inputs that a GroupQueryAttention node has, by name."""
    return {name: value for name, value in zip(_ATTENTION_INPUTS, node.inputs, strict=False) if value}
