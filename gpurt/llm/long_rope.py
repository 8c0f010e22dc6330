"""LongRoPE, with which a model turns to other rotary tables once a sequence passes some length."""

import onnx
from google.protobuf.message import DecodeError

from gpurt.llm.errors import ModelError
from gpurt.llm.files import JsonConfig, ModelFiles

_COMPARISON = "/model/rope_caches_subgraph/Greater"  # of the mask's width with that length


def may_switch_tables(config: JsonConfig) -> bool:
    """Returns whether the model may have two sets of rotary tables. The builder does that for Phi."""
    return config.section("model").get("type", str, "").startswith("phi")


def short_context(config: JsonConfig) -> int | None:
    """Reads from the graph the most tokens that use the first rotary tables. None with one set."""
    if not may_switch_tables(config):
        return None
    path = ModelFiles(config.path.parent).fetch(
        config.section("model").section("decoder").get("filename", str)
    )
    try:
        graph = onnx.load(path, load_external_data=False).graph
    except DecodeError as error:
        raise ModelError(f"{path} is not an ONNX model: {error}") from None
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        if node.name == _COMPARISON and node.input[1] in constants:
            return int(onnx.numpy_helper.to_array(constants[node.input[1]], str(path.parent)).item())
    if any(node.op_type in ("If", "EPContext") for node in graph.node):
        raise ModelError(f"{path} does not show when its rotary tables change; use the model builder's graph")
    return None
