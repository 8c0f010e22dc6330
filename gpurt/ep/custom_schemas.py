"""Schemas of custom operators: inputs, outputs, attributes, and the check of a node against them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import GenericAlias
from typing import Any, Literal, TypeAlias, get_args, get_origin

import numpy as np

from gpurt import dtypes, errors
from gpurt.dtypes import DType, NDArray
from gpurt.ep.arrays import read_only
from gpurt.graph.functions import INTERNAL_PREFIX

_ITEM_TYPES = (float, int, bool, str, np.ndarray)
ATTRIBUTE_TYPES = (*_ITEM_TYPES, *(GenericAlias(list, each) for each in _ITEM_TYPES))


@dataclass(frozen=True)
class Parameter:
    """An input or an output. Its `type` is the label of a type constraint, or a numpy type."""

    type: Any = "T"
    option: Literal["single", "optional", "variadic"] = "single"


@dataclass(frozen=True)
class Attribute:
    name: str
    type: Any  # one of ATTRIBUTE_TYPES
    required: bool = False

    def accepts(self, value: object) -> bool:
        """Whether `value` has this attribute's type. An optional attribute also accepts None."""
        if value is None:
            return not self.required
        if get_origin(self.type) is list:
            item_type = get_args(self.type)[0]
            return isinstance(value, list | tuple) and all(_has_type(item_type, each) for each in value)
        return _has_type(self.type, value)

    def read(self, stored: Any) -> Any:
        """Converts a model's stored value to the declared type: 0 or 1 to a bool, a tensor to read-only."""
        if isinstance(stored, tuple):
            return tuple(map(self.read, stored))
        if self.type in (bool, list[bool]) and type(stored) is int and stored in (0, 1):
            return bool(stored)
        return read_only(stored) if isinstance(stored, np.ndarray) else stored


def _has_type(kind: type, value: object) -> bool:
    return type(value) is kind or (kind is float and type(value) is int)


