"""Lowers bilinear sampling and deformable attention: the host's side of `kernels/indexing/grid_sample.cu`."""

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.plan.bindings import ALIGNMENT
from gpurt.prims import Node
from gpurt.prims.grid_sample import GRID_SAMPLE

_THREADS = 256
_QUERIES_LAST = (0, 2, 3, 1)


@lowers(GRID_SAMPLE)
def lower_grid_sample(builder: StepBuilder, node: Node) -> None:
    """Launches one kernel, which reads any strides. The result has channels last if the images do."""
    x, grid, *weights = map(builder.view, node.operands)
    width = ALIGNMENT // x.dtype.itemsize
    has_vectors = dims.always_multiple(x.shape[-1], width) and x.has_aligned_rows
    result = builder.result(node.outputs[0], None if has_vectors else _QUERIES_LAST)
    types = {"T": x.dtype, "Result": result.dtype}
    kernel = CudaKernel.of("indexing/grid_sample.cu", "grid_sample", THREADS=_THREADS, WIDTH=width, **types)
    operands = [(reads(view), view.strides) for view in (x, grid, *weights)]
    absent = [] if weights else [(None, (0,) * 4)]
    argument = *operands, *absent, (writes(result), result.strides), x.shape, grid.shape[2:4]
    tasks = dims.product(result.shape[:-1]) * dims.ceil_div(dims.upper_bound(x.shape[-1]), width)
    flags = has_vectors, node.attributes["align_corners"], node.attributes["clamps"]
    builder.launch_grid_stride(kernel, tasks, _THREADS, argument, *map(np.bool_, flags))
