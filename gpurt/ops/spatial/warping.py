"""GridSample, AffineGrid and DeformConv, which read an image at positions that are computed at run time."""

from collections.abc import Sequence

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32
from gpurt.ops.registry import operator
from gpurt.ops.spatial.convolutions import checked_kernel
from gpurt.ops.spatial.windows import WindowSpec, spatial_shape
from gpurt.prims import Tensor, interpolation
from gpurt.prims.grid_sample import sample_bilinearly
from gpurt.prims.interpolation import Taps

_GRID_MODES = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}
_PADDING_MODES = ("zeros", "border", "reflection")
_CUBIC_SLOPE = -0.75


def _apply_padding_mode(at: Tensor, length: Dim, padding_mode: str, align_corners: int) -> Tensor:
    """Clamps or reflects coordinates or indices into the image. Padding with zeros leaves them unchanged."""
    if padding_mode == "reflection" and length > 1:
        # The mirrors are at the centres of the outer pixels, or at their outer edges.
        margin = 0 if align_corners else 1
        period = 2 * (length - 1 + margin)
        phase = p.elementwise("modulo", at, period)
        at = p.minimum(phase, -phase + (period - margin))
    return at if padding_mode == "zeros" else p.clip(at, 0, length - 1)


def _grid_taps(unit: Tensor, length: Dim, mode: str, padding_mode: str, align_corners: int) -> Taps:
    """Returns GridSample's taps along one axis, for coordinates `unit` that run from -1 to 1."""
    at = (unit + 1) / 2 * (length - 1) if align_corners else ((unit + 1) * length - 1) / 2
    if mode == "cubic":
        indices, distances = interpolation.nearest_indices(at, 2)
        weights = interpolation.cubic_weights(distances, _CUBIC_SLOPE)
        return Taps(_apply_padding_mode(indices, length, padding_mode, align_corners), weights)
    at = _apply_padding_mode(at, length, padding_mode, align_corners)
    if mode == "linear":
        return interpolation.linear_taps(at)
    return Taps(p.unsqueeze(interpolation.to_index(p.elementwise("round", at)), 0))


def _sample_bilinearly(x: Tensor, grid: Tensor, align_corners: bool, clamps: bool) -> Tensor:
    """The usual GridSample, which has a primitive that needs no tables of taps."""
    images, rows, columns, _ = grid.shape
    pixels = p.permute(p.unsqueeze(x, 1), (0, 1, 3, 4, 2))
    points = p.reshape(grid, (images, 1, rows * columns, 1, 2))
    y = sample_bilinearly(pixels, points, None, align_corners=align_corners, clamps=clamps, dtype=x.dtype)
    return p.reshape(p.permute(y, (0, 2, 3, 1)), (*x.shape[:2], rows, columns))


@operator("GridSample", since=16)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    p.expect(mode in _GRID_MODES, f"mode must be nearest, linear or cubic, not {mode!r}")
    p.expect(
        padding_mode in _PADDING_MODES,
        f"padding_mode must be zeros, border or reflection, not {padding_mode!r}",
    )
    plane = spatial_shape(x)
    if x.dtype not in dtypes.ARITHMETIC:
        raise errors.NotImplemented(f"gpurt cannot sample {dtypes.type_name(x.dtype)}")
    p.expect_type("the grid", grid, dtypes.FLOATS)
    p.expect_rank("the grid", grid, x.rank)
    p.expect_shape("the grid", grid, (x.shape[0], *grid.shape[1:-1], len(plane)))
    mode = _GRID_MODES[mode]
    units = p.cast(grid, x.dtype) if x.dtype == dtypes.FLOAT64 else p.widen(grid)
    if (mode, len(plane), dtypes.widened(x.dtype)) == ("linear", 2, FLOAT32) and padding_mode != "reflection":
        return _sample_bilinearly(x, p.cast(units, FLOAT32), bool(align_corners), padding_mode == "border")
    axes = [
        _grid_taps(p.select(units, -1, len(plane) - 1 - axis), length, mode, padding_mode, align_corners)
        for axis, length in enumerate(plane)
    ]
    is_exact = x.dtype in dtypes.FLOATS or (mode == "nearest" and x.dtype in dtypes.INTEGERS)
    pixels = p.reshape(x if is_exact else p.cast(x, dtypes.FLOAT64), (*x.shape[:2], dims.product(plane), 1))
    y = interpolation.weighted_gather(pixels, interpolation.combine_taps(axes, plane), pixels.dtype)
    return p.reshape(p.cast(y, x.dtype), (*x.shape[:2], *grid.shape[1:-1]))


