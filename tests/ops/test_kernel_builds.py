"""The kernels of the general operators, on the oldest and the newest GPUs."""

import pytest

from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.reduction_sources import stored_type
from gpurt.backends.cuda.ops.reductions import kernel_with_reduce_op, reduction_kernel
from gpurt.dtypes import BFLOAT16, FLOAT32, INT8, INT32

KERNELS = [
    CudaKernel.of(
        "sorting/bitonic_sort.cu",
        "sort_tiles",
        '#include "sorting/merge.cu"',
        T=BFLOAT16,
        MAX_TILE=1024,
        THREADS=256,
    ),
    CudaKernel.of("indexing/scatter.cu", "scatter", THREADS=256),
    CudaKernel.of("indexing/concat.cu", "concat", THREADS=256, PARTS=8, RANK=4, AT_ONCE=4),
    kernel_with_reduce_op(
        "indexing/segment_reduce.cu", "segment_reduce", "sum", BFLOAT16, Index=INT32, THREADS=256, AT_ONCE=8
    ),
    CudaKernel.of("linalg/determinant.cu", "determinant", MAX_WARPS=32),
    CudaKernel.of("linalg/inverse.cu", "inverse", MAX_WARPS=32),
    CudaKernel.of("sampling/philox.cu", "random_bits", THREADS=256, WORDS=4),
    CudaKernel.of("sorting/non_max_suppression.cu", "non_max_suppression", THREADS=256),
    CudaKernel.of("linalg/fft.cu", "fourier_radix4", T=FLOAT32, THREADS=256),
    kernel_with_reduce_op("indexing/scatter_reduce.cu", "scatter_reduce", "sum", BFLOAT16, THREADS=256),
    kernel_with_reduce_op("reductions/scan.cu", "scan", "product", INT8, Result=INT8, THREADS=256),
    reduction_kernel("reduce_columns", "sum", stored_type(BFLOAT16)),
]


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_a_kernel_builds_cleanly(kernel, architecture):
    log = compiler.compile_source(kernel.source, architecture).log
    assert "warning" not in log and " 0 bytes spill stores" in log
