"""The registry of custom operators that a session takes through its options."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from types import GenericAlias, NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

import numpy as np
import numpy.typing as npt

from gpurt import errors
from gpurt.ep import telemetry
from gpurt.ep.custom_kernels import CustomKernel, ExecutionType, KernelDescription, KernelFactory, KernelInfo
from gpurt.ep.custom_schemas import (
    Attribute,
    InferenceContext,
    OperatorDefinition,
    OperatorSchema,
    Parameter,
    ShapeInferrer,
    TypeInferrer,
    tensor_types,
)
from gpurt.ep.views import NodeView

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class OperatorSet:
    """Every change to a domain after `baseline`, up to `version`. With no version, it is one operator's."""

    domain: str
    baseline: int
    version: int | None
    definitions: tuple[OperatorDefinition, ...]


class CustomRegistry:
    def __init__(self) -> None:
        self.operator_sets: list[OperatorSet] = []
        self.kernels: list[CustomKernel] = []

    def operator(
        self,
        domain: str,
        name: str,
        *,
        version: int = 1,
        cuda: bool = False,
        outputs: int = 1,
        type_inferrer: TypeInferrer | None = None,
        shape_inferrer: ShapeInferrer | None = None,
    ) -> Callable[[Function], Function]:
        """Returns a decorator that registers a function as an operator and as its kernel.

        Inputs are positional, and attributes are annotated keywords. A keyword annotated `KernelInfo` gets
        that. Unless the inferrers say otherwise, each output has the type and the shape of the first input.
        With `cuda`, the function also runs on CuPy arrays, captured in the CUDA graph, so it must not wait
        for the GPU or read data back from it. One whose shape inferrer leaves a size as None may do both: it
        is called on every run.
        """

        def register(function: Function) -> Function:
            # The first input's type is T0. A type inferrer is free to give each output another.
            results = [Parameter(f"R{index}" if type_inferrer else "T0") for index in range(outputs)]
            schema, info_keywords = _read_signature(function, name, version, results)
            parameters = inspect.signature(function).parameters.values()
            defaults = {
                index: each.default for index, each in enumerate(parameters) if each.default is not each.empty
            }

            def make(info: KernelInfo) -> Callable[..., Any]:
                keywords = {name: _uploaded(value, info) for name, value in info.attributes.items()}
                keywords |= dict.fromkeys(info_keywords, info)
                return lambda *inputs: function(
                    *(defaults.get(index) if each is None else each for index, each in enumerate(inputs)),
                    **keywords,
                )

            staged = CustomRegistry()
            shapes = shape_inferrer or _like_first_input
            staged._add_set(domain, version - 1, None, [schema], type_inferrer, shapes)
            for where in (ExecutionType.CPU, ExecutionType.GPU)[: 1 + cuda]:
                description = KernelDescription(domain, name, version, where, allow_dynamic_input_shapes=True)
                staged.register_operator_kernel(description, make, supports_graph=True)
            self.update(staged)
            return function

        return register

    def register_operator_set_schema(
        self,
        domain: str,
        version: int,
        baseline_version: int,
        schemas: Sequence[OperatorSchema],
        type_inferrer: TypeInferrer | None = None,
        shape_inferrer: ShapeInferrer | None = None,
    ) -> None:
        """Declares every change to `domain` after `baseline_version`, up to `version`."""
        self._add_set(domain, baseline_version, version, schemas, type_inferrer, shape_inferrer)

    def register_operator_kernel(
        self,
        description: KernelDescription,
        factory: KernelFactory,
        shape_inferrer: ShapeInferrer | None = None,
        *,
        is_internal_operator: bool = False,
        support_query: Callable[[NodeView], bool] | None = None,
        can_alias_first_input: bool = False,
        supports_graph: bool = False,
        required_input_count_for_graph: int | None = None,
        required_constant_cpu_inputs: Iterable[int] = (),
        supports_64bit_directly: bool = False,
        allows_64bit_via_strides: bool = False,
        allows_64bit_via_strides_from_any_ep: bool = False,
        supports_64bit_tensors_via_emulation: bool = False,
    ) -> None:
        """Registers `factory(info)`, which creates the kernel for a node.

        `docs/reference/custom-operators.md` explains the keywords.
        """
        if not is_internal_operator:
            fields = {"name": description.name, "domain": description.domain}
            telemetry.emit("RegisterOperatorKernel", **fields, executionType=description.execution_type)
        if description.execution_type not in tuple(ExecutionType):
            raise errors.InvalidArgument(f"{description.execution_type!r} is not an execution type")
        if description.allow_dynamic_input_shapes and shape_inferrer is not None:
            raise errors.InvalidArgument(
                "a kernel that allows dynamic input shapes cannot have a shape inferrer"
            )
        if not callable(factory):
            raise errors.InvalidArgument(f"the factory of {description.name} is {factory!r}, not a callable")
        for types in description.type_constraints.values():
            tensor_types(types)
        kernel = CustomKernel(
            description=description,
            factory=factory,
            shape_inferrer=shape_inferrer,
            support_query=support_query,
            can_alias_first_input=can_alias_first_input,
            supports_graph=supports_graph,
            required_input_count_for_graph=required_input_count_for_graph,
            required_constant_cpu_inputs=frozenset(required_constant_cpu_inputs),
            supports_64bit_directly=supports_64bit_directly,
            allows_64bit_via_strides=allows_64bit_via_strides,
            allows_64bit_via_strides_from_any_ep=allows_64bit_via_strides_from_any_ep,
            supports_64bit_tensors_via_emulation=supports_64bit_tensors_via_emulation,
        )
        self._extend([], [kernel])

    def update(self, other: "CustomRegistry") -> None:
        """Adds all that `other` holds, or nothing if any of it is a duplicate."""
        self._extend(other.operator_sets, other.kernels)

    @classmethod
    def union(cls, registries: Iterable["CustomRegistry"]) -> "CustomRegistry":
        """Merges registries. What one took from another through `update` is no duplicate."""
        merged = cls()
        for registry in registries:
            present = set(map(id, (*merged.operator_sets, *merged.kernels)))
            merged._extend(
                [each for each in registry.operator_sets if id(each) not in present],
                [each for each in registry.kernels if id(each) not in present],
            )
        return merged

    def schemas(self) -> "CustomRegistry":
        """Returns a registry with the same schemas, and no kernels."""
        registry = CustomRegistry()
        registry._extend(self.operator_sets, [])
        return registry

    def _add_set(
        self,
        domain: str,
        baseline: int,
        version: int | None,
        schemas: Sequence[OperatorSchema],
        type_inferrer: TypeInferrer | None,
        shape_inferrer: ShapeInferrer | None,
    ) -> None:
        """Validates the schemas, and registers them as one operator set."""
        for schema in schemas:
            telemetry.emit(
                "RegisterOperatorSetSchema",
                name=schema.name,
                inputCount=len(schema.inputs),
                outputCount=len(schema.outputs),
                typeConstraintCount=len(schema.type_constraints),
                attributeCount=len(schema.attributes),
                defaultAttributeCount=len(schema.default_attributes),
            )
        if version is not None and baseline >= version:
            raise errors.InvalidArgument(
                f"the baseline version {baseline} is not below the version {version}"
            )
        definitions: dict[tuple[str, int], OperatorDefinition] = {}
        for schema in schemas:
            schema.validate()
            if version is not None and schema.since_version > version:
                raise errors.InvalidArgument(
                    f"{schema.name} is of version {schema.since_version}, above {version}"
                )
            if (schema.name, schema.since_version) in definitions:
                warnings.warn(
                    f"{schema.name} {schema.since_version} is repeated; the first stays", stacklevel=3
                )
            definition = OperatorDefinition(schema, type_inferrer, shape_inferrer)
            definitions.setdefault((schema.name, schema.since_version), definition)
        self._extend([OperatorSet(domain, baseline, version, tuple(definitions.values()))], [])

    def _extend(self, operator_sets: Collection[OperatorSet], kernels: Collection[CustomKernel]) -> None:
        """Adds operator sets and kernels, or raises and adds none if any is a duplicate."""
        for new in operator_sets:
            if any(_identity(new) == _identity(old) for old in self.operator_sets):
                raise errors.InvalidArgument(f"{_identity(new)} is registered already")
        for kernel in kernels:
            if any(_conflict(kernel.description, old.description) for old in self.kernels):
                wanted = kernel.description
                raise errors.InvalidArgument(
                    f"{wanted.domain}::{wanted.name} {wanted.minimum_version} already has a kernel for "
                    f"{wanted.provider} and these types"
                )
        self.operator_sets += operator_sets
        self.kernels += kernels


