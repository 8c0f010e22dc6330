"""The custom operators of one session: finds a node's schema, and infers dtypes and shapes from it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from gpurt import errors
from gpurt.dtypes import DType, NDArray
from gpurt.ep.custom_kernels import CustomKernel
from gpurt.ep.custom_registry import CustomRegistry
from gpurt.ep.custom_schemas import (
    InferenceContext,
    InferredShape,
    OperatorDefinition,
    OperatorSchema,
    Parameter,
    ShapeInferrer,
)
from gpurt.ep.views import ValueInfo
from gpurt.graph import attribute_values, describe_node
from gpurt.runtime.plugin_errors import blaming


class CustomOpCatalog:
    """A session's custom schemas and kernels. It is a snapshot, which later registrations do not change."""

    def __init__(self, registries: Iterable[CustomRegistry]) -> None:
        merged = CustomRegistry.union(registries)
        self._sets = merged.operator_sets
        self._kernels = merged.kernels

    def newest_version(self, domain: str) -> int | None:
        """Returns the newest registered opset of a domain, for a model that does not import it."""
        versions = (each.version or each.baseline + 1 for each in self._sets if each.domain == domain)
        return max(versions, default=None)

    def kernels_for_provider(self, provider: str) -> list[CustomKernel]:
        return [kernel for kernel in self._kernels if kernel.description.provider == provider]

    def kernels_for_operator(self, node: ir.Node) -> list[CustomKernel]:
        """Returns the kernels that any provider has for the node's operator."""
        wanted = (node.domain, node.op_type)
        return [each for each in self._kernels if (each.description.domain, each.description.name) == wanted]

    def custom_definition(self, node: ir.Node, opsets: Mapping[str, int]) -> OperatorDefinition | None:
        """Returns the registered schema that applies to the node in the model's opset, if any."""
        sets = [each for each in self._sets if each.domain == node.domain]
        version = opsets.get(node.domain, 0)
        while sets:
            reaching = [each for each in sets if each.version is None or each.version >= version]
            named = (each for one in reaching for each in one.definitions if each.schema.name == node.op_type)
            found = [each for each in named if each.schema.since_version <= version]
            # A set that spans the version without the operator says that it is as it was at the baseline.
            baselines = [
                each.baseline for each in reaching if each.version is not None and each.baseline < version
            ]
            if found or not baselines:
                return max(found, key=lambda definition: definition.schema.since_version, default=None)
            version = max(baselines)
        return None

    def definition(self, node: ir.Node, opsets: Mapping[str, int]) -> OperatorDefinition | None:
        """Returns the node's custom schema, or else ONNX's."""
        custom = self.custom_definition(node, opsets)
        return custom or _standard_definition(node.domain, node.op_type, opsets.get(node.domain, 0))


def _standard_definition(domain: str, name: str, opset: int) -> OperatorDefinition | None:
    """Converts as much of ONNX's own schema as is needed to match kernels."""
    if not onnx.defs.has(name, opset, domain):
        return None
    schema = onnx.defs.get_schema(name, opset, domain)

    def parameters(formals: Sequence[Any]) -> list[Parameter]:
        return [Parameter(formal.type_str, formal.option.name.lower()) for formal in formals]

    defaults = {
        key: onnx.helper.get_attribute_value(attribute.default_value)
        for key, attribute in schema.attributes.items()
        if attribute.default_value.name
    }
    defaults = {key: value.decode() if isinstance(value, bytes) else value for key, value in defaults.items()}
    inputs, outputs = parameters(schema.inputs), parameters(schema.outputs)
    converted = OperatorSchema(name, schema.since_version, inputs, outputs, default_attributes=defaults)
    return OperatorDefinition(converted)


@dataclass(frozen=True)
class NodeInfo:
    """A node's attributes, dtypes, shapes and constant inputs, as far as they are known before any run."""

    label: str
    op_type: str
    attributes: Mapping[str, Any]
    inputs: Sequence[ValueInfo | None]
    outputs: Sequence[ValueInfo | None]

    @classmethod
    def of(
        cls,
        node: ir.Node,
        constants: Mapping[ir.Value, NDArray],
        schema: OperatorSchema,
        kernel_defaults: Mapping[str, Any] | None = None,
    ) -> "NodeInfo":
        stored = {**schema.default_attributes, **(kernel_defaults or {}), **attribute_values(node)}
        inputs, outputs = (ValueInfo.of_each(values, constants) for values in (node.inputs, node.outputs))
        return cls(describe_node(node), node.op_type, schema.read_attributes(stored), inputs, outputs)

    @property
    def input_types(self) -> list[DType | None]:
        return [None if each is None else each.dtype for each in self.inputs]

    @property
    def output_types(self) -> list[DType | None]:
        return [None if each is None else each.dtype for each in self.outputs]

    @property
    def constants(self) -> list[NDArray | None]:
        return [None if each is None else each.constant for each in self.inputs]

    @property
    def fixed_shapes(self) -> list[tuple[int, ...] | None]:
        """The static shape of each input, or None if it is omitted or not wholly known."""
        shapes = [None if each is None else each.shape for each in self.inputs]
        return [
            tuple(map(int, shape)) if shape is not None and all(type(dim) is int for dim in shape) else None  # type: ignore[arg-type]
            for shape in shapes
        ]

    @property
    def has_fixed_shapes(self) -> bool:
        pairs = zip(self.inputs, self.fixed_shapes, strict=True)
        return all(each is None or shape is not None for each, shape in pairs)

    def infer_types(self, definition: OperatorDefinition) -> Sequence[DType | None]:
        """Returns the output dtypes, from the user's type inferrer or else from the schema."""
        types = definition.schema.output_types(self.input_types, len(self.outputs))
        if definition.type_inferrer is None:
            return types
        with blaming(f"the type inferrer of the {self.label}"):
            inferred = definition.type_inferrer(self._inference_context(self.fixed_shapes, self.constants))
            return [np.dtype(each) for each in self._one_per_output(inferred)]

    def infer_shapes(
        self,
        inferrer: ShapeInferrer,
        shapes: Sequence[tuple[int, ...] | None],
        values: Sequence[NDArray | None],
    ) -> list[InferredShape]:
        """Calls the user's shape inferrer, and returns the checked output shapes."""
        with blaming(f"the shape inferrer of the {self.label}"):
            inferred = [
                None if shape is None else tuple(None if size is None else int(size) for size in shape)
                for shape in self._one_per_output(inferrer(self._inference_context(shapes, values)))
            ]
            if any(size is not None and size < 0 for shape in inferred for size in shape or ()):
                raise errors.Fail(
                    f"it returned a negative size in {inferred}; one that the data decides is None"
                )
            return inferred

    def _inference_context(
        self, shapes: Sequence[tuple[int, ...] | None], values: Sequence[NDArray | None]
    ) -> InferenceContext:
        return InferenceContext(
            self.op_type, self.attributes, self.input_types, shapes, values, len(self.outputs)
        )

    def _one_per_output(self, results: Sequence[Any]) -> Sequence[Any]:
        """Trims an inferrer's results to one for each output, and raises if there are too few."""
        if len(results) < len(self.outputs):
            raise errors.Fail(f"it returned {results!r}, and not a list with an entry for each output")
        return results[: len(self.outputs)]
