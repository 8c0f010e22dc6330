"""Weighted gathers and interpolation taps, on which Resize, GridSample and ROI pooling are built."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpurt import dims, dtypes
from gpurt.dims import Dim, Shape
from gpurt.dtypes import INT64, DType, NDArray
from gpurt.prims.checks import broadcast_shapes, expect_type
from gpurt.prims.generic import iota
from gpurt.prims.pointwise import cast, clip, elementwise, equal, where
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor
from gpurt.prims.views import broadcast, reshape

_BLOCK_ELEMENTS = 1 << 16
_FARTHEST = 2.0**48  # outside every tensor, and far inside int64


def shape_around_axis(shape: Shape, axis: int, batch: Dim) -> Shape:
    """Collapses `shape` to [batch, outer, length of `axis`, inner]. A batch of 1 takes no axis of `shape`."""
    outer = shape[0 if dims.same(batch, 1) else 1 : axis]
    return batch, dims.product(outer), shape[axis], dims.product(shape[axis + 1 :])


def _weighted_gather_reference(
    x: NDArray, indices: NDArray, weights: NDArray | None, *, op: str, dtype: DType, axis: int
) -> NDArray:
    shape = (*x.shape[:axis], indices.shape[2], *x.shape[axis + 1 :])
    x = x.reshape(shape_around_axis(x.shape, axis, indices.shape[1]))
    (batch, outer, length, inner), count = x.shape, indices.shape[2]
    wide = dtypes.widened(x.dtype)
    combine, start = (np.add, 0) if op == "sum" else (np.maximum, -np.inf)
    result = np.full((batch, outer, count, inner), start, wide)
    is_outside = (indices < 0) | (indices >= length)
    step = max(_BLOCK_ELEMENTS // max(outer * count * inner, 1), 1)
    for item in range(batch if length else 0):
        source = np.ascontiguousarray(x[item], wide)
        for first in range(0, len(indices), step):
            taps = slice(first, first + step)
            terms = np.take(source, indices[taps, item], 1, mode="clip")
            if weights is not None:
                terms *= weights[taps, item, :, None]
            terms[:, is_outside[taps, item]] = start
            combine(
                result[item], terms[:, 0] if step == 1 else combine.reduce(terms, 1, wide), out=result[item]
            )
    return result.astype(dtype, copy=False).reshape(shape)


WEIGHTED_GATHER = Primitive("weighted_gather", _weighted_gather_reference)


class Taps(NamedTuple):
    """The indices and weights of a weighted gather. The first axis runs over the taps of one result."""

    indices: Tensor  # int64; one outside the axis takes no part
    weights: Tensor | None = None


def weighted_gather(x: Tensor, taps: Taps, dtype: DType, op: str = "sum", axis: int = 2) -> Tensor:
    """Returns the sum or max of `weight * x[batch, ..., index, ...]` over the taps, rounded to `dtype`.

    The taps are [taps, batch, ...], and their last axes, flattened, replace the indexed `axis`. A batch of 1
    serves all of `x`.
    """
    expect_type("the input", x, dtypes.NUMBERS if op == "sum" else dtypes.FLOATS)
    shape = broadcast_shapes(*(each.shape for each in taps if each is not None))
    flat = (*shape[:2], dims.product(shape[2:]))
    weights = None if taps.weights is None else cast(taps.weights, dtypes.widened(x.dtype))
    tables = [
        None if each is None else reshape(broadcast(each, shape), flat) for each in (taps.indices, weights)
    ]
    result = (dtype, (*x.shape[:axis], flat[2], *x.shape[axis + 1 :]))
    return apply(WEIGHTED_GATHER, [x, *tables], result, op=op, dtype=dtype, axis=axis)


def combine_taps(axes: Sequence[Taps], lengths: Sequence[Dim]) -> Taps:
    """Returns every combination of the taps along several axes, as taps into those axes flattened."""
    flat, is_inside, weights = None, None, None
    for axis, (taps, length) in enumerate(zip(axes, lengths, strict=True)):

        def on_own_axis(table: Tensor, axis: int = axis) -> Tensor:
            leading = [table.shape[0] if other == axis else 1 for other in range(len(axes))]
            return reshape(table, (*leading, *table.shape[1:]))

        index = on_own_axis(taps.indices)
        fits = (index >= 0) & (index < length)
        flat = index if flat is None else flat * length + index
        is_inside = fits if is_inside is None else is_inside & fits
        if taps.weights is not None:
            weights = on_own_axis(taps.weights) if weights is None else weights * on_own_axis(taps.weights)
    assert flat is not None and is_inside is not None
    shape = (dims.product(flat.shape[: len(axes)]), *flat.shape[len(axes) :])
    weights = None if weights is None else reshape(broadcast(weights, flat.shape), shape)
    return Taps(reshape(where(is_inside, flat, -1), shape), weights)


def to_index(whole: Tensor) -> Tensor:
    """Casts whole floats to int64 indices. NaN and huge values land far outside any tensor."""
    return cast(where(equal(whole, whole), clip(whole, -_FARTHEST, _FARTHEST), -_FARTHEST), INT64)


def nearest_indices(coordinates: Tensor, radius: Dim) -> tuple[Tensor, Tensor]:
    """Returns the `2 * radius` indices nearest each coordinate, on a new first axis, and their distances."""
    below = elementwise("floor", coordinates)
    steps = iota(2 * radius, 0, coordinates.rank + 1) - (radius - 1)
    return to_index(below) + steps, abs(cast(steps, coordinates.dtype) - (coordinates - below))


def linear_weights(distances: Tensor) -> Tensor:
    return where(distances > 1, 0, 1 - distances)


def cubic_weights(distances: Tensor, slope: float) -> Tensor:
    """Returns bicubic interpolation weights: Keys's kernel, which has this slope at a distance of 1."""
    near = ((slope + 2) * distances - (slope + 3)) * distances * distances + 1
    far = slope * (distances - 1) * (distances - 2) * (distances - 2)
    return where(distances >= 2, 0, where(distances > 1, far, near))


def linear_taps(coordinates: Tensor) -> Taps:
    """Returns the two taps of linear interpolation at each coordinate."""
    indices, distances = nearest_indices(coordinates, 1)
    return Taps(indices, linear_weights(distances))
