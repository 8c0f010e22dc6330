"""Launches `kernels/conv/wgmma_conv.cu`: convolution as an implicit GEMM on Hopper's wgmma main loop."""

import math
from dataclasses import replace

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops import tensor_maps
from gpurt.backends.cuda.ops.conv import folding, weights
from gpurt.backends.cuda.ops.conv.operands import ConvOperands
from gpurt.backends.cuda.ops.conv.problem import ConvProblem
from gpurt.backends.cuda.ops.wgmma import estimates
from gpurt.backends.cuda.ops.wgmma.pad_rows import padded_rows
from gpurt.backends.cuda.ops.wgmma.tiling import (
    FRAGMENT_N,
    LARGE_FLOP,
    MAX_SIDE,
    NEEDS,
    TYPES,
    WgmmaConfig,
    WgmmaTiling,
)
from gpurt.backends.cuda.passes.epilogue_fusion import producer_and_epilogue
from gpurt.backends.cuda.steps import TensorMap, reads
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.plan.views import StridedView, channels_last
from gpurt.prims import Node

_MAX_RANK = 3
_MAX_K = 1 << 26  # so that its stages times their splits fit in 32 bits
_FEWEST_GROUP_CHANNELS = 4  # as in ResNeXt
_FEWEST_OUTPUTS = 16
# Below these `mma.sync` is as fast, or the launch takes longer than the work.
_LEAST_MAPPED_FLOP, _LEAST_FOLDED_FLOP, _LEAST_GATHERED_FLOP = 1 << 24, 1 << 27, 1 << 28


