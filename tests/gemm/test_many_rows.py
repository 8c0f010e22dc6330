"""The `mma.sync` GEMM, and every candidate of the GEMM family."""

import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests import emulator
from tests.gemm.layers import BF16, F16, F32, Layer, assert_close
from tests.support import CUDA, session
from tests.variants import for_every_candidate, forcing

SWEEP, SAMPLE = pytest.mark.sweep, pytest.mark.sample


@pytest.fixture
def without_wgmma():
    """Plans choose as on any other GPU than Hopper."""
    with forcing("gemm", lambda candidate: candidate.variant.name != "wgmma_gemm"):
        yield


def kernels(ours):
    return [step.partition("<<<")[0] for step in ours.explain().plans[0].steps]


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        (Layer(F16, 1096, 70, gated=True, bias=True), 9),  # it ends within a step, and its K is split
        (Layer(F16, 1000, 150, 4, 128, "packed", residual=True), 70),
        *(
            pytest.param(*case, marks=SWEEP)
            for case in [
                (Layer(F16, 8, 1), 16),
                (Layer(BF16, 2080, 131, residual=True), 32),
                (Layer(F16, 2048, 99, 4, gated=True), 17),
                (Layer(BF16, 576, 65, 4, 64, "packed", gated=True), 200),
                (Layer(F16, 328, 40, 8, 16, "float", bias=True), 33),
                (Layer(BF16, 704, 40, 8, 256), 12),
                (Layer(F16, 600, 40, 2, 32, "packed"), 20),
            ]
        ),
    ],
    ids=str,
)
def test_a_layer_is_one_kernel(layer, rows, without_wgmma):
    ours = session(layer.model(), CUDA)
    layer.check(ours, rows)
    assert kernels(ours) == ["mma_gemm"]


def test_rows_and_their_nans_stay_apart_and_results_repeat_exactly():
    layer = Layer(F16, 1096, 70, gated=True, bias=True)
    ours, feeds = session(layer.model(), CUDA), layer.feeds(9)
    expected = layer.expected(feeds)
    feeds["x"][0, 8, 0] = np.nan  # just past the end of the row before it
    results = [ours.run(None, feeds)[0] for _ in range(4)]
    assert np.isnan(results[0][0, 8]).all()
    assert_close(results[0][:, :8], expected[:, :8], F16)
    assert len({result.tobytes() for result in results}) == 1


@SWEEP
@SAMPLE
def test_replay_with_changing_rows():
    layer = Layer(F16, 1024, 40, 4, norm="rms", gated=True)
    ours = session(layer.model(), CUDA)
    for seed, rows in enumerate([9, 12, 16, 10, 17, 32, 33, 64, 40, 65, 128, 70, 129, 256, 1025, 257, 11]):
        layer.check(ours, rows, seed)


@SWEEP
@pytest.mark.parametrize(
    ("layer", "rows"),
    [(Layer(F16, 128, 20, 4), 1025), (Layer(F32, 128, 20, 4), 9), (Layer(F16, 77, 20, 4), 9)],
)
def test_weights_are_expanded_only_for_very_many_rows_or_without_the_kernel(layer, rows, without_wgmma):
    ours = session(layer.model(), CUDA)
    layer.check(ours, rows)
    assert kernels(ours)[0] == "dequantize"


@SWEEP
@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        pytest.param(Layer(F16, 2048, 210, 4, zeros="packed", gated=True), 70, marks=SAMPLE),
        (Layer(F16, 2048, 140, 4, residual=True), 16),
        (Layer(BF16, 2048, 140, 8, bias=True), 32),
        (Layer(F16, 1024, 140, gated=True), 30),
        (Layer(F16, 256, 200, 4, residual=True), 1025),
        (Layer(F16, 14336, 20, norm="layer", bias=True), 1),
        (Layer(F16, 32768, 20, 4, norm="rms", gated=True), 3),
        (Layer(F32, 2500, 20, residual=True), 8),
    ],
    ids=str,
)
def test_every_candidate_is_right(layer, rows):
    tried = for_every_candidate("gemm", lambda: layer.check(session(layer.model(), CUDA), rows))
    assert len({candidate.variant for candidate in tried}) > 1


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        (Layer(F16, 1096, 70, gated=True, bias=True), 9),
        (Layer(F16, 1000, 150, 4, 128, "packed", residual=True), 70),
        *(
            pytest.param(Layer(F16, 1024, 128, bits, zeros="packed"), rows, marks=SWEEP)
            for bits, rows in itertools.product([None, 4, 8], [4, 16, 32])
        ),
    ],
    ids=str,
)
def test_tensor_cores_multiply_with_no_bank_conflict(layer, rows, without_wgmma):
    with emulator.measure() as measured:
        layer.check(session(layer.model(), CUDA), rows)
    (launch,) = measured.launches
    assert launch.mma_instructions * 16 * 8 * 16 >= rows * layer.k * layer.columns
    assert not launch.conflicts


@SWEEP
def test_weights_that_are_fed_are_dequantized_and_the_plan_says_why():
    layer = Layer(F16, 64, 8, 4)
    model, feeds = layer.model(), layer.feeds(2)
    expected = layer.expected(feeds)
    values = model.graph.initializer[0]
    feeds[values.name] = numpy_helper.to_array(values)
    model.graph.input.append(helper.make_tensor_value_info(values.name, values.data_type, values.dims))
    model.graph.initializer.remove(values)
    ours = session(model, CUDA)
    assert_close(ours.run(None, feeds)[0], expected, F16)
    assert any("weights are not constant" in note for note in ours.explain().plans[0].notes)
