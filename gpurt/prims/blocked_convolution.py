"""Convolution on numpy as im2col and GEMM, in blocks that stay in the cache and that threads can share.

Each block is a small convolution of its own. What follows from the shapes is worked out once, since for a
small layer it costs more than the arithmetic.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from gpurt.dims import ceil_div, round_up
from gpurt.dtypes import NDArray
from gpurt.prims import buffers
from gpurt.prims.im2col import BlockKernel, SharedRowsIm2col, choose_im2col
from gpurt.prims.parallel import Box, current_team, for_each, split_evenly, useful_threads
from gpurt.prims.parallel_gemm import gemm_microseconds
from gpurt.prims.sliding_window import SlidingWindow

BLOCK_ELEMENTS = 1 << 18  # of the im2col matrix
FEWEST_PIXELS = 512  # of a block; BLAS packs the weights again for each
_SHORT_CALL_PENALTY = 2  # a block makes several short calls, in which threads wait for the GIL


class _ConvolutionBlock(NamedTuple):
    convolve: BlockKernel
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
        kind = choose_im2col(channels, window)
        # Most blocks have the same shape and pads.
        plan_kernel = functools.cache(lambda shape, window: kind(shape, itemsize, window))
        copies = window.kernel[1] * window.strides[0] + 2 if kind is SharedRowsIm2col else k
        count = ceil_div(images * groups * pixels, max(BLOCK_ELEMENTS // copies, FEWEST_PIXELS))
        # With more weights than pixels, a lone block's GEMM does better to split the weights.
        if images * groups * pixels > outputs // groups:
            count = round_up(count, self._threads)
        boxes = split_evenly((images, groups, window.sizes[0]), count)
        self._blocks = [self._make_block(plan_kernel, window, *box) for box in boxes]

    def _make_block(
        self,
        plan_kernel: Callable[..., BlockKernel],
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


@functools.lru_cache(256)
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
