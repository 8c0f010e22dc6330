"""Convolution on numpy as im2col and GEMM, in blocks that stay in the cache and that threads can share.

Each block is a small convolution of its own. What follows from the shapes is worked out once, since for a
small layer it costs more than the arithmetic.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpurt.dims import ceil_div, round_up
from gpurt.dtypes import NDArray
from gpurt.prims import buffers
from gpurt.prims.parallel import Box, current_team, for_each, split_evenly, threads_for, useful_threads
from gpurt.prims.parallel_gemm import gemm, gemm_microseconds
from gpurt.prims.sliding_window import SlidingWindow, box_intersection

# Takes a block's input, matrices, bias and output, as `_Im2col` does.
_BlockKernel: TypeAlias = Callable[[NDArray, NDArray, NDArray | None, NDArray], None]

BLOCK_ELEMENTS = 1 << 18  # of the im2col matrix
FEWEST_PIXELS = 512  # of a block; BLAS packs the weights again for each
_COPIES_PER_MICROSECOND = 2000  # elements, in short rows
_SHORT_CALL_PENALTY = 2  # a block makes several short calls, in which threads wait for the GIL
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
        out.reshape(*out.shape[:3], rows, columns)[...] = joined.reshape(*out.shape[:3], rows, width)[
            ..., :columns
        ]


class _RowBand(NamedTuple):
    """Consecutive output rows that use the same taps, and the strided view that holds their windows."""

    rows: slice
    taps: slice
    shape: tuple[int, ...]
    offset: int


class _SharedRowsIm2col:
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
        self._padded_shape = (images, bottom - first, groups, width)
        line = (groups - 1) * width // across + columns
        self._lines_shape = (images, bottom - first, kernel_width, line)
        row, lines = groups * width, kernel_width * line
        self._lines_strides = [
            itemsize * n for n in ((bottom - first) * row, row, window.dilations[1], across)
        ]
        self._strides = [
            itemsize * n for n in ((bottom - first) * lines, width // across, down * lines, line, 1)
        ]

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


class _ConvolutionBlock(NamedTuple):
    convolve: _BlockKernel
    source: Box
    groups: slice
    target: Box


class BlockedConvolution:
    """A convolution of non-empty operands in ONNX's layout, planned for their shapes and `threads`."""

    def __init__(
        self,
        shape: tuple[int, ...],
        outputs: int,
        groups: int,
        itemsize: int,
        threads: int,
        window: SlidingWindow[int],
    ) -> None:
        images, channels, pixels = shape[0], shape[1] // groups, math.prod(window.sizes)
        k = channels * math.prod(window.kernel)
        self._input_shape = (images, groups, channels, *shape[2:])
        self._matrices_shape = (groups, outputs // groups, k)
        self._product_shape = (images, groups, outputs // groups, pixels)
        self._output_shape = (images, outputs, *window.sizes)
        microseconds = images * groups * _group_microseconds(channels, outputs // groups, window)
        self._threads = min(threads, useful_threads(microseconds / _SHORT_CALL_PENALTY))
        kind = _choose_im2col(channels, window)
        plan_kernel = functools.cache(
            lambda shape, window: kind(shape, itemsize, window)
        )  # most blocks are alike
        copies = window.kernel[1] * window.strides[0] + 2 if kind is _SharedRowsIm2col else k
        count = ceil_div(images * groups * pixels, max(BLOCK_ELEMENTS // copies, FEWEST_PIXELS))
        if (
            images * groups * pixels > outputs // groups
        ):  # or else the GEMM splits its larger operand, the weights
            count = round_up(count, self._threads)
        boxes = split_evenly((images, groups, window.sizes[0]), count)
        self._blocks = [self._make_block(plan_kernel, window, *box) for box in boxes]

    def _make_block(
        self,
        plan_kernel: Callable[..., _BlockKernel],
        window: SlidingWindow[int],
        images: slice,
        groups: slice,
        rows: slice,
    ) -> _ConvolutionBlock:
        """Plans the convolution that computes a box of the output, from the input rows that it needs."""
        _, _, channels, height, *others = self._input_shape
        sizes, pixels = (rows.stop - rows.start, *window.sizes[1:]), math.prod(window.sizes[1:])
        first = rows.start * window.strides[0] - window.pads[0]
        start, stop = (min(max(row, 0), height) for row in (first, first + window.input_span(sizes)[0]))
        shape = (images.stop - images.start, groups.stop - groups.start, channels, stop - start, *others)
        window = replace(window, pads=(start - first, *window.pads[1:]), sizes=sizes)
        return _ConvolutionBlock(
            plan_kernel(shape, window),
            (images, groups, slice(None), slice(start, stop)),
            groups,
            (images, groups, slice(None), slice(rows.start * pixels, rows.stop * pixels)),
        )

    def __call__(self, x: NDArray, weights: NDArray, bias: NDArray | None) -> NDArray:
        x, matrices = x.reshape(self._input_shape), weights.reshape(self._matrices_shape)
        bias = None if bias is None else bias.reshape(len(matrices), -1, 1)
        out = buffers.empty(self._product_shape, x.dtype)

        def compute(block: _ConvolutionBlock) -> None:
            convolve, source, groups, target = block
            convolve(x[source], matrices[groups], None if bias is None else bias[groups], out[target])

        if len(self._blocks) == 1:
            compute(self._blocks[0])
        else:
            for_each(compute, self._blocks, self._threads)
        return out.reshape(self._output_shape)


def _group_microseconds(channels: int, outputs: int, window: SlidingWindow[int]) -> float:
    """Estimates one thread's time for one group of one image."""
    pixels, taps = math.prod(window.sizes), math.prod(window.kernel)
    if channels == outputs == 1:  # a short GEMV for each row, which packs nothing
        return pixels * (taps + 20) / 14_000 + window.sizes[0] / 20
    return gemm_microseconds(1, outputs, pixels, channels * taps)


def _choose_im2col(channels: int, window: SlidingWindow[int]) -> Callable[..., _BlockKernel]:
    """Returns the class that convolves a block fastest, for `channels` in each group."""
    if channels > 1 or window.rank != 2 or window.kernel == (1, 1):
        return _Im2col
    columns, width = window.sizes[1], window.input_span(window.sizes)[1]
    if width > 2 * columns * window.strides[1]:  # mostly padding, or gaps between taps
        return _Im2col
    if window.dilations[0] == 1 and columns >= _NARROWEST_SHARED_ROW:
        return _SharedRowsIm2col
    return _JoinedRowsIm2col if window.strides == (1, 1) else _Im2col


@functools.lru_cache(1024)
def _plan_convolution(
    shape: tuple[int, ...], outputs: int, groups: int, itemsize: int, threads: int, **geometry: Any
) -> BlockedConvolution:
    return BlockedConvolution(shape, outputs, groups, itemsize, threads, SlidingWindow(**geometry))


def im2col_convolve(
    x: NDArray, weights: NDArray, bias: NDArray | None, groups: int, **geometry: Any
) -> NDArray:
    """Convolves non-empty operands in ONNX's layout."""
    threads = 1 if (team := current_team.get()) is None else team.size
    return _plan_convolution(x.shape, len(weights), groups, x.itemsize, threads, **geometry)(x, weights, bias)