def _identity(each: OperatorSet) -> str:
    """Returns the text that identifies an operator set, for comparison and for messages."""
    if each.version is None:
        return f"the operator {each.domain}::{each.definitions[0].schema.name} {each.baseline + 1}"
    return f"the operator set {each.domain!r} from {each.baseline} to {each.version}"


def _conflict(a: KernelDescription, b: KernelDescription) -> bool:
    """Whether two kernels serve the same operator, opset and provider, with overlapping dtypes."""
    if (a.domain, a.name, a.minimum_version, a.provider) != (b.domain, b.name, b.minimum_version, b.provider):
        return False
    labels = a.type_constraints.keys() & b.type_constraints.keys()
    return all(
        tensor_types(a.type_constraints[key]) & tensor_types(b.type_constraints[key]) for key in labels
    )


def _like_first_input(context: InferenceContext) -> list[tuple[int, ...]]:
    """The default shape inferrer: every output has the shape of the first input."""
    return [context.input_shapes[0] or ()] * context.output_count


def _uploaded(value: Any, info: KernelInfo) -> Any:
    """Uploads a tensor attribute to the kernel's device, since a captured function cannot copy it."""
    if isinstance(value, tuple):
        return tuple(_uploaded(each, info) for each in value)
    return info.upload(value) if isinstance(value, np.ndarray) and not value.dtype.hasobject else value


