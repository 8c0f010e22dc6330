"""Every way to compute a convolution gives the same answer, with no bank conflict."""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import gpurt
from gpurt.backends.cuda import lowering as cuda_lowering
from tests import emulator
from tests.spatial.networks import Net, gathering, launches, lowered
from tests.spatial.support import Dice, correlate
from tests.support import CUDA, assert_same, oracle_session, session
from tests.variants import for_every_candidate

pytestmark = pytest.mark.sweep


def layer(dtype, weights, *, is_planar=False, op_type="Conv", **attributes):
    """Its result has channels last, and so has its input unless `is_planar`."""
    net, rank = Net(dtype), weights.ndim
    x = "x" if is_planar else net("Transpose", "x", perm=[0, rank - 1, *range(1, rank - 1)])
    y = net(op_type, x, weights.astype(dtype), **attributes)
    return net.model([None] * rank, net("Transpose", y, perm=[0, *range(2, rank), 1]))


@contextlib.contextmanager
def on_device(**fields):
    lower = cuda_lowering.lower
    with mock.patch.object(
        cuda_lowering, "lower", lambda plan, device: lower(plan, replace(device, **fields))
    ):
        yield


def whole_numbers(*shape):
    """Their sums are exact in every type."""
    return np.random.default_rng(0).integers(-2, 3, shape)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs", "is_planar", "fields"),
    [
        pytest.param(np.float16, 72, 136, False, {}, marks=pytest.mark.sample),
        (np.float16, 72, 136, False, {"max_shared_bytes": 99 * 1024}),
        (np.float16, 72, 32, False, {}),
        (np.float16, 70, 136, True, {}),
        (np.float16, 3, 64, True, {}),
        (np.float32, 36, 132, False, {}),
        (np.float32, 3, 32, True, {}),
        (np.float32, 36, 132, False, {"use_tf32": True}),
    ],
    ids=str,
)
def test_every_candidate(dtype, inputs, outputs, is_planar, fields):
    """No tile divides the pixels, and no stage divides K."""
    x, weights = whole_numbers(2, inputs, 7, 10), whole_numbers(outputs, inputs, 3, 3)
    expected = np.moveaxis(correlate(x, weights, pads=[1] * 4), 1, -1)
    model = layer(dtype, weights, is_planar=is_planar, pads=[1] * 4)
    feeds = {"x": (x if is_planar else np.moveaxis(x, 1, -1)).astype(dtype)}
    on_tensor_cores = []

    def check():
        with on_device(**fields), emulator.measure() as measured:
            np.testing.assert_array_equal(session(model, CUDA).run(None, feeds)[0], expected)
        *repacking, launch = measured.launches
        assert len(repacking) == (is_planar and launch.name == "wgmma_conv")
        assert not launch.conflicts
        on_tensor_cores.append(bool(launch.mma_instructions or launch.wgmma_instructions))

    candidates = for_every_candidate("conv", check)
    assert len(candidates) > 2
    is_native = dtype == np.float16 or "use_tf32" in fields
    names = [each.variant.name for each in candidates]
    assert on_tensor_cores == [
        name != "direct_conv" and (is_native or "split_tf32" in name or "wgmma" in name) for name in names
    ]


@pytest.mark.emulated
@pytest.mark.parametrize("is_planar", [False, True])
def test_more_tiles_than_blocks(is_planar):
    x, weights = whole_numbers(2, 4, 1500), whole_numbers(8, 4, 2)
    model = layer(np.float32, weights, is_planar=is_planar, dilations=[300])
    feeds = {"x": (x if is_planar else np.moveaxis(x, 1, -1)).astype(np.float32)}
    with on_device(multiprocessors=1), emulator.measure() as measured:
        (y,) = session(model, CUDA).run(None, feeds)
    np.testing.assert_array_equal(y, np.moveaxis(correlate(x, weights, dilations=[300]), 1, -1))
    assert measured.launches[0].grid[1] * 128 < 2 * 1200


