"""The kernels build for the oldest and the newest GPUs, and keep a real model's state in registers."""

import pytest

from gpurt import dtypes
from gpurt.backends.cuda.driver.compiler import compile_source
from gpurt.backends.cuda.kernel import CudaKernel

HALF = dtypes.BFLOAT16
QWEN = {"KEY_SIZE": 128, "QUERIES": 1, "DECAYS": 1, "DELTA_RULE": True, "TILE": 16, "LANES": 8, "COLUMNS": 32}
KERNELS = [
    CudaKernel.of("recurrent/causal_conv.cu", "causal_conv", T=HALF, THREADS=256),
    CudaKernel.of(
        "recurrent/linear_attention.cu", "linear_attention", Key=HALF, Val=HALF, State=HALF, WIDTH=4, **QWEN
    ),
]


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [75, 120])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_nothing_spills(kernel, architecture):
    assert " 0 bytes stack frame, 0 bytes spill stores" in compile_source(kernel.source, architecture).log
