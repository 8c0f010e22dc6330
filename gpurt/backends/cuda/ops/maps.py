"""Lowers fused elementwise ops and strided copies that run as kernels of their own."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP, CudaKernel
from gpurt.backends.cuda.ops import interpreter
from gpurt.backends.cuda.ops.elementwise import extra_results, generate_chain
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.select import select
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelFamily, KernelProblem, KernelVariant
from gpurt.dims import Dim
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.elementwise_fusion import CHAIN, ElementwiseChain, is_immediate
from gpurt.plan.views import StridedView, coalesce_axes, dense_strides
from gpurt.prims import Node, Tensor
from gpurt.prims.conversions import REINTERPRET

_THREADS, _PACKED_THREADS = 256, 128
_MAX_WIDTH = 8
_FEWEST_ELEMENTS = 4  # of a thread of the packed kernel
_LARGE, _HUGE = 1 << 17, 1 << 22  # elements
_SECTOR = 32  # bytes, the unit in which memory moves
_RANK_STEP = 4  # general kernels are built for ranks 4, 8 and so on; lower ranks are padded


@lowers(CHAIN)
def lower_chain(builder: StepBuilder, node: Node) -> None:
    chain = node.attributes["chain"]
    views = {tensor: builder.view(tensor) for tensor in chain.operands if not is_immediate(tensor)}
    operands = [view.broadcast(chain.result.shape) for view in views.values()]
    result = builder.strided_result(chain.result, builder.formats.of_map(chain.result, operands))
    _select_map_kernel(builder, chain, views, result)


@lowers(REINTERPRET)
def lower_reinterpret(builder: StepBuilder, node: Node) -> None:
    builder.alias(node.outputs[0], replace(builder.view(node.operands[0]), **node.attributes))


def copy(builder: StepBuilder, target: StridedView, source: StridedView) -> None:
    """Emits an elementwise kernel that copies between views of any strides and dtypes."""
    if target.dtype == source.dtype:  # as bits: one kernel serves each size, and a NaN keeps its payload
        target, source = (
            replace(view, dtype=np.dtype(f"u{view.dtype.itemsize}")) for view in (target, source)
        )
    if target.size != 0:
        tensor = Tensor(source.dtype, source.shape)
        _select_map_kernel(builder, ElementwiseChain((), tensor), {tensor: source}, target)


@dataclass(frozen=True)
class MapProblem(KernelProblem):
    is_interpretable: bool
    is_large: bool  # enough to be worth a kernel of its own, in some run
    is_huge: bool  # enough to keep every thread busy for several iterations
    has_short_offsets: bool  # they fit 32 bits
    has_changing_size: bool

    def other_buckets(self) -> Iterable["MapProblem"]:
        return [replace(self, is_large=False)] if self.has_changing_size else []


class MapOperands(NamedTuple):
    chain: ElementwiseChain
    views: dict[Tensor, StridedView]
    result: StridedView
    sizes: list[Dim]  # in the output's memory order, with axes coalesced
    strides: list[list[Dim]]  # of the views, and then of the result


@dataclass(frozen=True)
class PackedConfig:
    fewest_packs: int  # of a thread


class PackedMap(KernelVariant[MapProblem, PackedConfig]):
    """The vectorized kernel for large tensors, specialised on the rank and each operand's layout."""

    name = "packed"

    def declines(self, problem: MapProblem, target: CudaTarget) -> str | None:
        if not problem.is_large:
            return "the tensor is small"
        return None if problem.has_short_offsets else "its offsets may not fit 32 bits"

    def configs(self, problem: MapProblem, target: CudaTarget) -> list[PackedConfig]:
        """Unrolls further only for huge tensors, where longer code pays."""
        return [PackedConfig(2 if problem.is_huge else 1)]

    def emit(
        self, problem: MapProblem, config: PackedConfig, builder: StepBuilder, operands: MapOperands
    ) -> None:
        chain, views, result, sizes, strides = operands
        width = _vector_width([view.dtype.itemsize for view in views.values()], result.dtype.itemsize)
        # Neighbouring lanes then write neighbouring memory.
        is_contiguous = dims.same(strides[-1][-1], 1)
        while is_contiguous and _accessor_class(result, strides[-1], sizes, width) == "Strided":
            width //= 2
        tensors = zip((*views.values(), result), strides, strict=True)
        classes = [_accessor_class(view, each, sizes, width) for view, each in tensors]
        generated = generate_chain(builder, chain, views, result, list(map(tuple, strides)), (), classes)
        size, packs = dims.product(sizes), config.fewest_packs * dims.ceil_div(_FEWEST_ELEMENTS, width)
        threads = _block_size(builder, dims.upper_bound(size) // (packs * width), _PACKED_THREADS)
        kernel = CudaKernel.of(
            "elementwise/packed_map.cu",
            "map",
            f'#include "elementwise/vector_access.cuh"\n{generated.source}',
            RANK=len(sizes),
            WIDTH=width,
            PACKS=packs,
            MOST_THREADS=_PACKED_THREADS,
            HAS_WHOLE_PACKS=dims.always_multiple(sizes[-1], width),
        )
        grid = builder.grid_for(size, threads * packs * width)
        builder.launch(kernel, grid, threads, generated.argument, tuple(sizes))


def _accessor_class(view: StridedView, strides: Sequence[Dim], sizes: Sequence[Dim], width: int) -> str:
    """Returns the fastest accessor for `width` elements. See `kernels/elementwise/vector_access.cuh`."""
    access = min(width, ALIGNMENT // view.dtype.itemsize)
    if dims.same_shape(strides, dense_strides(sizes)) and dims.always_multiple(view.offset, access):
        return "Dense"
    if not dims.always_multiple(sizes[-1], width):
        return "Strided"
    if dims.same(strides[-1], 0):
        return "Repeated"
    is_aligned = all(dims.always_multiple(start, access) for start in (view.offset, *strides[:-1]))
    return "Contiguous" if is_aligned and dims.same(strides[-1], 1) else "Strided"


class GeneratedMap(KernelVariant[MapProblem, None]):
    """One generated kernel for the chain, which serves every shape and stride."""

    name = "generated"

    def emit(self, problem: MapProblem, config: None, builder: StepBuilder, operands: MapOperands) -> None:
        chain, views, result, sizes, strides = operands
        rank = dims.round_up(max(len(sizes), 1), _RANK_STEP)
        padding = rank - len(sizes)
        shape = (*[1] * padding, *sizes)
        padded = [(*[0] * padding, *each) for each in strides]
        generated = generate_chain(builder, chain, views, result, padded, ())
        width = _vector_width([view.dtype.itemsize for view in views.values()], result.dtype.itemsize)
        packs = dims.product(shape[:-1]) * dims.ceil_div(dims.upper_bound(shape[-1]), width)
        kernel = CudaKernel.of(
            "elementwise/map.cu", "map", generated.source, RANK=rank, WIDTH=width, THREADS=_THREADS
        )
        builder.launch_grid_stride(
            kernel, packs, _block_size(builder, packs, _THREADS), generated.argument, shape
        )


def _vector_width(operand_sizes: Sequence[int], result_size: int) -> int:
    """Returns the elements per vector. A wide input among narrow ones may take two loads."""
    narrow = max(result_size, min(operand_sizes, default=1))
    return min(ALIGNMENT // narrow, 2 * ALIGNMENT // max(operand_sizes, default=1), _MAX_WIDTH)


def _block_size(builder: StepBuilder, items: Dim, usual: int) -> int:
    """Returns the threads per block: fewer than `usual` where that would leave SMs idle."""
    each = dims.upper_bound(items) // builder.target.multiprocessors
    return min(max(each // WARP * WARP, WARP), usual)


class InterpretedMap(KernelVariant[MapProblem, None]):
    """One kernel for any chain, so that a compiled model never needs NVRTC."""

    name = "interpreted"

    def declines(self, problem: MapProblem, target: CudaTarget) -> str | None:
        return None if problem.is_interpretable else "the chain is too large"

    def emit(self, problem: MapProblem, config: None, builder: StepBuilder, operands: MapOperands) -> None:
        chain, views, result, sizes, strides = operands
        for tensor, view in zip(chain.results, (result, *extra_results(builder, chain, result)), strict=True):
            interpreter.launch(builder, chain.for_result(tensor), views, view, sizes, strides)


FAMILY = KernelFamily[MapProblem]("map", [PackedMap(), GeneratedMap(), InterpretedMap()], is_tuned=False)


def _select_map_kernel(
    builder: StepBuilder, chain: ElementwiseChain, views: dict[Tensor, StridedView], result: StridedView
) -> None:
    """Coalesces the axes of an elementwise chain's operands, and selects its kernel."""
    order = result.order  # threads follow the result's memory
    walked = [view.broadcast(result.shape).permute(order).strides for view in (*views.values(), result)]
    sizes, strides = coalesce_axes([result.shape[axis] for axis in order], walked)
    sizes, strides = tiled_for_transpose(sizes, strides, result.dtype.itemsize)
    size = dims.product(sizes)
    offsets = [size, *map(functools.partial(_max_offset, sizes), strides)]
    problem = MapProblem(
        is_interpretable=interpreter.supports(chain, views, len(sizes)),
        is_large=dims.upper_bound(size) >= _LARGE,
        is_huge=dims.upper_bound(size) >= _HUGE,
        has_short_offsets=max(map(dims.upper_bound, offsets)) < 1 << 31,
        has_changing_size=not dims.is_static(size),
    )
    select(builder, FAMILY, problem, MapOperands(chain, views, result, sizes, strides))


def _max_offset(sizes: Sequence[Dim], strides: Sequence[Dim]) -> int:
    """Returns an upper bound on any element's offset from the first."""
    spans = ((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return sum(max(dims.upper_bound(span), dims.upper_bound(-span)) for span in spans)


def tiled_for_transpose(
    sizes: list[Dim], strides: list[list[Dim]], itemsize: int
) -> tuple[list[Dim], list[list[Dim]]]:
    """Tiles the iteration space of a transpose, so that a warp reads and writes whole 32-byte sectors."""
    tile, last = max(_SECTOR // itemsize, 2), len(sizes) - 1
    if not 1 < len(sizes) < _RANK_STEP:
        return sizes, strides
    transposed = (each for each in strides if not (dims.same(each[-1], 0) or dims.same(each[-1], 1)))
    axis = next((a for each in transposed for a, step in enumerate(each[:-1]) if dims.same(step, 1)), None)
    if axis is None:
        return sizes, strides
    if dims.always_multiple(sizes[last], tile):
        down, cut = axis, last
    elif dims.always_multiple(sizes[axis], tile) and dims.upper_bound(sizes[last]) >= WARP:
        down, cut = last, axis
    else:
        return sizes, strides

    def tiled(values: list[Dim], between_tiles: Dim, within_tile: Dim) -> list[Dim]:
        return [*values[:axis], *values[axis + 1 : -1], between_tiles, values[down], within_tile]

    tiled_strides = [tiled(each, each[cut] * tile, each[cut]) for each in strides]
    return tiled(sizes, sizes[cut] // tile, tile), tiled_strides
