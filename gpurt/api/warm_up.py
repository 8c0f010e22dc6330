"""`InferenceSession.warm_up`: validates the size ranges, and passes them to the runtime."""

from collections.abc import Mapping, Sequence
from contextvars import copy_context
from numbers import Integral
from typing import Any

from gpurt import errors
from gpurt.api.containers import ContainerDeclaration
from gpurt.api.loaded_model import LoadedModel
from gpurt.api.metadata import TensorDeclaration
from gpurt.ep import HOST
from gpurt.graph import declared_shape
from gpurt.runtime.runner import GraphRunner
from gpurt.runtime.warm_up import DimName, InputSpec, ShapeRanges, WarmUpIncomplete

_MAX_SIZE = 2**31 - 1


def warm_up(
    model: LoadedModel, sizes: Mapping[DimName, Any], output_names: Sequence[str], threads: int
) -> None:
    """Plans, compiles and captures the model for every size in these ranges, without running it."""
    if not isinstance(threads, int) or threads < 1:
        raise errors.InvalidArgument(f"threads must be a positive integer, not {threads!r}")
    for name in output_names:
        if name not in model.output_index:
            raise errors.InvalidArgument(model.unknown_output_message(name))
    ranges = {name: _as_range(name, given) for name, given in sizes.items()}
    inputs = {each.value: _input_spec(each) for each in model.inputs.values()}
    names = dict.fromkeys(dim for each in inputs.values() for dim in each.shape if not isinstance(dim, int))
    if names.keys() != ranges.keys():
        raise errors.InvalidArgument(f"the model's open sizes are {list(names)}, not {list(ranges)}")
    program = model.executor.compute
    if not isinstance(program, GraphRunner):
        raise WarmUpIncomplete("it does not run on one built-in provider alone")
    targets = [HOST if each.name in output_names else None for each in model.outputs]
    copy_context().run(program.warm_up, ShapeRanges(inputs, ranges), targets, threads)


def _input_spec(declared: TensorDeclaration) -> InputSpec:
    """Returns an input's dtype and shape, with each unnamed dynamic size named (input, axis)."""
    shape = None if isinstance(declared, ContainerDeclaration) else declared_shape(declared.value)
    if shape is None or declared.dtype is None:
        raise WarmUpIncomplete(f"{declared.name!r} is not a tensor of a declared rank")
    names = ((declared.name, axis) if dim is None else dim for axis, dim in enumerate(shape))
    return InputSpec(declared.dtype, tuple(names))


def _as_range(name: DimName, given: Any) -> range:
    """Converts a size, a (lowest, highest) pair or a range to a validated range."""
    match given:
        case range():
            sizes = given
        case Integral():
            sizes = range(int(given), int(given) + 1)
        case [Integral() as low, Integral() as high]:
            sizes = range(int(low), int(high) + 1)
        case _:
            raise errors.InvalidArgument(
                f"{name!r} must be a size, (lowest, highest) or a range, not {given!r}"
            )
    if not (sizes and 0 <= sizes[0] <= sizes[-1] <= _MAX_SIZE):
        raise errors.InvalidArgument(f"{name!r} must rise within 0 to {_MAX_SIZE}, and {given!r} does not")
    return sizes