class WgmmaConv(KernelVariant[ConvProblem, WgmmaConfig]):
    name = "wgmma_conv"
    needs = NEEDS

    def declines(self, problem: ConvProblem, target: CudaTarget) -> str | None:
        if problem.dtype not in TYPES:
            return "it takes half precision and float32"
        if problem.groups > 1 and problem.inputs < _FEWEST_GROUP_CHANNELS:
            return "a group's channels are so few that a tile would be nearly empty"
        k, columns = problem.inputs * math.prod(problem.kernel), problem.gemms * problem.n
        if len(problem.kernel) > _MAX_RANK or problem.m > MAX_SIDE or not 0 < columns <= MAX_SIDE:
            return f"it takes up to {_MAX_RANK} spatial axes, and {MAX_SIDE} pixels and channels"
        return None if 0 < k <= _MAX_K else f"it takes a K from 1 to {_MAX_K}"

    def is_preferred(self, problem: ConvProblem, target: CudaTarget) -> bool:
        if problem.n >= _FEWEST_OUTPUTS:
            if _folded_tiling(problem, target) is not None:
                return problem.flop >= _LEAST_FOLDED_FLOP
            if problem.has_vector_channels and not _plain_tiling(problem, target).gathers:
                return problem.flop >= _LEAST_MAPPED_FLOP
        fills_tiles = problem.has_vector_channels and problem.n >= FRAGMENT_N
        return problem.flop >= (_LEAST_GATHERED_FLOP if fills_tiles else LARGE_FLOP)

    def configs(self, problem: ConvProblem, target: CudaTarget) -> list[WgmmaConfig]:
        return estimates.best_configs(_tiling(problem, target))

    def emit(self, problem: ConvProblem, config: WgmmaConfig, builder: StepBuilder, node: Node) -> None:
        conv, tiling = ConvOperands.of(builder, node), _tiling(problem, builder.target)
        if is_folded := _folded_tiling(problem, builder.target) is not None:
            conv = folding.fold_windows(builder, problem, conv)
        packed = weights.for_implicit_gemm(builder, conv)
        if not is_folded and not problem.has_vector_channels:
            conv = _with_vector_channels(builder, conv)
        gathering = replace(tiling, has_tensor_map=False, channels=None)
        x = producer_and_epilogue(node)[0].operands[0]
        if not tiling.gathers and tensor_maps.would_be_copied(builder, x, conv.x) and gathering.fits(config):
            tiling = replace(gathering, k=conv.inputs * math.prod(conv.window.kernel))
        if not dims.is_static(conv.x.shape):
            tiling = estimates.with_dynamic_split_k(tiling, config)

        # Only a gathering kernel packs several taps into a stage, and only where it needs them all.
        taps = 1 if tiling.gathers and not conv.transposed else math.prod(conv.window.kernel)
        columns = conv.groups * conv.outputs
        by_tap = builder.reshaped(packed, (columns, taps, packed.size // (columns * taps)))
        has_even_rows = not conv.transposed and all(map(_has_even_rows, conv.epilogue_views))
        constants = tiling.constants(config, conv.epilogue_layout, conv.epilogue_views, has_even_rows)
        channels = conv.groups, conv.outputs, conv.inputs
        tiling.launch(
            *(builder, config, conv.kernel("wgmma_conv.cu", "wgmma_conv", **constants)),
            (reads(conv.x), conv.x.strides) if tiling.gathers else _im2col_map(builder, tiling, config, conv),
            tiling.weight_map(builder, config, tensor_maps.as_mappable(builder, by_tap)),
            (reads(conv.bias), *conv.sizes, *channels, int(problem.has_constant_weights)),
            epilogue=conv.epilogue,
        )


def _im2col_map(
    builder: StepBuilder, tiling: WgmmaTiling, config: WgmmaConfig, conv: ConvOperands
) -> TensorMap:
    """Returns the TMA im2col tensor map of the input."""
    pixels = tensor_maps.as_mappable(builder, conv.x.permute(channels_last(len(conv.x.shape))))
    ranges = tensor_maps.window_ranges(conv.window, conv.x.shape[2:])
    assert ranges is not None
    return tensor_maps.tensor_map_for(builder, pixels, (config.m, tiling.panel_k), ranges)


def _tiling(problem: ConvProblem, target: CudaTarget) -> WgmmaTiling:
    """Returns the convolution as a GEMM for the wgmma main loop, with folded windows where that helps."""
    return _folded_tiling(problem, target) or _plain_tiling(problem, target)


def _folded_tiling(problem: ConvProblem, target: CudaTarget) -> WgmmaTiling | None:
    """Returns the tiling after `folding.fold_windows`, or None unless that lets TMA replace cp.async."""
    channels, plain = folding.folded_channels(problem), _plain_tiling(problem, target)
    if channels is None or plain.splits_tf32 or not plain.gathers:
        return None
    return replace(plain, k=dims.round_up(channels, plain.panel_k), has_tensor_map=True, channels=channels)


def _plain_tiling(problem: ConvProblem, target: CudaTarget) -> WgmmaTiling:
    """Returns the tiling of the convolution as it is, with TMA if the windows and channels allow it."""
    tiling = WgmmaTiling(
        *(target, problem.dtype, problem.m, problem.n, problem.k, problem.epilogue),
        gemms=problem.gemms,
        spatial_axes=len(problem.kernel),
        has_phases=problem.transposed,
        widens=problem.widens,
    )
    inputs, taps = dims.round_up(problem.inputs, problem.vector), math.prod(problem.taps)
    # Through a tensor map each tap takes whole stages, which must not reach into the next group.
    filled = dims.round_up(inputs, tiling.panel_k)
    is_full = filled == inputs or (problem.groups == 1 and (taps == 1 or filled <= 2 * inputs))
    tiling = replace(tiling, has_tensor_map=problem.has_fixed_windows and not problem.transposed and is_full)
    if tiling.gathers and not problem.transposed:
        return replace(tiling, k=taps * inputs)
    return replace(tiling, k=taps * filled, channels=inputs)


def _has_even_rows(view: StridedView) -> bool:
    """Whether an [images, pixels, channels] view has one stride between all its pixels, across images too."""
    (images, pixels, _), (image_stride, pixel_stride, _) = view.shape, view.strides
    return dims.same(images, 1) or dims.same(image_stride, pixels * pixel_stride)


def _with_vector_channels(builder: StepBuilder, conv: ConvOperands) -> ConvOperands:
    """Copies the input to channels last, with each group's channels zero-padded to 16 bytes."""
    rank = len(conv.x.shape)
    by_pixel = conv.x.permute(channels_last(rank))
    pixels = by_pixel.shape[:-1]
    padded = padded_rows(builder, builder.reshaped(by_pixel, (*pixels, conv.groups, conv.inputs)))
    inputs = int(padded.shape[-1])
    x = builder.reshaped(padded, (*pixels, conv.groups * inputs)).permute((0, rank - 1, *range(1, rank - 1)))
    return replace(conv, x=x, inputs=inputs)