@dataclass(frozen=True)
class OperatorSchema:
    name: str
    since_version: int = 1
    inputs: Sequence[Parameter] = (Parameter(),)
    outputs: Sequence[Parameter] = (Parameter(),)
    # A label that is not listed allows any type, but the same one wherever it is used.
    type_constraints: Mapping[str, Collection[Any]] = field(default_factory=dict)
    attributes: Sequence[Attribute] = ()
    default_attributes: Mapping[str, Any] = field(default_factory=dict)

    def validate(self) -> None:
        """Raises if the schema itself is malformed."""
        for parameters in (self.inputs, self.outputs):
            for index, parameter in enumerate(parameters, 1):
                may_repeat = index == len(parameters) and parameter.option == "variadic"
                if not (may_repeat or parameter.option in ("single", "optional")):
                    raise errors.InvalidArgument(
                        f"{self.name}: parameter {index} cannot be {parameter.option!r}"
                    )
                if not isinstance(parameter.type, str):
                    tensor_types([parameter.type])
        for types in self.type_constraints.values():
            tensor_types(types)
        declared = {attribute.name: attribute for attribute in self.attributes}
        for attribute in self.attributes:
            if attribute.type not in ATTRIBUTE_TYPES:
                raise errors.InvalidArgument(f"{self.name}: an attribute cannot be of type {attribute.type}")
        for name, value in self.default_attributes.items():
            if name not in declared or declared[name].required or not declared[name].accepts(value):
                raise errors.InvalidArgument(
                    f"{self.name}: the default {name}={value!r} fits no optional attribute"
                )

    def read_attributes(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a node's attributes in their declared types, without those that tools add."""
        declared = {attribute.name: attribute for attribute in self.attributes}
        return {
            name: declared[name].read(value) if name in declared else value
            for name, value in stored.items()
            if name in declared or not name.startswith(INTERNAL_PREFIX)
        }

    def check_node(
        self, inputs: Sequence[bool], outputs: Sequence[bool], attributes: Mapping[str, Any]
    ) -> None:
        """Raises `InvalidGraph` unless a node fits. `inputs` and `outputs` say which are present."""
        for what, parameters, present in (("input", self.inputs, inputs), ("output", self.outputs, outputs)):
            if len(list(_paired(parameters, present))) < len(present):
                raise errors.InvalidGraph(f"it has {len(present)} {what}s, and its schema {len(parameters)}")
            for index, parameter in enumerate(parameters):
                if parameter.option != "optional" and not any(present[index : index + 1]):
                    raise errors.InvalidGraph(f"{what} {index} is required")
        declared = {attribute.name: attribute for attribute in self.attributes}
        for name, value in attributes.items():
            if name not in declared or not declared[name].accepts(value):
                raise errors.InvalidGraph(f"its schema has no attribute {name!r} that can be {value!r}")
        for attribute in self.attributes:
            if attribute.required and attribute.name not in attributes:
                raise errors.InvalidGraph(f"the attribute {attribute.name!r} is required")

    def labelled(
        self, inputs: Sequence[DType | None], outputs: Sequence[DType | None]
    ) -> list[tuple[Any, DType]]:
        """Pairs each known dtype with its parameter's type label or fixed type."""
        pairs = (*_paired(self.inputs, inputs), *_paired(self.outputs, outputs))
        return [(parameter.type, dtype) for parameter, dtype in pairs if dtype is not None]

    def bind_labels(
        self, inputs: Sequence[DType | None], outputs: Sequence[DType | None]
    ) -> dict[str, DType]:
        """Checks dtypes against the type constraints, and returns each label's. None is unknown."""
        labels: dict[str, DType] = {}
        for label, dtype in self.labelled(inputs, outputs):
            if isinstance(label, str):
                bound = labels.setdefault(label, dtype)
                allowed = tensor_types(self.type_constraints.get(label, [dtype])) & {bound}
            else:
                allowed = tensor_types([label])
            if dtype not in allowed:
                raise errors.InvalidGraph(
                    f"its schema does not allow {dtypes.type_name(dtype)} for {label!r}"
                )
        return labels

    def output_types(self, inputs: Sequence[DType | None], count: int) -> list[DType | None]:
        """Returns the output dtypes that the type constraints imply, with None for the others."""
        single = {label: types for label, types in self.type_constraints.items() if len(types) == 1}
        labels = {label: next(iter(tensor_types(types))) for label, types in single.items()}
        labels |= self.bind_labels(inputs, ())
        return [
            labels.get(parameter.type) if isinstance(parameter.type, str) else np.dtype(parameter.type)
            for parameter, _ in _paired(self.outputs, range(count))
        ]


@dataclass(frozen=True)
class InferenceContext:
    """What a type or shape inferrer is told about a node. An omitted input is None in each list."""

    op_type: str
    attributes: Mapping[str, Any]  # with the defaults filled in
    input_types: Sequence[DType | None]
    input_shapes: Sequence[tuple[int, ...] | None]  # for a type inferrer, None where not known
    input_values: Sequence[NDArray | None]  # of weights, and of the kernel's constant CPU inputs
    output_count: int


# A size is None if only the data decides it, and so is a shape whose rank it decides.
InferredShape: TypeAlias = tuple[int | None, ...] | None

# Each returns a list with an entry for every output.
TypeInferrer: TypeAlias = Callable[[InferenceContext], Sequence[Any]]
ShapeInferrer: TypeAlias = Callable[[InferenceContext], Sequence[Sequence[int | None] | None]]


@dataclass(frozen=True)
class OperatorDefinition:
    """A schema, with the inferrers that it was registered with."""

    schema: OperatorSchema
    type_inferrer: TypeInferrer | None = None
    shape_inferrer: ShapeInferrer | None = None


def tensor_types(types: Collection[Any]) -> frozenset[DType]:
    """Converts a user's collection of types to dtypes, and raises if one is not an ONNX element type."""
    try:
        found = frozenset(dtypes.STRING if each is str else np.dtype(each) for each in types)
        if any(each == dtypes.STRING for each in found) and not {str, object, dtypes.STRING} & set(types):
            raise TypeError("numpy takes any class for an object array")
        for dtype in found:
            dtypes.to_onnx(dtype)
    except (TypeError, errors.InvalidArgument):
        raise errors.NotImplemented(f"{types!r} is not a collection of tensor element types") from None
    return found


def _paired(parameters: Sequence[Parameter], items: Sequence[Any]) -> Iterator[tuple[Parameter, Any]]:
    """Pairs each item with its formal parameter, repeating a variadic one."""
    for index, item in enumerate(items):
        if index < len(parameters) or (parameters and parameters[-1].option == "variadic"):
            yield parameters[min(index, len(parameters) - 1)], item
