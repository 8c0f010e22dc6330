"""ONNX models as onnx-ir graphs: loading, cleaning up, rewriting and saving."""

from gpurt.graph.model import ModelSource, PreparedGraph, attribute_values, declared_shape, prepare_model
from gpurt.graph.nodes import describe_node

__all__ = [
    "ModelSource",
    "PreparedGraph",
    "attribute_values",
    "declared_shape",
    "describe_node",
    "prepare_model",
]
