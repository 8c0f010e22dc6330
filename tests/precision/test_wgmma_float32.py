"""float32 on the wgmma main loop is as accurate as on CUDA cores, and has the same infinities and NaNs."""

import numpy as np
import pytest

import gpurt
from gpurt.backends.cuda.ops.wgmma.tiling import WgmmaConfig
from tests.precision.test_split_tf32 import CUDA_CORES, LARGEST, exact, operands, pointwise, run_with
from tests.support import CUDA
from tests.wgmma import name_of, on_wgmma, skip_without_wgmma

SWEEP = pytest.mark.sweep


def on_tensor_cores(x, weights, config=None, options=None):
    skip_without_wgmma()
    model = pointwise(weights).SerializeToString()
    with on_wgmma("conv", config or WgmmaConfig(32, 64, ping_pong=True)):
        return gpurt.InferenceSession(model, providers=[(CUDA, options or {})]).run(None, {"x": x[None]})[0][
            0
        ]


@pytest.mark.parametrize("is_positive", [False, True])
@pytest.mark.parametrize("k", [16, 32, 128, 2048, pytest.param(16384, marks=SWEEP)])
def test_the_error_is_within_twice_that_of_cuda_cores(k, is_positive):
    """Both split K as they would by default. With positive operands, the bias of truncation never cancels."""
    skip_without_wgmma()
    x, weights = operands(k, is_positive)
    ours, theirs = (
        run_with(variant, x, weights) - exact(x, weights) for variant in ("wgmma_conv", CUDA_CORES)
    )
    assert np.linalg.norm(ours) <= 2 * np.linalg.norm(theirs)
    assert np.abs(ours).max() <= 2 * np.abs(theirs).max()


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, LARGEST, -LARGEST, 2.0**93, 1e30])
def test_infinities_and_nans_are_those_of_cuda_cores(value, swaps):
    """The value meets zero, and factors whose low part is zero, positive and negative."""
    first, second = operands(64)
    first[3, 5] = value
    second[:6, 5] = [0, 1, -1, 1 + 2**-20, 1 - 2**-20, 1e30]
    x, weights = (second, first) if swaps else (first, second)
    ours, theirs = on_tensor_cores(x, weights), run_with(CUDA_CORES, x, weights)
    with np.errstate(all="ignore"):
        expected = exact(x, weights).astype(np.float32)
    for other in (theirs, expected):
        np.testing.assert_allclose(ours, other, rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize(
    "exponents",
    [(-147, 60), (-137, 80), (60, -140), (-126, 0), (-70, -70), (126, -126), (-126, 126), (60, 60), (40, 40)],
    ids=str,
)
def test_the_ends_of_the_range_survive(exponents):
    x, weights = map(np.ldexp, operands(64, is_positive=True), exponents)
    smallest = np.finfo(np.float32).smallest_subnormal
    np.testing.assert_allclose(on_tensor_cores(x, weights), exact(x, weights), rtol=5e-7, atol=4 * smallest)


@SWEEP
@pytest.mark.parametrize(
    "config", [WgmmaConfig(32, 64, ping_pong=True), WgmmaConfig(256, 128), WgmmaConfig(64, 256)], ids=name_of
)
def test_use_tf32_rounds_the_operands_to_nearest(config):
    rng = np.random.default_rng(0)
    x, weights = rng.random((config.m + 3, 200), np.float32), rng.random((config.n + 4, 200), np.float32)

    x, weights = ((each.view(np.uint32) | 1).view(np.float32) for each in (x, weights))  # no ties

    def to_tf32(array):
        return ((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)

    expected = exact(to_tf32(x), to_tf32(weights))
    assert np.abs(expected / exact(x, weights) - 1).max() > 4e-5
    np.testing.assert_allclose(on_tensor_cores(x, weights, config, {"use_tf32": "1"}), expected, rtol=4e-6)