def test_only_the_option_rounds_operands_to_tf32():
    dice = Dice(0)
    x, weights = dice.normal(1, 36, 5, 5), dice.normal(32, 36, 3, 3)
    model, feeds = layer(np.float32, weights).SerializeToString(), {"x": np.moveaxis(x, 1, -1).copy()}

    def to_tf32(array):
        return ((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)

    exact, rounded = correlate(x, weights), correlate(to_tf32(x), to_tf32(weights))
    assert np.abs(exact - rounded).max() > 5e-3
    for option, expected in [("0", exact), ("1", rounded)]:
        (y,) = gpurt.InferenceSession(model, providers=[(CUDA, {"use_tf32": option})]).run(None, feeds)
        np.testing.assert_allclose(np.moveaxis(y, -1, 1), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("seed", range(24))
def test_any_window_over_channels_last(seed):
    dice = Dice(seed)
    rank, group, op_type = [1, 2, 3][seed % 3], dice.pick(1, 2), ["Conv", "ConvTranspose"][seed % 2]
    inputs, outputs, kernel = (
        dice.pick(4, 12, 40),
        dice.pick(3, 8, 20),
        dice.ints(1, 4 if rank < 3 else 2, rank),
    )
    window = {
        "strides": dice.ints(1, 3, rank),
        "dilations": dice.ints(1, 3, rank),
        "pads": dice.ints(0, 2, 2 * rank),
    }
    channels = (group * outputs, inputs) if op_type == "Conv" else (group * inputs, outputs)
    model = layer(np.float32, dice.normal(*channels, *kernel), op_type=op_type, group=group, **window)
    ours, oracle = session(model, CUDA), oracle_session(model)
    for _ in range(3):
        plane = (max(3 * taps - 2, 5) + dice.int(0, 6 // rank) for taps in kernel)
        feeds = {"x": dice.normal(dice.int(1, 3), *plane, group * inputs)}
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), rtol=1e-4, atol=2e-4)
    assert gathering(lowered(model, feeds)) == []


def test_integers_with_channels_last():
    rng, net = np.random.default_rng(0), Net(np.uint8)
    x, weights = (
        rng.integers(200, 256, (2, 5, 4, 96), np.uint8),
        rng.integers(100, 128, (8, 96, 3, 3), np.int8),
    )
    model = net.model([None] * 4, net("ConvInteger", net("Transpose", "x", perm=[0, 3, 1, 2]), weights))
    (y,) = session(model, CUDA).run(None, {"x": x})
    np.testing.assert_array_equal(y, correlate(np.moveaxis(x, -1, 1), weights))
    lowering = lowered(model, {"x": x})
    assert launches(lowering, "implicit_gemm") and gathering(lowering) == []


def test_a_phase_that_has_every_tap():
    """With the stride as its dilation, one phase of a transposed convolution has all of K."""
    dice = Dice(0)
    model = layer(np.float32, dice.normal(16, 8, 6), op_type="ConvTranspose", strides=[3], dilations=[3])
    feeds = {"x": dice.normal(1, 9, 16)}
    assert_same(session(model, CUDA).run(None, feeds), oracle_session(model).run(None, feeds), atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "window"),
    [
        ((3, 3), {"pads": [1, 1, 1, 1]}),
        ((2, 5), {"strides": [1, 2], "pads": [0, 3, 2, 1]}),
        ((3,), {"dilations": [3], "pads": [3, 3]}),
        ((4,), {"dilations": [2], "strides": [4]}),
        ((2, 1, 2), {"dilations": [2, 1, 1], "strides": [2, 2, 3]}),
    ],
    ids=str,
)
def test_depthwise_over_channels_last(kernel, window):
    weights = whole_numbers(24, 1, *kernel)
    model = layer(np.float16, weights, group=24, **window)
    ours = session(model, CUDA)
    for images, length in [(1, 7), (2, 22), (3, 9)]:
        x = whole_numbers(images, 24, *[5] * (len(kernel) - 1), length)
        feeds = {"x": np.moveaxis(x, 1, -1).astype(np.float16)}
        expected = correlate(x, weights, group=24, **window)
        np.testing.assert_array_equal(ours.run(None, feeds)[0], np.moveaxis(expected, 1, -1))
    assert launches(lowered(model, feeds), "depthwise_conv")


@pytest.mark.parametrize("channels", [1, 2, pytest.param(4, marks=pytest.mark.sample)])
def test_every_box_of_a_layer_with_thin_groups(channels):
    weights, window = whole_numbers(24, channels, 3, 3), {"group": 24 // channels, "pads": [1] * 4}
    model, x = layer(np.float16, weights, **window), whole_numbers(2, 24, 5, 11)
    feeds, expected = {"x": np.moveaxis(x, 1, -1).astype(np.float16)}, correlate(x, weights, **window)

    def check():
        np.testing.assert_array_equal(session(model, CUDA).run(None, feeds)[0], np.moveaxis(expected, 1, -1))

    assert for_every_candidate("conv", check)[0].variant.name == "depthwise_conv"


@pytest.mark.parametrize("outputs", [pytest.param(16, marks=pytest.mark.sample), 12])
def test_a_cast_to_half_is_a_further_result_of_every_candidate(outputs):
    """With 12 channels, the rows of float32 are whole vectors and those of float16 are not."""
    x, weights, net = whole_numbers(2, 8, 9), whole_numbers(outputs, 8, 3), Net()
    y = net("Relu", net("Conv", net("Transpose", "x", perm=[0, 2, 1]), weights.astype(np.float32)))
    model = net.model(
        [None] * 3, *(net("Transpose", each, perm=[0, 2, 1]) for each in (y, net("Cast", y, to=10)))
    )
    feeds = {"x": np.moveaxis(x, 1, -1).astype(np.float32)}
    expected = np.moveaxis(np.maximum(correlate(x, weights), 0), 1, -1)

    def check():
        wanted = [expected.astype(np.float32), expected.astype(np.float16)]
        assert_same(session(model, CUDA).run(None, feeds), wanted, rtol=0, atol=0)

    assert any(node.startswith("Cast") for node in lowered(model, feeds).steps[0].source.origins)
    for_every_candidate("conv", check)
