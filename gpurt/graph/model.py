"""Prepares a model for a session: checks, inlining, shape inference, and constants as arrays."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from gpurt import dtypes, errors
from gpurt.dtypes import NDArray
from gpurt.graph import (
    local_functions,
    optimized_model,
    repairs,
    shape_inference,
    structure,
    value_layout,
    weights,
)
from gpurt.graph.nodes import describe_node, is_constant
from gpurt.options import GraphOptimizationLevel, SessionSettings
from gpurt.wording import did_you_mean

ModelSource: TypeAlias = str | bytes | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class PreparedGraph:
    """A cleaned-up ONNX model, with its compute nodes in order and its constants as arrays."""

    onnx: ir.Model
    # The nodes that compute, in order. Constant nodes are not among them, but among the constants.
    nodes: tuple[ir.Node, ...]
    constants: dict[ir.Value, NDArray]


def prepare_model(model: ir.Model, options: SessionSettings) -> PreparedGraph:
    """Cleans up a model in place, applies the KV cache's value layout, and extracts its constants."""
    layout = value_layout.requested_layout(options)
    _clean_up(model, options)
    value_layout.apply_layout(model.graph, layout, options)
    if options.optimized_model_filepath:
        optimized_model.write_model(model, Path(options.optimized_model_filepath), options.config)

    initializers = model.graph.initializers.values()
    constants = {
        value: weights.to_array(value.const_value) for value in initializers if value.const_value is not None
    }
    for value in constants:
        value.const_value = None  # the graph is full of cycles, and would keep it until the collector runs
    nodes = []
    for node in model.graph:
        if is_constant(node):
            constants[node.outputs[0]] = constant_value(node)
        else:
            nodes.append(node)
    return PreparedGraph(model, tuple(nodes), constants)


def attribute_values(node: ir.Node) -> dict[str, Any]:
    return {name: _attribute_value(attribute) for name, attribute in node.attributes.items()}


def _attribute_value(attribute: ir.Attr) -> Any:
    """Converts an attribute to a number, a string, an array, or a tuple of one of these."""
    if attribute.type == ir.AttributeType.TENSOR:
        return weights.to_array(attribute.value)  # `as_tensor` checks a protocol, which is slow
    if attribute.type == ir.AttributeType.TENSORS:
        return tuple(map(weights.to_array, attribute.as_tensors()))
    return tuple(attribute.value) if isinstance(attribute.value, list | tuple) else attribute.value


def declared_shape(value: ir.Value) -> tuple[int | str | None, ...] | None:
    """Returns a value's static shape, in which each size is a number, a name, or None."""

    def size(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int):
            return dim if dim >= 0 else None
        # Shape inference invents names for the sizes that it cannot work out.
        return None if dim.value is None or dim.value.startswith("unk__") else dim.value

    return None if value.shape is None else tuple(map(size, value.shape))


def _clean_up(model: ir.Model, options: SessionSettings) -> None:
    """Checks the graph, inlines functions, removes Identity nodes, and infers types and shapes."""
    graph = model.graph
    structure.check_structure(model)
    for note in repairs.import_missing_domains(model):
        options.warn(note)
    if "" not in model.opset_imports and any(node.domain == "" for node in graph):
        raise errors.InvalidGraph("the model imports no version of the default opset; is the file truncated?")
    model.opset_imports.setdefault("com.microsoft", 1)  # as onnxruntime does; it has only one version
    _warn_of_misspelt_dimensions(graph, options)
    for value in graph.inputs:
        if options.free_dimensions or options.denoted_dimensions:
            _apply_dimension_overrides(value, options)
    if model.functions:
        local_functions.inline(model)
    for domain, version in model.opset_imports.items():
        if abs(version) >= 2**31:
            raise errors.InvalidGraph(f"the model imports opset {version} of {domain!r}, which cannot exist")
    if options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL:
        try:
            passes.IdentityEliminationPass()(model)
        except (ir.passes.PassError, ir.passes.InvariantError, ValueError) as error:
            raise errors.InvalidGraph(f"the model is not valid: {error.__cause__ or error}") from None
    shape_inference.infer_types_and_shapes(model)


def _warn_of_misspelt_dimensions(graph: ir.Graph, options: SessionSettings) -> None:
    """Other unknown names pass in silence, since one set of options may serve several models."""
    names = {str(dim) for value in graph.inputs for dim in value.shape or () if not isinstance(dim, int)}
    for name in options.free_dimensions:
        if name not in names and (hint := did_you_mean(name, names - options.free_dimensions.keys())):
            options.warn(f"no input has the dimension {name!r}, so its override changes nothing{hint}")


def _apply_dimension_overrides(value: ir.Value, options: SessionSettings) -> None:
    if value.shape is None:
        return
    shape = value.shape.copy()
    for axis, dim in enumerate(value.shape):
        sizes = {
            dim if isinstance(dim, int) and dim >= 0 else None,
            None if isinstance(dim, int) else options.free_dimensions.get(dim.value or ""),
            options.denoted_dimensions.get((shape.get_denotation(axis) or "").lower()),
        }
        match sorted(size for size in sizes if size is not None):
            case [size]:
                shape[axis] = size
            case [one, other, *_]:
                raise errors.InvalidArgument(
                    f"dimension {axis} of the input {value.name!r} cannot be both {one} and {other}"
                )
    value.shape = shape


def constant_value(node: ir.Node) -> NDArray:
    """Returns the array that a Constant node holds."""
    types = {
        "value": None,
        "value_float": dtypes.FLOAT32,
        "value_int": dtypes.INT64,
        "value_string": dtypes.STRING,
    }
    names = [name.removesuffix("s") for name in node.attributes]
    if len(names) != 1 or names[0] not in types or len(node.outputs) != 1:
        raise errors.InvalidGraph(f"{describe_node(node)} must have one value and one output")
    (attribute,) = node.attributes.values()
    kind = "tensor" if names[0] == "value" else attribute.name.removeprefix("value_")
    if attribute.type.name.lower() != kind:
        raise errors.InvalidGraph(f"{describe_node(node)}: {attribute.name!r} cannot be {attribute.type}")
    return np.asarray(_attribute_value(attribute), types[names[0]])
