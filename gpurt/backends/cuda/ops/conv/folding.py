"""A partial im2col, which turns a convolution of few channels, such as a network's first, into a 1x1 one.

`kernels/conv/fold_windows.cu` stacks the taps of the outer axes as channels, and writes the padding out. Then
a whole window is one run of memory, which counts as a pixel of a view whose pixels overlap. That costs a
fraction of a full im2col matrix, and no weight meets an input outside its window.
"""

import math
from dataclasses import replace

from gpurt import dims, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.conv.operands import ConvOperands
from gpurt.backends.cuda.ops.conv.problem import ConvProblem
from gpurt.backends.cuda.ops.pool import window_argument
from gpurt.backends.cuda.steps import reads, writes
from gpurt.prims.padding import pad
from gpurt.prims.sliding_window import SlidingWindow

_THREADS = 128
_MOST_PIXEL_ELEMENTS = 64  # that a thread holds


def folded_channels(problem: ConvProblem) -> int | None:
    """Returns the 1x1 convolution's input channels, or None if folding is impossible or saves no copy."""
    is_plain = problem.groups == 1 and not problem.transposed and problem.dilations[-1] == 1
    is_fixed = problem.has_fixed_windows and problem.has_constant_weights
    is_needed = not problem.has_vector_channels and math.prod(problem.kernel) > 1
    pixel = _pixel_elements(problem)
    can_fold = is_plain and is_fixed and pixel <= _MOST_PIXEL_ELEMENTS
    return problem.kernel[-1] * pixel if can_fold and is_needed else None


def fold_windows(builder: StepBuilder, problem: ConvProblem, conv: ConvOperands) -> ConvOperands:
    """Launches the partial im2col of the input, and returns the operands of the equal 1x1 convolution."""
    window, pixel, images = conv.window, _pixel_elements(problem), conv.x.shape[0]
    (*outer_taps, taps), (*outer_strides, stride) = window.kernel, window.strides
    *outer_sizes, outputs = window.sizes
    length = dims.round_up(int(outputs - 1) * stride + taps, stride)  # so a row is whole vectors
    folded = builder.scratch(conv.x.dtype, (images, *outer_sizes, length, pixel))
    gathered = replace(window, strides=(*outer_strides, 1), sizes=(*outer_sizes, length))
    *_, outer, middle = 1, 1, *outer_taps
    constants = {"RANK": window.rank, "CHANNELS": conv.inputs, "PIXEL": pixel, "THREADS": _THREADS}
    constants |= {"OUTER_TAPS": outer, "MIDDLE_TAPS": middle}
    kernel = CudaKernel.of("conv/fold_windows.cu", "fold_windows", T=folded.dtype, **constants)
    grid = dims.ceil_div(dims.upper_bound(dims.product(folded.shape[:-1])), _THREADS)
    sizes = window_argument(gathered, conv.x.shape[2:]), images
    builder.launch(kernel, grid, _THREADS, (reads(conv.x), conv.x.strides), *sizes, writes(folded))

    rank, ones = 2 + window.rank, (1,) * window.rank
    overlapping = replace(
        folded, shape=(images, *window.sizes, taps * pixel), strides=(*folded.strides[:-2], stride * pixel, 1)
    )
    # As [outputs, the last axis's taps, a pixel].
    by_tap = prims.permute(conv.weights, (0, rank - 1, *range(2, rank - 1), 1))
    used = outer * middle * conv.inputs
    weights = pad(prims.reshape(by_tap, (conv.outputs, taps, used)), 2, 0, pixel - used)
    return replace(
        conv,
        x=overlapping.permute((0, rank - 1, *range(1, rank - 1))),
        weights=prims.reshape(weights, (conv.outputs, taps * pixel, *ones)),
        inputs=taps * pixel,
        window=SlidingWindow(ones, ones, ones, (0,) * window.rank, window.sizes),
    )


def _pixel_elements(problem: ConvProblem) -> int:
    """Returns a folded pixel's channels, padded so that every window starts on 16 bytes."""
    step = problem.vector // math.gcd(problem.vector, problem.strides[-1])
    return dims.round_up(problem.inputs * math.prod(problem.kernel[:-1]), step)
