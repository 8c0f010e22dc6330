"""Argument checks for primitives and operators. Each raises `InvalidArgument`."""

from collections.abc import Collection, Iterable, Sequence

from gpurt import dims, dtypes
from gpurt.dims import Dim, Shape
from gpurt.dtypes import DType
from gpurt.errors import InvalidArgument
from gpurt.prims.tensor import Tensor


def expect(condition: object, message: str) -> None:
    """Raises `InvalidArgument` with `message` unless `condition` is true."""
    if not condition:
        raise InvalidArgument(message)


def expect_one_of(name: str, value: str, choices: Collection[str]) -> None:
    expect(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")


def expect_type(name: str, tensor: Tensor, *allowed: DType | Collection[DType]) -> None:
    types = [dtype for item in allowed for dtype in (item if isinstance(item, Collection) else [item])]
    if tensor.dtype not in types:
        wanted = " or ".join(sorted(map(dtypes.type_name, types)))
        raise InvalidArgument(f"{name} is {dtypes.type_name(tensor.dtype)}, but must be {wanted}")


def expect_rank(name: str, tensor: Tensor, *ranks: int) -> None:
    if tensor.rank not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise InvalidArgument(f"{name} has shape {dims.show(tensor.shape)}, but must have rank {wanted}")


def expect_shape(name: str, tensor: Tensor, *shapes: Sequence[Dim]) -> None:
    if not any(tensor.rank == len(shape) and tensor.shape == tuple(shape) for shape in shapes):
        wanted = " or ".join(map(dims.show, shapes))
        raise InvalidArgument(f"{name} has shape {dims.show(tensor.shape)}, but must have shape {wanted}")


def common_type(tensors: Iterable[Tensor]) -> DType:
    """Returns the dtype that all the tensors share, and raises if they differ."""
    types = list(dict.fromkeys(tensor.dtype for tensor in tensors))
    if len(types) != 1:
        raise InvalidArgument(
            f"operands must have one type, not {' and '.join(map(dtypes.type_name, types))}"
        )
    return types[0]


def normal_axis(axis: int, rank: int) -> int:
    """Checks an axis, which may be negative, and returns it in the range 0 to `rank` - 1."""
    expect(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Applies `normal_axis` to each axis, and raises if one repeats."""
    normal = tuple(normal_axis(axis, rank) for axis in axes)
    expect(len(set(normal)) == len(normal), f"axes {list(normal)} repeat")
    return normal


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if dims.same(dim, result[axis]) or dim == 1:
                continue
            if result[axis] == 1:
                result[axis] = dim
            elif result[axis] != dim:
                raise InvalidArgument(f"shapes {' and '.join(map(dims.show, shapes))} do not broadcast")
    return tuple(result)
