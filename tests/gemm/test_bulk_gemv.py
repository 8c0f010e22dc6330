"""The GEMV that streams its weights through shared memory, from before the previous kernel ends."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import gpurt
from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.gemm import weights
from gpurt.backends.cuda.steps import reads
from tests import emulator
from tests.builds import build
from tests.gemm.layers import BF16, F16, F32, Layer
from tests.gemm.test_few_rows import random_layer
from tests.support import CUDA, session
from tests.variants import for_every_candidate, forcing

pytestmark = pytest.mark.emulated
SWEEP, SAMPLE = pytest.mark.sweep, pytest.mark.sample


def is_bulk(candidate):
    return candidate.variant.name == "gemv_bulk"


def checked_launch(layer, rows):
    with forcing("gemm", is_bulk), emulator.measure() as measured:
        ours = session(layer.model(), CUDA)
        for seed in range(3):  # the emulator runs the warps in another order each time
            layer.check(ours, rows, seed)
    return measured.launches[-1]


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        (Layer(F16, 2048, 4300, norm="rms", bias=True), 1),  # several tiles to a block, and a ring that wraps
        (Layer(F16, 8736, 20, gated=True), 8),  # panels, split-K, and a short last stage
        (Layer(F16, 5000, 2200, 4, zeros="packed", residual=True), 7),  # several tiles meet each panel
        (Layer(BF16, 576, 7, 4, norm="layer", gated=True), 3),  # fewer steps than warps
        (Layer(F32, 16, 17, norm="skip"), 2),
        pytest.param(Layer(F16, 32, 40_000), 8, marks=SWEEP),  # several waves
    ],
    ids=str,
)
def test_layers(layer, rows):
    launch = checked_launch(layer, rows)
    assert launch.name == "gemv_bulk" and not launch.conflicts


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        pytest.param(Layer(F16, 8704, 20, norm="rms", gated=True), 1, marks=[SWEEP, SAMPLE]),
        pytest.param(Layer(F16, 28672, 20, 4, residual=True), 1, marks=SWEEP),
        pytest.param(Layer(BF16, 14336, 20, 4, 128, "packed", norm="layer"), 4, marks=SWEEP),
        pytest.param(Layer(F32, 4112, 40, bias=True), 4, marks=SWEEP),
    ],
    ids=str,
)
def test_every_candidate(layer, rows):
    offered = for_every_candidate("gemm", lambda: layer.check(session(layer.model(), CUDA), rows))
    assert {"gemv", "gemv_bulk"} <= {candidate.variant.name for candidate in offered}


def random_case(seed):
    """A layer and counts of rows that the kernel takes."""
    layer = random_layer(seed)
    if layer.bits is None:
        layer = dataclasses.replace(layer, k=dims.round_up(layer.k, 32))
    return layer, (1, 2 + seed % (3 if layer.dtype == F32 else 7))


@SWEEP
@pytest.mark.parametrize("seed", range(60))
def test_random_layers(seed):
    layer, row_counts = random_case(seed)
    assert [checked_launch(layer, rows).name for rows in row_counts] == ["gemv_bulk"] * 2


@SWEEP
@pytest.mark.parametrize("seed", range(60))
def test_random_layers_do_not_spill(seed):
    layer, row_counts = random_case(seed)
    with forcing("gemm", is_bulk):
        for rows in row_counts:
            build(layer.model(), layer.feeds(rows), 90, "gemv_bulk")


def test_weights_are_loaded_before_the_previous_kernel_ends():
    """If that kernel made the weights, the emulator must find that their copies race with it."""

    def computed(builder, matmul, form):
        return reads(builder.copied(weights.k_major(builder, matmul.operands[1])))

    layer = Layer(F16, 32, 17)
    with (
        forcing("gemm", is_bulk),
        mock.patch.object(weights, "kernel_argument", computed),
        emulator.expect_fault("dependent launch: read .* races with a write by map"),
    ):
        layer.check(session(layer.model(), CUDA), 1)


def test_a_stalled_ring_fails_the_run():
    """With no producer warp, no stage ever fills."""
    launch = StepBuilder.launch

    def without_producer(builder, kernel, grid, block, *arguments, **options):
        launch(builder, kernel, grid, block - 32, *arguments, **options)

    layer = Layer(F16, 32, 17)
    with (
        forcing("gemm", is_bulk),
        mock.patch.object(StepBuilder, "launch", without_producer),
        emulator.expiring_waits(),
        pytest.raises(gpurt.InvalidArgument, match="timed out"),
    ):
        session(layer.model(), CUDA).run(None, {"x": np.ones((1, 1, 32), F16)})
