"""Operators that pad and crop."""

from collections.abc import Sequence

from gpurt import dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.registry import operator
from gpurt.prims import Tensor, padding


def _pad(x: Tensor, pads: Sequence[Dim], axes: Sequence[int], mode: str, value: Tensor | None) -> Tensor:
    p.expect_one_of("mode", mode, padding.MODES)
    p.expect(len(pads) == 2 * len(axes), f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    for axis, before, after in zip(p.normal_axes(axes, x.rank), pads, pads[len(axes) :], strict=False):
        x = padding.pad(x, axis, before, after, mode, value)
    return x


@operator("Pad", since=2)
def pad_by_attributes(
    x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return _pad(x, pads, range(x.rank), mode, p.literal(value, x.dtype))


@operator("Pad", since=11)
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    p.expect_type("the list of pads", pads, dtypes.INDICES)
    if value is not None:
        p.expect_type("the constant value", value, x.dtype)
        value = None if value.size == 0 else p.reshape(value, ())
    return _pad(x, p.known_dims(pads), range(x.rank) if axes is None else p.known_ints(axes), mode, value)


@operator("CenterCropPad", since=18)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    p.expect_type("the shape", shape, dtypes.INDICES)
    axes = p.normal_axes(range(x.rank) if axes is None else axes, x.rank)
    p.expect_shape("the shape", shape, (len(axes),))
    for axis, length in zip(axes, p.known_dims(shape), strict=True):
        growth = length - x.shape[axis]
        before = growth // 2 if growth >= 0 else -(-growth // 2)
        x = padding.pad(x, axis, before, growth - before)
    return x
