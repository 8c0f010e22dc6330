"""Transposed convolution on numpy as GEMM and col2im: each input pixel makes a patch, and patches add up."""

import math
from typing import Any

import numpy as np

from gpurt.dims import ceil_div
from gpurt.dtypes import NDArray
from gpurt.prims import buffers
from gpurt.prims.blocked_convolution import BLOCK_ELEMENTS, FEWEST_PIXELS
from gpurt.prims.im2col import contiguous
from gpurt.prims.parallel import Box, for_each, split_evenly, threads_for
from gpurt.prims.parallel_gemm import gemm_microseconds
from gpurt.prims.sliding_window import SlidingWindow, extract_box, window_view


def col2im_convolve_transpose(
    x: NDArray, weights: NDArray, bias: NDArray | None, groups: int, **geometry: Any
) -> NDArray:
    """Computes a transposed convolution of non-empty operands in ONNX's layout."""
    window: SlidingWindow[int] = SlidingWindow(**geometry)
    x = x.reshape(len(x), groups, -1, *x.shape[2:])
    (images, _, inputs, *sizes), outputs, taps = x.shape, weights.shape[1], math.prod(window.kernel)
    matrices = weights.reshape(groups, inputs, -1).swapaxes(1, 2)
    canvas = buffers.empty((images, groups, outputs, *window.input_span(x.shape[3:])), x.dtype)

    def compute(box: Box) -> None:
        _, group, output = box
        _add_patches(
            x[box[:2]], matrices[group, output.start * taps : output.stop * taps], window, canvas[box]
        )

    # Patches overlap in space, so threads take different channels.
    threads = threads_for(gemm_microseconds(images * groups, outputs * taps, math.prod(sizes), inputs))
    for_each(compute, split_evenly(canvas.shape[:3], threads), threads)
    result = contiguous(extract_box(canvas, window.pads, window.sizes, 0)).reshape(images, -1, *window.sizes)
    if bias is not None:
        result += bias.reshape(-1, *[1] * window.rank)
    return result


def _add_patches(x: NDArray, matrices: NDArray, window: SlidingWindow[int], canvas: NDArray) -> None:
    """Fills the canvas [images, groups, outputs, ...] with the sum of the patches of `x`."""
    are_tiles = window.kernel == window.strides and {*window.dilations} == {1}  # no overlaps and no gaps
    if not are_tiles:
        canvas.fill(0)
    windows, whole = window_view(canvas, window, x.shape[3:]), (slice(None),) * (1 + window.rank)
    count = ceil_div(x.size // x.shape[2], max(BLOCK_ELEMENTS // matrices.shape[1], FEWEST_PIXELS))
    for images, groups, rows in split_evenly((*x.shape[:2], x.shape[3]), count):
        block, target = x[images, groups, :, rows], windows[images, groups, *whole, rows]
        patches = np.matmul(matrices[groups], block.reshape(*block.shape[:3], -1)).reshape(target.shape)
        for tap in np.ndindex(window.kernel):
            if are_tiles:
                target[:, :, :, *tap] = patches[:, :, :, *tap]
            else:
                target[:, :, :, *tap] += patches[:, :, :, *tap]
