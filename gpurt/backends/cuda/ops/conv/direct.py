"""Launches the depthwise and the direct convolution kernels, which run on CUDA cores with no GEMM tile."""

from dataclasses import dataclass

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.conv import weights
from gpurt.backends.cuda.ops.conv.operands import ConvOperands
from gpurt.backends.cuda.ops.conv.problem import ConvProblem
from gpurt.backends.cuda.ops.pool import is_planar
from gpurt.backends.cuda.steps import reads
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.prims import Node

_THREADS = 128
_RUN = 4  # neighbouring pixels of a thread
_GROUPS = (1, 2, 4)  # channels
_MOST_UNROLLED_TAPS = 32


@dataclass(frozen=True)
class DepthwiseConfig:
    """The channels and the neighbouring pixels that one thread computes."""

    channels: int
    pixels: int

    @property
    def accumulators(self) -> int:
        return self.channels * self.pixels


class DepthwiseConv(KernelVariant[ConvProblem, DepthwiseConfig]):
    """Depthwise convolution of a channels-last input, and grouped ones with 2 or 4 channels per group."""

    name = "depthwise_conv"

    def declines(self, problem: ConvProblem, target: CudaTarget) -> str | None:
        group = problem.inputs
        if problem.transposed or group != problem.n or group not in _GROUPS or group > problem.vector:
            return f"the convolution is not depthwise, or in square groups of up to {max(_GROUPS)} channels"
        if problem.groups * group % problem.vector or not problem.is_channels_last:
            return "the input's channels do not lie last, in whole aligned vectors"
        if not problem.has_constant_weights or problem.kernel[-1] * group > _MOST_UNROLLED_TAPS:
            return f"it takes constant weights, with at most {_MOST_UNROLLED_TAPS} in a row of a filter"
        return None

    def configs(self, problem: ConvProblem, target: CudaTarget) -> list[DepthwiseConfig]:
        """Returns thread tiles, best first. Large ones share loads, small ones reach more multiprocessors."""
        wide, narrow = min(problem.vector, 8), min(problem.vector, 4)
        large, long, small = DepthwiseConfig(wide, 4), DepthwiseConfig(narrow, 8), DepthwiseConfig(narrow, 2)
        threads = problem.m * problem.groups * problem.n // large.accumulators
        fills_gpu = 2 * threads >= _THREADS * target.multiprocessors
        return [large, small, long] if fills_gpu else [small, large, long]

    def emit(self, problem: ConvProblem, config: DepthwiseConfig, builder: StepBuilder, node: Node) -> None:
        conv = ConvOperands.of(builder, node)
        kernel = conv.kernel(
            *("depthwise.cu", self.name),
            THREADS=_THREADS,
            RESIDENT_BLOCKS=_resident_blocks(problem, config),
            WIDTH=config.channels,
            GROUP=problem.inputs,
            RUN=config.pixels,
            ROW_TAPS=problem.kernel[-1],
            ROW_STRIDE=problem.strides[-1],
            ROW_DILATION=problem.dilations[-1],
        )
        grid = _grid(builder, conv, config.channels, config.pixels)
        x, filters = (reads(conv.x), conv.x.strides), reads(weights.for_direct(builder, conv))
        operands = x, filters, reads(conv.bias), reads(conv.padding)
        sizes = *conv.sizes, conv.groups * conv.outputs
        builder.launch(kernel, grid, _THREADS, *operands, *sizes, conv.epilogue.argument)


def _resident_blocks(problem: ConvProblem, config: DepthwiseConfig) -> int:
    """Returns the most blocks per multiprocessor that leave a thread registers for sums and loads."""
    if config.accumulators <= 8:
        return 5
    is_short = problem.kernel[-1] * problem.inputs <= 3 and problem.strides[-1] * problem.dilations[-1] == 1
    return 4 if is_short else 3


class DirectConv(KernelVariant[ConvProblem, None]):
    """Direct convolution, the fallback that supports every problem."""

    name = "direct_conv"

    def emit(self, problem: ConvProblem, config: None, builder: StepBuilder, node: Node) -> None:
        conv = ConvOperands.of(builder, node)
        filters, run = weights.for_direct(builder, conv), 1 if conv.transposed else _RUN
        kernel = conv.kernel("direct.cu", self.name, THREADS=_THREADS, RUN=run)
        x, grid = (reads(conv.x), conv.x.strides), _grid(builder, conv, 1, run)
        operands = x, (reads(filters), filters.strides), reads(conv.bias), reads(conv.padding)
        sizes = *conv.sizes, conv.groups, conv.outputs, conv.inputs
        builder.launch(
            kernel, grid, _THREADS, *operands, *sizes, int(is_planar(conv.x)), conv.epilogue.argument
        )


def _grid(builder: StepBuilder, conv: ConvOperands, width: int, run: int) -> int:
    """Returns the thread blocks to launch if each thread computes `width` channels by `run` pixels."""
    *outer, length = conv.window.sizes
    rows = conv.x.shape[0] * (conv.groups * conv.outputs // width) * dims.product(outer)
    return builder.grid_for(rows * dims.ceil_div(dims.upper_bound(length), run), _THREADS)
