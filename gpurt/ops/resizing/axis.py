"""Resizes one axis.

Coordinates are float64, and each takes a single division of exact integers, so a tie is seen as one.
"""

from dataclasses import dataclass

from gpurt import dims
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT64, DType
from gpurt.prims import Tensor, interpolation

MODES = ("nearest", "linear", "cubic")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
CROP = "tf_crop_and_resize"
TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", CROP),
)


@dataclass(frozen=True)
class AxisResize:
    """The resizing of one axis to `size`. Its scale is `new / old`, and `size` may have been rounded."""

    axis: int
    size: Dim
    new: Dim
    old: Dim
    region: tuple[Tensor, Tensor] | None = None  # the ends of a crop, from 0 to 1


@dataclass(frozen=True)
class Resampling:
    """Resize's interpolation mode, coordinate transform and rounding, applied to one axis at a time."""

    mode: str
    transform: str
    rounding: str
    slope: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def is_identity(self, x: Tensor, stretch: AxisResize) -> bool:
        is_unscaled = stretch.new == stretch.old and stretch.size == x.shape[stretch.axis]
        return is_unscaled and stretch.region is None

    def coordinates(self, length: Dim, stretch: AxisResize, rank: int = 1) -> Tensor:
        """Returns the input coordinate of each output position, along the last of `rank` axes."""
        size, new, old = stretch.size, stretch.new, stretch.old
        at = p.cast(p.iota(size, -1, rank), FLOAT64)
        if stretch.region is not None:
            start, end = (p.cast(edge, FLOAT64) * (length - 1) for edge in stretch.region)
            return start + (end - start) * ((at + 0.5) if size == 1 else at / (size - 1))
        if size == 1 and self.transform in ("pytorch_half_pixel", "align_corners"):
            return at
        match self.transform:
            case "asymmetric" | "tf_crop_and_resize":
                return at * old / new
            case "align_corners":
                return at * (length - 1) / (size - 1)
            case "tf_half_pixel_for_nn":
                return (at + 0.5) * old / new
            case "half_pixel_symmetric":
                return ((2 * at + (1 - size)) * old + (length - 1) * new) / (2 * new)
        return ((2 * at + 1) * old - new) / (2 * new)

    def resize(self, x: Tensor, stretch: AxisResize, dtype: DType) -> Tensor:
        """Resizes one axis of `x`. An interpolated result is rounded to `dtype`."""
        axis, length = stretch.axis, x.shape[stretch.axis]
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if self._only_repeats(length, stretch):
            y = p.broadcast(p.unsqueeze(x, axis + 1), (*before, length, stretch.new, *after))
        elif self.mode == "nearest":
            nearest = interpolation.to_index(self._round(self.coordinates(length, stretch)))
            y = p.gather(x, p.clip(nearest, 0, length - 1), axis)
        else:
            y = interpolation.weighted_gather(x, self._taps(length, stretch), dtype, axis=axis)
        return p.reshape(y, (*before, stretch.size, *after))

    def _only_repeats(self, length: Dim, stretch: AxisResize) -> bool:
        """Whether each element is only repeated a whole number of times."""
        is_whole = dims.same(stretch.old, 1) and dims.same(stretch.size, length * stretch.new)
        is_centered = self.transform == "half_pixel" and self.rounding.startswith("round")
        is_floored = self.transform == "asymmetric" and self.rounding == "floor"
        return self.mode == "nearest" and is_whole and (is_centered or is_floored)

    def _round(self, coordinates: Tensor) -> Tensor:
        match self.rounding:
            case "round_prefer_floor":
                return p.elementwise("ceil", coordinates - 0.5)
            case "round_prefer_ceil":
                return p.elementwise("floor", coordinates + 0.5)
        return p.elementwise(self.rounding, coordinates)

    def _taps(self, length: Dim, stretch: AxisResize) -> interpolation.Taps:
        """Returns the input indices and weights of linear or cubic interpolation along the axis."""
        radius: Dim = 1 if self.mode == "linear" else 2
        is_widened = self.antialias and stretch.new < stretch.old
        if is_widened:
            radius = (radius * stretch.old + stretch.new - 1) // stretch.new
        indices, distances = interpolation.nearest_indices(self.coordinates(length, stretch, rank=2), radius)
        if is_widened:
            distances = distances * stretch.new / stretch.old
        if self.mode == "linear":
            weights = interpolation.linear_weights(distances)
        else:
            weights = interpolation.cubic_weights(distances, self.slope)
        if self.exclude_outside:
            weights = p.where((indices >= 0) & (indices < length), weights, 0)
        if self.exclude_outside or is_widened:
            weights = weights / p.reduce("sum", weights, [0])
        # A tap of no weight is left out, so that an infinity beside an exact hit gives no NaN.
        return interpolation.Taps(p.where(p.equal(weights, 0), -1, p.clip(indices, 0, length - 1)), weights)
