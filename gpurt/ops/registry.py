"""The registry of operators. Each is a function: inputs are positional, and attributes are keywords."""

import inspect
import re
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, get_args, get_origin

from gpurt import errors
from gpurt.graph.functions import INTERNAL_PREFIX

MICROSOFT = "com.microsoft"

# The one keyword that is not an attribute: it gets a bool for each output that the node lists.
USED_OUTPUTS = "used_outputs"

# These attributes are 0 or 1. Runtimes disagree on whether another value means yes, so it is refused.
_FLAGS = re.compile(
    "allowzero|ceil_mode|channels_last|count_include_pad|exclusive|interleaved|inverse|is_causal|keepdims|"
    "largest|noop_with_empty_axes|onesided|periodic|reverse|select_last_index|sorted"
)

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    """One registration of an ONNX operator: the function that traces it from opset `since` on."""

    domain: str
    name: str
    since: int
    function: Callable[..., Any]
    inputs: tuple[inspect.Parameter, ...]
    keywords: dict[str, inspect.Parameter]
    host_only: bool
    allows_unknown_attributes: bool

    def ignores(self, attribute: str) -> bool:
        """Whether an attribute is unknown to the operator, but its schema lets a node have it."""
        is_known = attribute in self.keywords and attribute != USED_OUTPUTS
        return not is_known and (self.allows_unknown_attributes or attribute.startswith(INTERNAL_PREFIX))

    def check(self, present_inputs: Sequence[bool], attributes: Mapping[str, object]) -> None:
        """Raises `InvalidGraph` unless a node's inputs and attributes fit the function's signature."""
        for name, value in attributes.items():
            if name not in self.keywords or name == USED_OUTPUTS:
                raise errors.InvalidGraph(f"{self.name} has no attribute {name!r} in this opset")
            if not _matches_annotation(value, self.keywords[name].annotation):
                raise errors.InvalidGraph(f"the attribute {name!r} must be of another type than {value!r}")
            if _FLAGS.fullmatch(name) and value not in (0, 1):
                raise errors.InvalidGraph(f"the attribute {name!r} must be 0 or 1, not {value}")
        for name, keyword in self.keywords.items():
            if keyword.default is keyword.empty and name not in attributes and name != USED_OUTPUTS:
                raise errors.InvalidGraph(f"the attribute {name!r} is required")
        is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in self.inputs)
        if is_variadic and not all(present_inputs[len(self.inputs) - 1 :]):
            raise errors.InvalidGraph("an input has no name")
        if len(present_inputs) > len(self.inputs) and not is_variadic:
            raise errors.InvalidGraph(
                f"{self.name} takes {len(self.inputs)} inputs, not {len(present_inputs)}"
            )
        for index, parameter in enumerate(self.inputs):
            is_tail = index > 0 and parameter.kind is parameter.VAR_POSITIONAL
            is_required = parameter.default is parameter.empty and not is_tail
            if is_required and not any(present_inputs[index : index + 1]):
                raise errors.InvalidGraph(f"input {index} ({parameter.name}) is required")


def _matches_annotation(value: object, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is types.UnionType:
        return any(_matches_annotation(value, argument) for argument in arguments)
    if origin is Sequence:
        return isinstance(value, tuple) and all(_matches_annotation(item, arguments[0]) for item in value)
    return isinstance(value, origin or annotation)


_OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(
    name: str,
    *,
    since: int = 1,
    domain: str = "",
    host_only: bool = False,
    allows_unknown_attributes: bool = False,
) -> Callable[[Function], Function]:
    """Registers a function as the operator from opset `since` until its next registration.

    Only the CPU provider takes one that is `host_only`.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        inputs = tuple(p for p in parameters if p.kind is not p.KEYWORD_ONLY)
        keywords = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        _OPERATORS.setdefault((domain, name), []).append(
            Operator(domain, name, since, function, inputs, keywords, host_only, allows_unknown_attributes)
        )
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    """Returns the operator's newest registration at or below `opset`, or None."""
    usable = [version for version in _OPERATORS.get((domain, name), ()) if version.since <= opset]
    return max(usable, key=lambda version: version.since, default=None)


def versions(domain: str, name: str) -> list[Operator]:
    """Returns the operator's registrations, oldest first."""
    return sorted(_OPERATORS.get((domain, name), ()), key=lambda version: version.since)


def names() -> list[tuple[str, str]]:
    """Returns the domain and name of every registered operator."""
    return sorted(_OPERATORS)
