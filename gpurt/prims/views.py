"""Views: reshape, permute, slice and broadcast, which change only how memory is indexed."""

from collections.abc import Sequence

from gpurt import dims
from gpurt.dims import Dim
from gpurt.errors import InvalidArgument
from gpurt.prims.checks import broadcast_shapes, expect, normal_axis
from gpurt.prims.core import BROADCAST, PERMUTE, RESHAPE, SLICE
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Tensor


def unreshaped(x: Tensor) -> Tensor:
    """Returns the tensor that `x` is a reshape of, or else `x`."""
    reshaping = x.made_by(RESHAPE)
    return x if reshaping is None else reshaping[0]


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = tuple(shape)
    if dims.same_shape(x.shape, shape):
        return x
    if dims.product(shape) != x.size:
        raise InvalidArgument(f"cannot reshape {dims.show(x.shape)} to {dims.show(shape)}")
    x = unreshaped(x)
    return x if dims.same_shape(x.shape, shape) else apply(RESHAPE, [x], (x.dtype, shape), shape=shape)


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis = normal_axis(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def unpermuted(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Returns the tensor that `x` is a permutation of, and the axes; or else `x` and the identity."""
    if permutation := x.made_by(PERMUTE):
        return permutation[0], permutation[1]["axes"]
    return x, tuple(range(x.rank))


def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Reorders the axes. Permutations compose, so a pair that cancels leaves no node."""
    expect(sorted(axes) == list(range(x.rank)), f"{list(axes)} is not a permutation of {x.rank} axes")
    x, inner = unpermuted(x)
    axes = tuple(inner[axis] for axis in axes)
    if axes == tuple(range(x.rank)):
        return x
    return apply(PERMUTE, [x], (x.dtype, tuple(x.shape[axis] for axis in axes)), axes=axes)


def swap_axes(x: Tensor, a: int = -2, b: int = -1) -> Tensor:
    axes = list(range(x.rank))
    axes[a], axes[b] = axes[b], axes[a]
    return permute(x, axes)


def narrow(x: Tensor, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
    """Returns a slice of `count` elements along `axis`, from `start`. The caller keeps it within bounds."""
    axis = normal_axis(axis, x.rank)
    if step == 1 and dims.same(count, x.shape[axis]):
        return x
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return apply(SLICE, [x], (x.dtype, shape), axis=axis, start=start, count=count, step=step)


def select(x: Tensor, axis: int, index: Dim) -> Tensor:
    """Returns the slice at `index` along `axis`, without that axis."""
    axis = normal_axis(axis, x.rank)
    return reshape(narrow(x, axis, index, 1), (*x.shape[:axis], *x.shape[axis + 1 :]))


def flip(x: Tensor, axis: int) -> Tensor:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def is_broadcast(operand: Tensor, result: Tensor) -> bool:
    """Whether an operand is repeated along some axis of an elementwise result."""
    padded = (*[1] * (result.rank - operand.rank), *operand.shape)
    return any(mine == 1 and whole != 1 for mine, whole in zip(padded, result.shape, strict=True))


def broadcast(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = tuple(shape)
    if dims.same_shape(x.shape, shape):
        return x
    if broadcast_shapes(x.shape, shape) != shape:
        raise InvalidArgument(f"cannot broadcast {dims.show(x.shape)} to {dims.show(shape)}")
    return apply(BROADCAST, [x], (x.dtype, shape), shape=shape)
