"""Bilinear sampling of images, with the weighted sum over points that deformable attention takes of it.

    x        [batch, groups, height, width, channels]
    grid     float32 [batch, groups, queries, points, 2]: x and then y, from -1 to 1
    weights  float32 [batch, groups, queries, points], or absent if all are 1
    result   [batch, queries, groups, channels], summed over the points

A pixel outside the image is zero, unless `clamps` moves the point to the border. A point at NaN is outside.
"""

import math

import numpy as np

from gpurt.dtypes import DType, NDArray
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor

_MARGIN = 2  # of zeros, which holds both taps of a point outside the image
_FEWEST_CHANNELS_LAST = 8  # numpy's inner loops are too short along fewer
_BLOCK_ELEMENTS = 1 << 17
_FEWEST_VALUES_PER_COPY = 2048  # that an image's taps read; for fewer, its time is all numpy calls


def _axis_taps(unit: NDArray, length: int, align_corners: bool, clamps: bool) -> tuple[NDArray, NDArray]:
    """Returns each point's first tap along one axis of the padded image, and the weights of its two taps."""
    at = (unit + 1) / 2 * (length - 1) if align_corners else ((unit + 1) * length - 1) / 2
    at = np.minimum(np.fmax(np.clip(at, 0, length - 1) if clamps else at, -_MARGIN), length)
    below = np.floor(at)
    fraction = at - below
    return below.astype(np.intp) + _MARGIN, np.stack([1 - fraction, fraction])


def _sum_taps(image: NDArray, indices: NDArray, factors: NDArray, result: NDArray) -> None:
    """Sums the weighted pixels of a flat padded image over the taps, which are [taps, queries]."""
    taps, channels = len(indices), image.shape[1]
    step = max(_BLOCK_ELEMENTS // (taps * channels), 1)
    for first in range(0, len(result), step):
        block = slice(first, first + step)
        if channels >= _FEWEST_CHANNELS_LAST:
            pixels = image.take(indices[:, block].T, 0, mode="clip")
            result[block] = (np.ascontiguousarray(factors[:, block].T)[:, None] @ pixels)[:, 0]
        else:
            pixels = image.T.take(indices[:, block], 1, mode="clip")
            result[block] = np.einsum("ctq,tq->cq", pixels, factors[:, block]).T


def _sample_padded_copies(
    x: NDArray, grid: NDArray, weights: NDArray | None, result: NDArray, **edges: bool
) -> None:
    """Samples one image at a time from a padded copy, in which taps need no checks and are quick to read."""
    (batch, groups, height, width, channels), queries = x.shape, grid.shape[2]
    rows, pitch = height + 2 * _MARGIN, width + 2 * _MARGIN
    image = np.zeros((rows * pitch, channels), np.float32, "C" if channels >= _FEWEST_CHANNELS_LAST else "F")
    interior = image.reshape(rows, pitch, channels)[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    corners = np.array([0, 1, pitch, pitch + 1]).reshape(4, 1, 1)
    for item, group in np.ndindex(batch, groups):
        interior[...] = x[item, group]
        across, down = np.ascontiguousarray(grid[item, group].T)
        column, column_weights = _axis_taps(across, width, **edges)
        row, row_weights = _axis_taps(down, height, **edges)
        if weights is not None:
            row_weights *= weights[item, group].T
        indices, factors = row * pitch + column + corners, row_weights[:, None] * column_weights
        _sum_taps(image, indices.reshape(-1, queries), factors.reshape(-1, queries), result[item, :, group])


def _sample_without_copying(
    x: NDArray, grid: NDArray, weights: NDArray | None, result: NDArray, **edges: bool
) -> None:
    """Samples several images at a time where they lie, which suits images with few points each."""
    batch, groups, height, width, channels = x.shape
    step = max(_BLOCK_ELEMENTS // (math.prod(grid.shape[1:4]) * channels), 1)
    for block in (slice(first, first + step) for first in range(0, batch, step)):
        column, column_weights = _axis_taps(grid[block, ..., 0], width, **edges)
        row, row_weights = _axis_taps(grid[block, ..., 1], height, **edges)
        if weights is not None:
            row_weights *= weights[block]
        images = np.arange(batch)[block, None, None, None], np.arange(groups)[:, None, None]
        total = np.zeros((*row.shape, channels), np.float32)
        for down, across in np.ndindex(2, 2):
            wanted = row + (down - _MARGIN), column + (across - _MARGIN)
            nearest = wanted[0].clip(0, height - 1), wanted[1].clip(0, width - 1)
            pixels = x[*images, *nearest]
            pixels[(wanted[0] != nearest[0]) | (wanted[1] != nearest[1])] = 0
            total += pixels * (row_weights[down] * column_weights[across])[..., None]
        result[block] = total.sum(3).swapaxes(1, 2)


def _grid_sample_reference(
    x: NDArray, grid: NDArray, weights: NDArray | None, *, align_corners: bool, clamps: bool, dtype: DType
) -> NDArray:
    (batch, groups, height, width, channels), (queries, points) = x.shape, grid.shape[2:4]
    result = np.zeros((batch, queries, groups, channels), dtype)
    if x.size and grid.size:
        taps = 4 * queries * points
        repays_copy = 2 * taps >= height * width and taps * channels >= _FEWEST_VALUES_PER_COPY
        sample = _sample_padded_copies if repays_copy else _sample_without_copying
        sample(x, grid, weights, result, align_corners=align_corners, clamps=clamps)
    return result


GRID_SAMPLE = Primitive("grid_sample", _grid_sample_reference)


def sample_bilinearly(
    x: Tensor, grid: Tensor, weights: Tensor | None, *, align_corners: bool, clamps: bool, dtype: DType
) -> Tensor:
    """Traces the primitive that the module describes. It computes in float32, and rounds to `dtype`."""
    shape = x.shape[0], grid.shape[2], x.shape[1], x.shape[4]
    settings = {"align_corners": align_corners, "clamps": clamps, "dtype": dtype}
    return apply(GRID_SAMPLE, [x, grid, weights], (dtype, shape), **settings)
