"""Convolution on numpy as im2col and GEMM, in blocks that are small enough to stay in the cache.

What follows from the shapes is worked out once, since for a small layer it costs more than the arithmetic.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpurt.dtypes import NDArray
from gpurt.prims import buffers
from gpurt.prims.cache_blocking import even_block_size
from gpurt.prims.sliding_window import SlidingWindow, box_intersection, extract_box, window_view

_BLOCK_ELEMENTS = 1 << 17
_FEWEST_PIXELS = 512  # of a block; BLAS packs the weights again for each
_SHORTEST_SHARED_ROW = 128  # in taps; each output row is then a call of BLAS


def _im2col_blocks(images: int, groups: int, rows: int, pixels: int, k: int) -> Iterator[tuple[slice, ...]]:
    """Yields (image, group, row) slices that fit the cache. A row is `pixels` columns of `k` elements."""
    capacity = max(_BLOCK_ELEMENTS // k, _FEWEST_PIXELS) // pixels
    slices = []
    for count in (rows, groups, images):
        step = even_block_size(count, capacity)
        slices.append([slice(start, min(start + step, count)) for start in range(0, count, step)])
        capacity //= count
    return itertools.product(*reversed(slices))


def _contiguous(view: NDArray) -> NDArray:
    if view.nbytes < buffers.SMALLEST_POOLED or view.flags.c_contiguous:
        return np.ascontiguousarray(view)
    block = buffers.empty(view.shape, view.dtype)
    block[...] = view
    return block


class _Im2colConvolution:
    """One convolution: [images, channels, ...] by [groups, outputs, K] to [images, groups, outputs, ...]."""

    def __init__(
        self, shape: tuple[int, ...], groups: int, itemsize: int, window: SlidingWindow[int]
    ) -> None:
        self._window, self._leading = window, (shape[0], groups, shape[1] // groups)
        lengths = self._padded_lengths()
        is_inside = not any(window.pads) and all(a <= b for a, b in zip(lengths, shape[2:], strict=True))
        self._padded_shape = shape if is_inside else (*shape[:2], *lengths)
        starts = tuple(-pad for pad in window.pads)
        self._overlap = None if is_inside else box_intersection(shape[2:], starts, lengths)
        # In bytes, within the padded input.
        image, channel, *spatial = (
            itemsize * math.prod(self._padded_shape[i + 1 :]) for i in range(len(shape))
        )
        self._strides = (image, channel * self._leading[2], channel)
        self._tap_strides = tuple(a * b for a, b in zip(spatial, window.dilations, strict=True))
        self._window_strides = tuple(a * b for a, b in zip(spatial, window.strides, strict=True))

    def _padded_lengths(self) -> tuple[int, ...]:
        return self._window.input_span(self._window.sizes)

    def _zero_padded(self, x: NDArray) -> NDArray:
        if self._overlap is None:
            return _contiguous(x)
        source, target = self._overlap
        padded = buffers.empty(self._padded_shape, x.dtype)
        padded.fill(0)
        padded[target] = x[source]
        return padded

    def __call__(self, x: NDArray, matrices: NDArray) -> NDArray:
        return self._multiply(x, matrices, self._window.sizes)

    def _multiply(self, x: NDArray, matrices: NDArray, sizes: tuple[int, ...]) -> NDArray:
        """Multiplies `matrices` by the im2col matrix of `x` at `sizes` output positions."""
        (images, groups, _), (_, outputs, k), kernel = self._leading, matrices.shape, self._window.kernel
        strides = self._strides + self._tap_strides + self._window_strides
        windows: NDArray = np.ndarray(
            self._leading + kernel + sizes, x.dtype, self._zero_padded(x), 0, strides
        )
        result = buffers.empty((images, groups, outputs, math.prod(sizes)), x.dtype)
        if windows.size <= _BLOCK_ELEMENTS or windows.flags.c_contiguous:
            return np.matmul(matrices, _contiguous(windows).reshape(images, groups, k, -1), out=result)
        pixels, whole = math.prod(sizes[1:]), (slice(None),) * (1 + len(kernel))
        for image, group, row in _im2col_blocks(images, groups, sizes[0], pixels, k):
            block = _contiguous(windows[(image, group, *whole, row)])
            target = result[image, group, :, row.start * pixels : row.stop * pixels]
            np.matmul(matrices[group], block.reshape(*block.shape[:2], k, -1), out=target)
        return result


class _JoinedRowsConvolution(_Im2colConvolution):
    """im2col for a narrow depthwise layer: windows run on across rows, so each tap is one long copy."""

    def _padded_lengths(self) -> tuple[int, ...]:
        """Returns the padded height and width, with an extra row for the last windows to run into."""
        height, width = super()._padded_lengths()
        return height + 1, width

    def __call__(self, x: NDArray, matrices: NDArray) -> NDArray:
        (rows, columns), width = self._window.sizes, self._padded_shape[3]
        return _contiguous(self._multiply(x, matrices, (rows, width)).reshape(-1, width)[:, :columns])


class _SharedRowsConvolution(_Im2colConvolution):
    """im2col for a wide depthwise layer: each input row is expanded once for all the output rows."""

    def __call__(self, x: NDArray, matrices: NDArray) -> NDArray:
        (images, groups, _), (_, outputs, k), window = self._leading, matrices.shape, self._window
        (rows, columns), (height, width), step = window.sizes, window.kernel, window.strides[0]
        shape: tuple[int, ...] = (images, groups, self._padded_shape[2], width, columns)
        strides = (*self._strides[:2], *self._tap_strides, self._window_strides[1])
        lines: NDArray = np.ndarray(shape, x.dtype, self._zero_padded(x), 0, strides)
        result = buffers.empty((images, groups, outputs, rows, columns), x.dtype)
        for image, group, row in _im2col_blocks(images, groups, rows, columns, 2 * step * width):
            block = _contiguous(lines[image, group, row.start * step : (row.stop - 1) * step + height])
            line = columns * x.itemsize
            strides = (*block.strides[:2], step * width * line, line, x.itemsize)
            shape = (*block.shape[:2], row.stop - row.start, k, columns)
            windows: NDArray = np.ndarray(shape, x.dtype, block, 0, strides)
            np.matmul(matrices[group, None], windows, out=result[image, group, :, row].swapaxes(2, 3))
        return result


@functools.lru_cache(1024)
def _plan_im2col(shape: tuple[int, ...], groups: int, itemsize: int, **geometry: Any) -> _Im2colConvolution:
    window: SlidingWindow[int] = SlidingWindow(**geometry)
    kind = _Im2colConvolution
    if shape[1] == groups and window.rank == 2 and window.kernel != (1, 1):
        columns = window.sizes[1]
        if window.dilations[0] == 1 and columns * window.kernel[1] >= _SHORTEST_SHARED_ROW:
            kind = _SharedRowsConvolution
        elif window.strides == (1, 1) and window.input_span(window.sizes)[1] <= 2 * columns:
            kind = _JoinedRowsConvolution
    return kind(shape, groups, itemsize, window)


def im2col_convolve(x: NDArray, weights: NDArray, groups: int, **geometry: Any) -> NDArray:
    """Convolves non-empty operands in ONNX's layout. The caller reshapes the result to the output's shape."""
    matrices = weights.reshape(groups, len(weights) // groups, -1)
    return _plan_im2col(x.shape, groups, x.itemsize, **geometry)(x, matrices)


def col2im_convolve_transpose(x: NDArray, weights: NDArray, groups: int, **geometry: Any) -> NDArray:
    """Computes a transposed convolution: each input pixel makes a patch, and overlapping patches add up."""
    window: SlidingWindow[int] = SlidingWindow(**geometry)
    x = x.reshape(len(x), groups, -1, *x.shape[2:])
    images, _, inputs, rows, *others = x.shape
    matrices = weights.reshape(groups, inputs, -1).swapaxes(1, 2)
    canvas = buffers.empty((images, groups, weights.shape[1], *window.input_span(x.shape[3:])), x.dtype)
    canvas.fill(0)
    windows = window_view(canvas, window, x.shape[3:])
    whole = (slice(None),) * (1 + window.rank)
    for image, group, row in _im2col_blocks(images, groups, rows, math.prod(others), matrices.shape[1]):
        block, target = x[image, group, :, row], windows[(image, group, *whole, row)]
        patches = np.matmul(matrices[group], block.reshape(*block.shape[:3], -1)).reshape(target.shape)
        for tap in np.ndindex(window.kernel):
            target[:, :, :, *tap] += patches[:, :, :, *tap]
    return _contiguous(extract_box(canvas, window.pads, window.sizes, 0))
