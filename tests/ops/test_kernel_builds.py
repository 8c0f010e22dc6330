"""The kernels of the general operators, on the oldest and the newest GPUs."""

import pytest

from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.kernel import Kernel
from gpurt.backends.cuda.ops.reduction_sources import stored_type
from gpurt.backends.cuda.ops.reductions import kernel_with_reduce_op, reduction_kernel
from gpurt.dtypes import BFLOAT16, FLOAT32, INT8

KERNELS = [
    Kernel.of(
        "sorting/tiles.cu",
        "sort_tiles",
        '#include "sorting/merge.cu"',
        T=BFLOAT16,
        MAX_TILE=1024,
        THREADS=256,
    ),
    Kernel.of("scatter.cu", "scatter", THREADS=256),
    Kernel.of("determinant.cu", "determinant", MAX_WARPS=32),
    Kernel.of("random.cu", "random_bits", THREADS=256, WORDS=4),
    Kernel.of("suppress.cu", "non_max_suppression", THREADS=256),
    Kernel.of("fourier.cu", "fourier_radix4", T=FLOAT32, THREADS=256),
    kernel_with_reduce_op("scatter_reduce.cu", "scatter_reduce", "sum", BFLOAT16, THREADS=256),
    kernel_with_reduce_op("scan.cu", "scan", "product", INT8, Result=INT8, THREADS=256),
    reduction_kernel("reduce_columns", "sum", stored_type(BFLOAT16)),
]


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_a_kernel_builds_cleanly(kernel, architecture):
    log = compiler.compile_source(kernel.source, architecture).log
    assert "warning" not in log and " 0 bytes spill stores" in log
