"""Launches `kernels/gemm/pad_rows.cu`, which aligns rows to 16 bytes for TMA and cp.async."""

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.steps import reads, writes
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.views import StridedView, coalesce_axes

_THREADS = 256
_LEAST_RANK = 3  # so that one kernel serves a batch of images and a single one


def padded_rows(builder: StepBuilder, view: StridedView) -> StridedView:
    """Returns a contiguous copy whose last axis is zero-padded to a multiple of 16 bytes."""
    vector, length = ALIGNMENT // view.dtype.itemsize, int(view.shape[-1])
    if length % vector == 0:
        return builder.copied(view)
    padded = builder.scratch(view.dtype, (*view.shape[:-1], dims.round_up(length, vector)))
    sizes, (strides,) = coalesce_axes(view.shape[:-1], [view.strides[:-1]])
    rank = max(len(sizes) + 1, _LEAST_RANK)
    shape, steps = (*[1] * rank, *sizes, length), (*[0] * rank, *strides, view.strides[-1])
    kernel = CudaKernel.of("gemm/pad_rows.cu", "pad_rows", T=view.dtype, RANK=rank, WIDTH=vector)
    grid = builder.grid_for(padded.size, _THREADS * vector)
    builder.launch(kernel, grid, _THREADS, (reads(view), steps[-rank:]), shape[-rank:], writes(padded))
    return padded
