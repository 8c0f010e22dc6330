"""Pooling over regions of interest.

Every bin of every region gets as many taps as the largest needs, and the extra ones point outside the image.
Indices and weights are [taps, regions, rows, columns].
"""

from collections.abc import Sequence

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import DType
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor, interpolation
from gpurt.prims.interpolation import Taps


def _check_roi_inputs(x: Tensor, regions: Tensor, fields: int, bins: Sequence[Dim]) -> None:
    p.expect_type("the input", x, dtypes.FLOATS)
    p.expect_type("rois", regions, x.dtype)
    p.expect_rank("the input", x, 4)
    p.expect_rank("rois", regions, 2)
    p.expect_shape("rois", regions, (regions.shape[0], fields))
    p.expect(
        len(bins) == 2 and min(bins) >= 1, f"the result needs a height and a width, not {dims.show(bins)}"
    )


def _roi_column(regions: Tensor, index: int) -> Tensor:
    return p.reshape(p.widen(p.narrow(regions, 1, index, 1)), (regions.shape[0], 1, 1))


def _read_max_count(counts: Tensor) -> Dim:
    """Reads the largest count on the host, and returns it, or 1 if that is more."""
    return max(p.known_dims(p.reduce("max", counts, range(counts.rank)))[0], 1)


def _pool_regions(x: Tensor, images: Tensor, axes: Sequence[Taps], op: str, dtype: DType) -> Tensor:
    """Sums or takes the max of the taps along both image axes, as [regions, channels, rows, columns]."""
    images = p.require(images, (images >= 0) & (images < x.shape[0]), "a region's image is not in the batch")
    taps = interpolation.combine_taps([Taps(p.unsqueeze(images, 0)), *axes], (x.shape[0], *x.shape[2:]))
    one_batch = Taps(*(None if table is None else p.unsqueeze(table, 1) for table in taps))  # type: ignore[arg-type]
    pixels = p.reshape(p.swap_axes(x, 0, 1), (1, x.shape[1], x.shape[0] * x.shape[2] * x.shape[3], 1))
    y = interpolation.weighted_gather(pixels, one_batch, dtype, op)
    return p.swap_axes(p.reshape(y, (x.shape[1], *taps.indices.shape[1:])), 0, 1)


def _aligned_taps(
    start: Tensor, extent: Tensor, bins: Tensor, length: Dim, ratio: int
) -> tuple[Taps, Tensor]:
    """Returns, along one axis, RoiAlign's bilinear taps for each bin, and the number of samples in a bin."""
    size = extent / bins.size
    counts = p.full(size.shape, ratio, size.dtype) if ratio else p.maximum(p.elementwise("ceil", size), 0)
    most = ratio or _read_max_count(interpolation.to_index(counts))
    samples = p.cast(p.iota(most, 0, 4), size.dtype)
    at = start + p.cast(bins, size.dtype) * size + (samples + 0.5) * size / counts
    indices, distances = interpolation.nearest_indices(p.clip(at, 0, length - 1), 1)
    # A sample beyond the image still counts, as a zero.
    weights = p.where((at >= -1) & (at <= length), interpolation.linear_weights(distances), 0)
    indices = p.where(samples < counts, p.clip(indices, 0, length - 1), -1)
    shape = (2 * most, *at.shape[1:])
    return Taps(p.reshape(indices, shape), p.reshape(weights, shape)), counts