@operator("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    p.expect_type("theta", theta, dtypes.FLOATS)
    p.expect_type("size", size, dtypes.INDICES)
    p.expect_shape("size", size, (4,), (5,))
    images, _, *plane = p.known_dims(size)
    p.expect(all(length >= 0 for length in plane), f"the size of the image is {dims.show(plane)}")
    rank = len(plane)
    p.expect_shape("theta", theta, (images, rank, rank + 1))
    matrices = p.reshape(p.widen(theta), (images, *[1] * rank, rank, rank + 1))
    grid = p.select(matrices, -1, rank)
    for axis, length in enumerate(plane):
        at = p.cast(p.iota(length, 1 + axis, rank + 2), grid.dtype)
        unit = 2 * at / max(length - 1, 1) - 1 if align_corners else (2 * at + 1) / length - 1
        grid = grid + unit * p.select(matrices, -1, rank - 1 - axis)
    return p.cast(grid, theta.dtype)


@operator("DeformConv", since=19)
def deform_conv(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Deformable convolution: an im2col that samples at offset positions, and then a matmul."""
    p.expect_type("the input", x, dtypes.FLOATS)
    dtype = p.common_type(each for each in (x, weights, offsets, bias, mask) if each is not None)
    kernel = checked_kernel(x, weights, bias, kernel_shape, group, transposed=False)
    (images, channels, *plane), rank, taps = x.shape, len(kernel), dims.product(kernel)
    window = WindowSpec.checked(rank, kernel, strides, dilations, pads).window_over(tuple(plane))
    p.expect(offset_group >= 1 and channels % offset_group == 0, "offset_group must divide the channels")
    p.expect_shape("the offset", offsets, (images, offset_group * taps * rank, *window.sizes))
    batch = images * offset_group
    shifts = p.reshape(p.widen(offsets), (batch, *kernel, rank, *window.sizes))
    axes = []
    for axis in range(rank):
        tap = p.iota(kernel[axis], 1 + axis, 1 + 2 * rank) * window.dilations[axis]
        start = p.iota(window.sizes[axis], 1 + rank + axis, 1 + 2 * rank) * window.strides[axis]
        moved = interpolation.linear_taps(p.select(shifts, 1 + rank, axis))
        axes.append(Taps(moved.indices + (start + tap - window.pads[axis]), moved.weights))
    indices, tap_weights = interpolation.combine_taps(axes, plane)
    if mask is not None and tap_weights is not None:
        p.expect_shape("the mask", mask, (images, offset_group * taps, *window.sizes))
        tap_weights = tap_weights * p.reshape(p.widen(mask), tap_weights.shape[1:])
    pixels = p.reshape(x, (batch, channels // offset_group, dims.product(plane), 1))
    k, outputs = channels // group * taps, weights.shape[0]
    columns = interpolation.weighted_gather(pixels, Taps(indices, tap_weights), dtypes.widened(dtype))
    columns = p.reshape(columns, (images, group, k, dims.product(window.sizes)))
    y = p.matmul(p.reshape(p.widen(weights), (group, outputs // group, k)), columns)
    y = p.reshape(y, (images, outputs, *window.sizes))
    return p.cast(y if bias is None else y + p.reshape(p.widen(bias), (outputs, *[1] * rank)), dtype)
