"""im2col and GEMM for one block of a convolution, in a general form and two for depthwise layers."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from gpurt.dims import round_up
from gpurt.dtypes import NDArray
from gpurt.prims import buffers
from gpurt.prims.parallel import for_each, split_evenly, threads_for
from gpurt.prims.parallel_gemm import gemm
from gpurt.prims.sliding_window import SlidingWindow, box_intersection

# Takes a block's input, matrices, bias and output, as `_Im2col` does.
BlockKernel: TypeAlias = Callable[[NDArray, NDArray, NDArray | None, NDArray], None]

_COPIES_PER_MICROSECOND = 2000  # elements, in short rows
_NARROWEST_SHARED_ROW = 12  # in outputs; each output row is then a call of BLAS


def contiguous(view: NDArray) -> NDArray:
    """Like `np.ascontiguousarray`, but a large copy is pooled, and shared among threads."""
    if view.nbytes < buffers.SMALLEST_POOLED or view.flags.c_contiguous:
        return np.ascontiguousarray(view)
    copy = buffers.empty(view.shape, view.dtype)
    threads = threads_for(view.size / _COPIES_PER_MICROSECOND)
    for_each(lambda box: np.copyto(copy[box], view[box]), split_evenly(view.shape, threads), threads)
    return copy


class _Im2col:
    """Convolves one block, [images, groups, channels, ...], by matrices [groups, outputs, K]."""

    def __init__(self, shape: tuple[int, ...], itemsize: int, window: SlidingWindow[int]) -> None:
        leading, lengths = shape[:3], self._padded_lengths(window)
        is_inside = not any(window.pads) and all(a <= b for a, b in zip(lengths, shape[3:], strict=True))
        self._padded_shape = shape if is_inside else (*leading, *lengths)
        starts = tuple(-pad for pad in window.pads)
        self._overlap = None if is_inside else box_intersection(shape[3:], starts, lengths)
        strides = [itemsize * math.prod(self._padded_shape[axis + 1 :]) for axis in range(len(shape))]
        taps, windows = (
            np.multiply(strides[3:], steps).tolist() for steps in (window.dilations, window.strides)
        )
        self._strides = (*strides[:3], *taps, *windows)
        self._windows_shape = (*leading, *window.kernel, *window.sizes)
        self._matrix_shape = (*shape[:2], shape[2] * math.prod(window.kernel), -1)

    @staticmethod
    def _padded_lengths(window: SlidingWindow[int]) -> tuple[int, ...]:
        return window.input_span(window.sizes)

    def _expand(self, x: NDArray, shape: tuple[int, ...]) -> NDArray:
        """Returns the im2col matrix, for windows of `shape`."""
        if self._overlap is None:
            padded = contiguous(x)
        else:
            source, target = self._overlap
            padded = np.zeros(self._padded_shape, x.dtype)
            padded[target] = x[source]
        return contiguous(np.ndarray(shape, x.dtype, padded, 0, self._strides)).reshape(self._matrix_shape)

    def __call__(self, x: NDArray, matrices: NDArray, bias: NDArray | None, out: NDArray) -> None:
        """Writes `out`, which is [images, groups, outputs, pixels]. `bias` is [groups, outputs, 1]."""
        gemm(matrices, self._expand(x, self._windows_shape), out, bias)


class _JoinedRowsIm2col(_Im2col):
    """im2col for a narrow depthwise layer: windows run on across rows, so each tap is one long copy."""

    @staticmethod
    def _padded_lengths(window: SlidingWindow[int]) -> tuple[int, ...]:
        """Returns the padded height and width, with an extra row for the last windows to run into."""
        height, width = window.input_span(window.sizes)
        return height + 1, width

    def __call__(self, x: NDArray, matrices: NDArray, bias: NDArray | None, out: NDArray) -> None:
        (*others, rows, columns), width = self._windows_shape, self._padded_shape[-1]
        joined = gemm(matrices, self._expand(x, (*others, rows, width)), None, bias)
        by_row = (*out.shape[:3], rows, -1)
        out.reshape(by_row)[...] = joined.reshape(by_row)[..., :columns]


class _RowBand(NamedTuple):
    """Consecutive output rows that use the same taps, and the strided view that holds their windows."""

    rows: slice
    taps: slice
    shape: tuple[int, ...]
    offset: int


class SharedRowsIm2col:
    """im2col for a wide depthwise layer: each input row is expanded once for all the output rows.

    The padded input is [images, rows, groups, columns], so that shifting a row by a tap is one long copy for
    all the groups. The lines of one output row then lie at equal strides, and a GEMV reduces them.
    """

    def __init__(self, shape: tuple[int, ...], itemsize: int, window: SlidingWindow[int]) -> None:
        (images, groups, _, height, _), (rows, columns) = shape, window.sizes
        (kernel_height, kernel_width), (down, across), top = window.kernel, window.strides, window.pads[0]
        bottom, width = window.input_span(window.sizes)
        width, first = round_up(width, across), 0
        # Much of a short image is padding, so its rows leave out the taps that fall there.
        if rows <= kernel_height and top < kernel_height and (rows - 1) * down < top + height:
            first, bottom = max(top, 0), min(bottom, top + height)
        self._source, self._target = box_intersection(
            shape[3:], (first - top, -window.pads[1]), (bottom - first, width)
        )
        held = bottom - first  # rows of the padded input
        line = (groups - 1) * width // across + columns  # one row of all the groups, shifted by one tap
        row, lines = groups * width, kernel_width * line
        self._padded_shape, self._lines_shape = (
            (images, held, groups, width),
            (images, held, kernel_width, line),
        )
        self._lines_strides = [itemsize * n for n in (held * row, row, window.dilations[1], across)]
        self._strides = [itemsize * n for n in (held * lines, width // across, down * lines, line, 1)]

        def tap_rows(row: int) -> tuple[int, int]:
            return max(first - row * down, 0), min(bottom - row * down, kernel_height)

        self._sizes, self._bands = window.sizes, []
        for (start, stop), group in itertools.groupby(range(rows), tap_rows):
            band, taps = list(group), slice(start * kernel_width, stop * kernel_width)
            view = (images, groups, len(band), taps.stop - taps.start, columns)
            offset = itemsize * (band[0] * down + start - first) * lines
            self._bands.append(_RowBand(slice(band[0], band[-1] + 1), taps, view, offset))

    def __call__(self, x: NDArray, matrices: NDArray, bias: NDArray | None, out: NDArray) -> None:
        padded = np.zeros(self._padded_shape, x.dtype)
        padded.swapaxes(1, 2)[self._target] = x[:, :, 0][self._source]
        lines = np.ndarray(self._lines_shape, x.dtype, padded, 0, self._lines_strides).copy()
        by_row = out.reshape(out.shape[:3] + self._sizes).swapaxes(2, 3)
        for rows, taps, shape, offset in self._bands:
            windows: NDArray = np.ndarray(shape, x.dtype, lines, offset, self._strides)
            np.matmul(matrices[:, None, :, taps], windows, by_row[:, :, rows])
        if bias is not None:
            out += bias


def choose_im2col(channels: int, window: SlidingWindow[int]) -> Callable[..., BlockKernel]:
    """Returns the class that convolves a block fastest, for `channels` in each group."""
    if channels > 1 or window.rank != 2 or window.kernel == (1, 1):
        return _Im2col
    columns, width = window.sizes[1], window.input_span(window.sizes)[1]
    if width > 2 * columns * window.strides[1]:  # mostly padding, or gaps between taps
        return _Im2col
    if window.dilations[0] == 1 and columns >= _NARROWEST_SHARED_ROW:
        return SharedRowsIm2col
    return _JoinedRowsIm2col if window.strides == (1, 1) else _Im2col