@operator("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    regions: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    transform, bins = coordinate_transformation_mode, (output_height, output_width)
    _check_roi_inputs(x, regions, 4, bins)
    p.expect_type("batch_indices", batch_indices, dtypes.INT64)
    p.expect_shape("batch_indices", batch_indices, regions.shape[:1])
    p.expect(mode in ("avg", "max"), f"mode must be avg or max, not {mode!r}")
    p.expect(transform in ("half_pixel", "output_half_pixel"), f"{transform!r} is not a transformation mode")
    p.expect(sampling_ratio >= 0, f"sampling_ratio must be at least 0, not {sampling_ratio}")
    axes, counts = [], []
    for axis, count in enumerate(bins):
        start, end = (_roi_column(regions, index - axis) * spatial_scale for index in (1, 3))
        start, extent = (
            (start - 0.5, end - start) if transform == "half_pixel" else (start, p.maximum(end - start, 1))
        )
        taps, samples = _aligned_taps(
            start, extent, p.iota(count, 1 + axis, 3), x.shape[2 + axis], sampling_ratio
        )
        axes.append(taps)
        counts.append(samples)
    images = p.reshape(batch_indices, (regions.shape[0], 1, 1))
    samples = p.unsqueeze(counts[0] * counts[1], 1)
    y = _pool_regions(x, images, axes, "sum" if mode == "avg" else "max", samples.dtype)
    return p.cast(p.where(samples > 0, y / samples if mode == "avg" else y, 0), x.dtype)


@operator("RoiAlign", since=10)
def roi_align_without_shift(
    x: Tensor,
    regions: Tensor,
    batch_indices: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    return roi_align(
        x,
        regions,
        batch_indices,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


def _round_half_away(x: Tensor) -> Tensor:
    return p.elementwise("sign", x) * p.elementwise("floor", abs(x) + 0.5)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, regions: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    _check_roi_inputs(x, regions, 5, pooled_shape)
    axes, counts = [], []
    for axis, (bins, length) in enumerate(zip(pooled_shape, x.shape[2:], strict=True)):
        start, end = (
            _round_half_away(_roi_column(regions, index - axis) * spatial_scale) for index in (2, 4)
        )
        size, index = p.maximum(end - start + 1, 1) / bins, p.cast(p.iota(bins, 1 + axis, 3), start.dtype)
        first, stop = (
            p.clip(interpolation.to_index(start + p.elementwise(rounding, edge * size)), 0, length)
            for rounding, edge in (("floor", index), ("ceil", index + 1))
        )
        pixels = first + p.iota(_read_max_count(stop - first), 0, 4)
        axes.append(Taps(p.where(pixels < stop, pixels, -1)))
        counts.append(stop - first)
    y = _pool_regions(x, interpolation.to_index(_roi_column(regions, 0)), axes, "max", x.dtype)
    return p.where(p.unsqueeze((counts[0] > 0) & (counts[1] > 0), 1), y, 0)


@operator("CropAndResize", domain=MICROSOFT)
def crop_and_resize(
    x: Tensor,
    regions: Tensor,
    batch_indices: Tensor,
    crop_size: Tensor,
    *,
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Tensor:
    """Samples a corner-aligned grid in each region [y1, x1, y2, x2], given in fractions of the image."""
    p.expect_one_of("mode", mode, ("bilinear", "nearest"))
    p.expect_shape("crop_size", crop_size, (2,))
    bins = p.known_dims(crop_size)
    _check_roi_inputs(x, regions, 4, bins)
    p.expect_type("batch_indices", batch_indices, dtypes.INT32)
    p.expect_shape("batch_indices", batch_indices, regions.shape[:1])
    axes, is_inside = [], p.literal(True)
    for axis, (count, length) in enumerate(zip(bins, x.shape[2:], strict=True)):
        start, end = _roi_column(regions, axis), _roi_column(regions, axis + 2)
        at = _corner_aligned_samples(start, end, p.iota(count, 1 + axis, 3), length - 1)
        is_inside = is_inside & (at >= 0) & (at <= length - 1)
        if mode == "bilinear":
            axes.append(interpolation.linear_taps(at))
        else:
            axes.append(Taps(p.unsqueeze(interpolation.to_index(_round_half_away(at)), 0)))
    images = p.reshape(p.cast(batch_indices, dtypes.INT64), (regions.shape[0], 1, 1))
    y = _pool_regions(x, images, axes, "sum", x.dtype)
    return p.where(p.unsqueeze(is_inside, 1), y, extrapolation_value)


def _corner_aligned_samples(start: Tensor, end: Tensor, steps: Tensor, last_pixel: Dim) -> Tensor:
    """Returns pixel coordinates spread evenly from `start` to `end`. A lone one is in the middle."""
    if steps.size == 1:
        return (start + end) * 0.5 * last_pixel
    spread = start * last_pixel + p.cast(steps, start.dtype) * ((end - start) * last_pixel / (steps.size - 1))
    return p.where(steps < steps.size - 1, spread, end * last_pixel)  # rounding must not leave the image
