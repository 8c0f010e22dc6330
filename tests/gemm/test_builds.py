"""The kernels on other GPUs than the one at hand."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.builds import build
from tests.gemm.layers import BF16, F16, F32, Layer
from tests.gemm.test_few_rows import random_layer
from tests.ops import test_moe
from tests.support import single_node

SWEEP, SAMPLE = pytest.mark.sweep, pytest.mark.sample


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_every_kernel_builds(architecture):
    for layer, rows in [
        (Layer(F16, 4096, 16, bits=4, norm="skip", gated=True), 1),
        (Layer(BF16, 14336, 16, residual=True), 16),
        (Layer(F16, 4096, 16, bits=4, zeros="packed"), 17),
    ]:
        build(layer.model(), layer.feeds(rows), architecture)
    build(*single_node("MatMul", *np.ones((2, 3, 3), np.int64)), architecture)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("rows", [1, 4, 8, 32])
@pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        pytest.param(F16, None, marks=[SWEEP, SAMPLE]),
        pytest.param(F16, 4, marks=[SWEEP, SAMPLE]),
        *(pytest.param(dtype, bits, marks=SWEEP) for dtype in (BF16, F32) for bits in (None, 4)),
    ],
    ids=str,
)
def test_the_layers_of_an_8b_model_do_not_spill(architecture, rows, dtype, bits):
    for layer in [
        Layer(dtype, 4096, 16, bits, norm="skip", gated=True),
        Layer(dtype, 14336, 16, bits, residual=True),
    ]:
        build(layer.model(), layer.feeds(min(rows, 8) if dtype == F32 else rows), architecture)


@SWEEP
@pytest.mark.parametrize("seed", range(60))
def test_random_layers_do_not_spill(seed):
    layer = random_layer(seed)
    is_pipelined = layer.dtype != F32 and layer.k % 8 == 0
    many = 9 + (seed if layer.bits else seed % 24)
    for rows, architecture in [(1, 90), (8, 80), (many if is_pipelined else 4, 90)]:
        build(layer.model(), layer.feeds(rows), architecture)


@SWEEP
@pytest.mark.parametrize(("count", "architecture"), [(1, 80), (16, 90)])
def test_experts_do_not_spill(count, architecture):
    (model, feeds), _ = test_moe.qmoe(*test_moe.tokens(count, dtype=F16), has_zeros=True, inner=2048)
    build(model, feeds, architecture)


@pytest.mark.emulated
@SWEEP
@SAMPLE
def test_sm_75_has_its_own_paths(tmp_path):
    """It has half the staging memory, a shorter `mma`, and bfloat16 in neither that nor cuBLASLt."""
    script = tmp_path / "turing.py"
    script.write_text("""
from tests.gemm.layers import BF16, F16, Layer
from tests.support import CUDA, session

for layer, rows in [(Layer(F16, 2304, 20, 4), 11), (Layer(BF16, 200, 20, 4), 3), (Layer(BF16, 40, 20), 17)]:
    layer.check(session(layer.model(), CUDA), rows)
""")
    command = [sys.executable, "-m", "tests.emulator", "--arch", "sm_75", "-m", "turing"]
    root = Path(__file__).parents[2]
    subprocess.run(command, cwd=root, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