def _type_of(default: object) -> Any:
    """Returns the attribute type that a default value implies."""
    is_list = isinstance(default, list | tuple) and default
    return GenericAlias(list, type(default[0])) if is_list else type(default)  # type: ignore[index]


def _attribute_type(annotation: Any) -> Any:
    """Converts an annotation, such as `Sequence[int]` or an optional, to an attribute type."""
    origin = get_origin(annotation)
    arguments = {each for each in get_args(annotation) if each not in (NoneType, ...)}
    if origin in (Union, UnionType) and len(arguments) == 1:
        return _attribute_type(*arguments)
    if origin in (list, tuple, Sequence) and len(arguments) == 1:
        return GenericAlias(list, _attribute_type(*arguments))
    # From numpy 2.5 on, `NDArray` is an alias in its own right.
    return np.ndarray if (origin or annotation) in (np.ndarray, npt.NDArray) else annotation


def _read_signature(
    function: Callable[..., Any], name: str, version: int, outputs: Sequence[Parameter]
) -> tuple[OperatorSchema, list[str]]:
    """Returns the schema that a function's signature implies, and its `KernelInfo` keywords."""
    inputs: list[Parameter] = []
    defaults: dict[str, Any] = {}
    attributes, info_keywords = [], []
    for parameter in inspect.signature(function, eval_str=True).parameters.values():
        annotation, has_default = parameter.annotation, parameter.default is not parameter.empty
        if parameter.kind is not parameter.KEYWORD_ONLY:
            label = f"T{len(inputs)}"
            if parameter.kind is parameter.VAR_POSITIONAL:
                inputs.append(Parameter(label, "variadic"))
            elif parameter.kind is not parameter.VAR_KEYWORD:
                inputs.append(Parameter(label, "optional" if has_default else "single"))
        elif annotation is KernelInfo:
            info_keywords.append(parameter.name)
        else:
            declared = _type_of(parameter.default) if annotation is parameter.empty else annotation
            attributes.append(Attribute(parameter.name, _attribute_type(declared), required=not has_default))
            defaults |= {parameter.name: parameter.default} if has_default else {}
    return OperatorSchema(name, version, inputs, outputs, {}, attributes, defaults), info_keywords
