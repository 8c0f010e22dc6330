"""Resize, and Upsample before it. Both work one axis at a time."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.registry import operator
from gpurt.ops.resizing.axis import CROP, MODES, ROUNDINGS, TRANSFORMS, AxisResize, Resampling
from gpurt.prims import Tensor
from gpurt.prims.size_formulas import derived_numbers

_POLICIES = ("stretch", "not_larger", "not_smaller")
_LARGEST_DENOMINATOR = 4096
_LARGEST_TERM = 2**36  # of a symbolic ratio, which holds any float32 scale from 1/4096 up


@functools.lru_cache(1024)
def _as_ratio(scale: float) -> tuple[int, int]:
    """Returns the simple fraction, such as 7 / 10, that a float32 stands for, or 0 / 0 if out of range."""
    if not 0 < scale < 2**31:
        return 0, 0
    simple = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
    return (simple if np.float32(simple) == np.float32(scale) else Fraction(scale)).as_integer_ratio()


def _numerator(scale: float) -> int:
    return _as_ratio(float(scale))[0]


def _denominator(scale: float) -> int:
    return _as_ratio(float(scale))[1]


def _checked_ratio(scale: float) -> tuple[int, int]:
    p.expect(_numerator(scale) > 0, f"a scale must be above 0 and below 2^31, not {scale}")
    return _as_ratio(scale)


def _scales_as_ratios(scales: Tensor) -> Sequence[tuple[Dim, Dim]]:
    """Returns each scale as (numerator, denominator). Scales computed from the shape stay symbolic."""
    p.expect_type("scales", scales, dtypes.FLOATS)
    new, old = (derived_numbers(scales, part, (1, _LARGEST_TERM)) for part in (_numerator, _denominator))
    if new and old and all(0 < dims.traced_value(term) <= _LARGEST_TERM for term in new + old):
        return list(zip(new, old, strict=True))
    return [_checked_ratio(float(scale)) for scale in p.known_value(scales).flat]


def _axes_from_scales(x: Tensor, axes: Sequence[int], ratios: Sequence[tuple[Dim, Dim]]) -> list[AxisResize]:
    p.expect(len(ratios) == len(axes), f"{len(axes)} axes need as many scales, not {len(ratios)}")
    return [
        AxisResize(axis, _scaled_size(x.shape[axis], new, old), new, old)
        for axis, (new, old) in zip(axes, ratios, strict=True)
    ]


def _scaled_size(length: Dim, new: Dim, old: Dim) -> Dim:
    """Returns `length * new / old`, rounded through float32 as in onnxruntime: 28 by 31 / 28 is 30."""
    if isinstance(new, int) and isinstance(old, int) and _LARGEST_DENOMINATOR % old == 0:  # so it is exact
        return length * new // old
    scale = p.cast(p.scalar(new, dtypes.FLOAT64) / p.scalar(old, dtypes.FLOAT64), dtypes.FLOAT32)
    (size,) = p.known_dims(p.cast(p.scalar(length, dtypes.FLOAT32) * scale, dtypes.INT64))
    return size


def _axes_from_sizes(x: Tensor, axes: Sequence[int], sizes: Sequence[Dim], policy: str) -> list[AxisResize]:
    """Returns how each axis is resized to `sizes`, under a `keep_aspect_ratio_policy`."""
    p.expect(len(sizes) == len(axes), f"{len(axes)} axes need as many sizes, not {len(sizes)}")
    stretches = [AxisResize(axis, size, size, x.shape[axis]) for axis, size in zip(axes, sizes, strict=True)]
    fits = all(each.size >= 0 and (each.old > 0 or each.size == 0) for each in stretches)
    p.expect(fits, f"cannot resize {dims.show(x.shape)} to the sizes {dims.show(sizes)}")
    scaled = [each for each in stretches if each.old > 0]
    if policy == "stretch" or not scaled:
        return stretches
    chosen = scaled[0]
    for each in scaled[1:]:
        if (each.new * chosen.old < chosen.new * each.old) == (policy == "not_larger"):
            chosen = each
    new, old = chosen.new, chosen.old
    return [AxisResize(axis, (2 * x.shape[axis] * new + old) // (2 * old), new, old) for axis in axes]


def _with_crop_regions(stretches: Sequence[AxisResize], roi: Tensor | None) -> list[AxisResize]:
    count = len(stretches)
    roi = p.literal([0.0] * count + [1.0] * count) if roi is None or roi.size == 0 else roi
    p.expect_shape("roi", roi, (2 * count,))
    known = None if roi.constant is None else p.known_value(roi).tolist()
    return [
        each
        if known and known[index::count] == [0, 1] and dims.same(each.new, each.old)
        else replace(each, region=(p.narrow(roi, 0, index, 1), p.narrow(roi, 0, count + index, 1)))
        for index, each in enumerate(stretches)
    ]


def _resize_order(stretch: AxisResize) -> tuple[int, int]:
    """The sort key that shrinks axes before others grow, so the last axis, the slowest, has least to do."""
    return (1, -stretch.axis) if stretch.new > stretch.old else (0, stretch.axis)


def _resize(x: Tensor, steps: Sequence[tuple[Resampling, AxisResize]], mode: str) -> Tensor:
    """Resizes `x` one axis at a time, and rounds to its dtype only at the end."""
    p.expect_one_of("mode", mode, MODES)
    shape = list(x.shape)
    for _, stretch in steps:
        shape[stretch.axis] = stretch.size
    if dims.product(shape) == 0:
        return p.broadcast(p.literal("" if x.dtype == dtypes.STRING else 0, x.dtype), shape)
    steps = [(resampling, stretch) for resampling, stretch in steps if not resampling.is_identity(x, stretch)]
    steps.sort(key=lambda step: _resize_order(step[1]))
    is_rounded = bool(steps) and mode != "nearest" and x.dtype in dtypes.INTEGERS
    y = p.cast(x, dtypes.FLOAT32 if x.dtype.itemsize == 1 else dtypes.FLOAT64) if is_rounded else x
    last = y.dtype
    for index, (resampling, stretch) in enumerate(steps, 1):
        y = resampling.resize(y, stretch, last if index == len(steps) else dtypes.widened(last))
    return _to_integers(y, x.dtype) if is_rounded else y


def _to_integers(x: Tensor, dtype: dtypes.DType) -> Tensor:
    """Rounds to an integer dtype, with saturation, since cubic weights overshoot."""
    lowest, highest = dtypes.limits(dtype)
    highest = highest if float(highest) == highest else math.nextafter(highest, 0)
    return p.cast(p.clip(p.elementwise("round", x), lowest, highest), dtype)


def _upsample(x: Tensor, ratios: Sequence[tuple[Dim, Dim]], mode: str) -> Tensor:
    steps = [
        (Resampling(mode, "asymmetric", "ceil" if stretch.new < stretch.old else "floor"), stretch)
        for stretch in _axes_from_scales(x, range(x.rank), ratios)
    ]
    return _resize(x, steps, mode)


@operator("Upsample", since=7)
def upsample_by_attribute(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return _upsample(x, list(map(_checked_ratio, scales)), mode)


@operator("Upsample", since=9)
@operator("Resize", since=10)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    return _upsample(x, _scales_as_ratios(scales), mode)


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform = coordinate_transformation_mode
    p.expect_one_of("coordinate_transformation_mode", transform, TRANSFORMS)
    if mode == "nearest":
        p.expect_one_of("nearest_mode", nearest_mode, ROUNDINGS)
    p.expect_one_of("keep_aspect_ratio_policy", keep_aspect_ratio_policy, _POLICIES)
    axes = p.normal_axes(axes or range(x.rank), x.rank)
    scales, sizes = (None if given is None or given.size == 0 else given for given in (scales, sizes))
    p.expect((scales is None) != (sizes is None), "exactly one of scales and sizes must be given")
    if scales is not None:
        stretches = _axes_from_scales(x, axes, _scales_as_ratios(scales))
    else:
        assert sizes is not None
        p.expect_type("sizes", sizes, dtypes.INDICES)
        stretches = _axes_from_sizes(x, axes, p.known_dims(sizes), keep_aspect_ratio_policy)
    if transform == CROP:
        stretches = _with_crop_regions(stretches, roi)
    resampling = Resampling(
        mode, transform, nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside)
    )
    y = _resize(x, [(resampling, stretch) for stretch in stretches], mode)
    for stretch in stretches:
        if stretch.region is not None:
            length, trailing = x.shape[stretch.axis], [1] * (x.rank - 1 - stretch.axis)
            at = p.reshape(resampling.coordinates(length, stretch), (stretch.size, *trailing))
            y = p.where((at < 0) | (at > length - 1), p.cast(p.literal(extrapolation_value), y.dtype), y)
    return y
