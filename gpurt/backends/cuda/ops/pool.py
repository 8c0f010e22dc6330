"""Lowers pooling, and has the window and epilogue helpers that convolutions share with it."""

from collections.abc import Sequence
from enum import IntEnum

from gpurt import dims, dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops import elementwise
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.passes.epilogue_fusion import FUSED_POOL, producer_and_epilogue
from gpurt.backends.cuda.steps import Argument, reads
from gpurt.dims import Dim, Shape
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.elementwise_fusion import ElementwiseChain
from gpurt.plan.views import AxisOrder, StridedView, c_order, channels_last
from gpurt.prims import Node, Tensor
from gpurt.prims.pools import POOL
from gpurt.prims.sliding_window import SlidingWindow

_THREADS = 128
_WIDEST, _PLANES = 8, 4  # the channels of a thread, where they are one vector and where they are strided
_MOST_TAPS_AT_ONCE = 9
_Reduction = IntEnum("_Reduction", ["SUM", "MAX", "ARGMAX"])


def window_argument(window: SlidingWindow[Dim], lengths: Shape) -> Argument:
    """Returns the kernel argument for `kernels/conv/window.cuh`. `lengths` are the input's."""
    fields = (lengths, window.sizes, window.kernel, window.strides, window.dilations, window.pads)
    return tuple(zip(*fields, strict=True))


def is_planar(x: StridedView) -> bool:
    """Whether the view is channels first: its neighbours in memory are pixels, not channels."""
    return not x.follows_order((len(x.shape) - 1, 1))


def by_pixel(builder: StepBuilder, view: StridedView) -> StridedView:
    """Reshapes [images, channels, ...] to [images, pixels, channels]."""
    images, channels, *plane = view.shape
    permuted = view.permute(channels_last(len(view.shape)))
    return builder.reshaped(permuted, (images, dims.product(plane), channels))


def _result_by_pixel(builder: StepBuilder, tensor: Tensor, order: AxisOrder) -> StridedView:
    """Allocates an output as [images, pixels, channels], in C order if `order` cannot be viewed so."""
    images, channels, *plane = tensor.shape
    if builder.strided_result(tensor, order).reshape((images, channels, dims.product(plane))) is None:
        builder.result(tensor, c_order(tensor.rank))
    return by_pixel(builder, builder.view(tensor))


def pixel_epilogue(
    builder: StepBuilder, chain: ElementwiseChain, sums: Tensor, order: AxisOrder
) -> tuple[elementwise.GeneratedChain, list[StridedView]]:
    """Generates the epilogue of a kernel that indexes by pixel. Also returns the views it accesses."""
    operands = elementwise.loaded_operands(builder, chain, sums.shape, [sums])
    views = {tensor: by_pixel(builder, view) for tensor, view in operands}
    result = _result_by_pixel(builder, chain.result, order)

    def is_by_channel(tensor: Tensor) -> bool:
        """Whether it is a per-channel constant, which a kernel reads once for several pixels."""
        has_channels = tensor.constant is not None and tensor.rank >= sums.rank - 1
        return has_channels and dims.same(tensor.size, tensor.shape[1 - sums.rank])

    strides = [view.strides[-1:] if is_by_channel(tensor) else view.strides for tensor, view in views.items()]
    generated = elementwise.generate_chain(builder, chain, views, result, [*strides, result.strides], [sums])
    return generated, [*views.values(), result]


@lowers(POOL)
@lowers(FUSED_POOL)
def lower_pool(builder: StepBuilder, node: Node) -> None:
    pool, chain = producer_and_epilogue(node)
    x, (tensor,) = builder.view(pool.operands[0]), pool.outputs
    epilogue, _ = pixel_epilogue(builder, chain, tensor, builder.formats.following(chain.result, [x]))
    geometry = dict(pool.attributes)
    op = geometry.pop("op")
    window: SlidingWindow[Dim] = SlidingWindow(**geometry)
    (images, channels, *plane), vector = x.shape, min(ALIGNMENT // x.dtype.itemsize, _WIDEST)
    is_vectorized = x.permute(channels_last(len(x.shape))).has_aligned_rows
    is_vectorized &= dims.always_multiple(channels, vector)
    width = vector if is_vectorized else 1 if dims.same(channels, 1) else _PLANES
    rows, columns = _patch(window.kernel, keeps_order=op == "argmax")
    kernel = CudaKernel.of(
        *("conv/pool.cu", "pool", epilogue.source),
        T=x.dtype,
        RANK=window.rank,
        THREADS=_THREADS,
        WIDTH=width,
        VECTORIZED=is_vectorized,
        PATCH_ROWS=rows,
        PATCH_COLUMNS=columns,
        OP=_Reduction[op.upper()],
        **_Reduction.__members__,
    )
    boxes = images * dims.product(window.sizes) * dims.ceil_div(dims.upper_bound(channels), width)
    start = dtypes.widened(x.dtype).type(0 if op == "sum" else dtypes.limits(x.dtype)[0])
    sizes = window_argument(window, tuple(plane)), images, channels, int(is_planar(x))
    builder.launch_grid_stride(
        kernel, boxes, _THREADS, (reads(x), x.strides), *sizes, start, epilogue.argument
    )


def _patch(kernel: Sequence[int], *, keeps_order: bool) -> tuple[int, int]:
    """Returns the rows and columns of window taps that a thread loads at once."""
    *_, rows, columns = (1, *kernel)
    if rows * columns <= _MOST_TAPS_AT_ONCE and not keeps_order:
        return rows, columns
    return 1, dims.ceil_div(columns, dims.ceil_div(columns, _MOST_TAPS_AT_ONCE))
