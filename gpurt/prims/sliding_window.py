"""The geometry of a window that slides over the spatial axes of [images, channels, ...]."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from numpy.lib.stride_tricks import as_strided

from gpurt.dims import Dim
from gpurt.dtypes import NDArray
from gpurt.prims import buffers

Size = TypeVar("Size", bound=Dim, covariant=True)


@dataclass(frozen=True)
class SlidingWindow(Generic[Size]):
    """The geometry of a convolution or a pool. A primitive has these fields as its attributes.

    Along each axis, tap `t` of output `o` reads input `o * stride + t * dilation - pad`. A transposed
    convolution swaps input and output in that formula.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[Size, ...]  # before the first element; `sizes` settles those after the last
    sizes: tuple[Size, ...]  # of the output

    @property
    def rank(self) -> int:
        return len(self.kernel)

    def input_span(self, counts: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the input length that `counts` consecutive windows cover along each axis."""
        axes = zip(counts, self.kernel, self.strides, self.dilations, strict=True)
        return tuple((count - 1) * stride + (taps - 1) * step + 1 for count, taps, stride, step in axes)


def box_intersection(
    sizes: tuple[int, ...], starts: tuple[int, ...], lengths: tuple[int, ...]
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Intersects a box with an array's last axes. Returns the index into the array, and that into the box."""
    source, target = [], []
    for start, length, size in zip(starts, lengths, sizes, strict=True):
        first = max(start, 0)
        count = max(min(start + length, size) - first, 0)
        source.append(slice(first, first + count))
        target.append(slice(first - start, first - start + count))
    return (..., *source), (..., *target)


def extract_box(x: NDArray, starts: tuple[int, ...], lengths: tuple[int, ...], fill: float) -> NDArray:
    """Returns a box of the last axes, with `fill` wherever it lies outside `x`. A box inside is a view."""
    leading = x.ndim - len(starts)
    source, target = box_intersection(x.shape[leading:], starts, lengths)
    inside: NDArray = x[source]
    if inside.shape[leading:] == lengths:
        return inside
    box = buffers.empty((*x.shape[:leading], *lengths), x.dtype)
    box[...] = fill
    box[target] = inside
    return box


def pad_for_windows(x: NDArray, window: SlidingWindow[int], fill: float) -> NDArray:
    """Pads or crops `x` to exactly the region that the windows cover."""
    return extract_box(x, tuple(-pad for pad in window.pads), window.input_span(window.sizes), fill)


def window_view(x: NDArray, window: SlidingWindow[int], counts: tuple[int, ...]) -> NDArray:
    """Returns a strided view of `x` as [..., *kernel, *counts]. Its last axes must be long enough."""
    leading = x.ndim - window.rank
    strides = [
        stride * step
        for steps in (window.dilations, window.strides)
        for stride, step in zip(x.strides[leading:], steps, strict=True)
    ]
    # Types from ml_dtypes do not survive `as_strided`.
    raw = x.view(f"u{x.itemsize}")
    view = as_strided(raw, (*x.shape[:leading], *window.kernel, *counts), (*x.strides[:leading], *strides))
    return view.view(x.dtype)
