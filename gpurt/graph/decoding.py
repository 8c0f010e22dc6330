"""Graph edits for decoders: last-token slicing of outputs, and token sampling from the logits.

The nodes are gpurt's own (see `ops/decoding.py`). A model that has them already is left as it is.
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from gpurt import errors

DOMAIN = "gpurt"
LAST_POSITION, SAMPLED = "session.last_position_outputs", "session.sampled_output"
SAMPLED_ROWS = "session.sampled_rows_output"
SETTINGS, TOKENS = "sampling", "next_tokens"
PLAIN_COLUMNS, WIDE_COLUMNS = 5, 12  # the two widths of SampleRows' settings


def apply_decoding(model: ir.Model, config: Mapping[str, str]) -> None:
    """Adds the LastPosition, SampleTokens and SampleRows nodes that the config entries ask for."""
    graph = model.graph
    for name in filter(None, config.get(LAST_POSITION, "").split(",")):
        _slice_last_token(graph, _find_sequence_output(graph, name, LAST_POSITION))
    if sampled := config.get(SAMPLED):
        _add_sampling(graph, _find_sequence_output(graph, sampled, SAMPLED))
    if sampled := config.get(SAMPLED_ROWS):
        _add_row_sampling(graph, _find_sequence_output(graph, sampled, SAMPLED_ROWS))
    if any(map(is_added, graph)):
        model.opset_imports[DOMAIN] = 1


def is_added(node: ir.Node) -> bool:
    """Returns whether `apply_decoding` made the node."""
    return node.domain == DOMAIN


def _find_sequence_output(graph: ir.Graph, name: str, key: str) -> ir.Value:
    value = next((value for value in graph.outputs if value.name == name), None)
    if value is None or value.producer() is None:
        raise errors.InvalidArgument(f"{key} names {name!r}, which is not an output that the model computes")
    if value.shape is not None and len(value.shape) not in ((2, 3) if key == SAMPLED_ROWS else (3,)):
        raise errors.InvalidArgument(
            f"{key} names {name!r}, which has shape {value.shape} and not [batch, length, features]"
        )
    return value


def _slice_last_token(graph: ir.Graph, whole: ir.Value) -> None:
    """Replaces a graph output with its last position. Other readers keep the whole value."""
    if _is_made_by("LastPosition", whole):
        return
    node = ir.Node(DOMAIN, "LastPosition", [whole], name=LAST_POSITION)
    (last,) = node.outputs
    name, taken = f"{whole.name}_whole", _values_by_name(graph)
    while name in taken:
        name += "_"
    last.name, whole.name, last.type = whole.name, name, whole.type
    last.shape = None if whole.shape is None else ir.Shape([whole.shape[0], 1, whole.shape[2]])
    graph.append(node)
    for index, output in enumerate(list(graph.outputs)):
        if output is whole:
            graph.outputs[index] = last


def _add_sampling(graph: ir.Graph, logits: ir.Value) -> None:
    batch = None if logits.shape is None else logits.shape[0]
    rows = None if isinstance(batch, int) else batch  # one row of settings may serve any batch
    settings = ir.val(SETTINGS, ir.DataType.DOUBLE, ir.Shape([rows, 4]))
    tokens = ir.val(TOKENS, ir.DataType.INT64, ir.Shape([batch, 1]))
    _add_sampling_node(graph, SAMPLED, "SampleTokens", logits, [settings], [tokens])


def _add_row_sampling(graph: ir.Graph, logits: ir.Value) -> None:
    inputs = [
        ir.val("sampled_rows", ir.DataType.INT64, ir.Shape(["sampled_count"])),
        ir.val(SETTINGS, ir.DataType.DOUBLE, ir.Shape(["sampled_count", "sampling_columns"])),
        ir.val("token_adjustments", ir.DataType.FLOAT, ir.Shape(["adjustment_count", 3])),
        ir.val("token_masks", ir.DataType.INT32, ir.Shape(["mask_count", "mask_words"])),
    ]
    outputs = [
        ir.val(TOKENS, ir.DataType.INT64, ir.Shape(["sampled_count"])),
        ir.val("logprobs", ir.DataType.FLOAT, ir.Shape(["logprob_rows", "logprob_columns"])),
        ir.val("logprob_tokens", ir.DataType.INT64, ir.Shape(["logprob_rows", "logprob_columns"])),
    ]
    _add_sampling_node(graph, SAMPLED_ROWS, "SampleRows", logits, inputs, outputs)


def _add_sampling_node(
    graph: ir.Graph,
    key: str,
    op_type: str,
    logits: ir.Value,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
) -> None:
    """Appends a node that reads the logits and new graph inputs, and writes new graph outputs."""
    taken = _values_by_name(graph)
    if TOKENS in taken and _is_made_by(op_type, taken[TOKENS]):
        return
    if clashes := [value.name for value in (*outputs, *inputs) if value.name in taken]:
        raise errors.InvalidArgument(f"{key} adds {clashes[0]!r}, a name that the model uses already")
    graph.inputs.extend(inputs)
    graph.append(ir.Node(DOMAIN, op_type, [logits, *inputs], outputs=outputs, name=key))
    graph.outputs.extend(outputs)


def _is_made_by(op_type: str, value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and (node.domain, node.op_type) == (DOMAIN, op_type)


def _values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    made = (value for node in graph for value in node.outputs)
    return {value.name: value for value in (*graph.inputs, *graph.initializers.values(), *made) if value.name}
