"""Channels stay last between convolutions, and that never costs a launch."""

from unittest import mock

import numpy as np
import pytest

from gpurt.backends.cuda.passes import pipeline
from gpurt.backends.cuda.passes.memory_format import MemoryFormats
from tests.spatial.networks import Net, gathering, launches, lowered, mobilenet
from tests.spatial.support import Dice
from tests.support import CUDA, MICROSOFT, assert_same, oracle_session, session

IMAGES = (None, 8, None, None)
SHAPES = [(1, 8, 6, 4), (2, 8, 4, 8), (3, 8, 10, 6), (2, 8, 8, 4)]


def resized(net, x, factor, mode):
    return net("Resize", x, "", np.float32([1, 1, factor, factor]), mode=mode)


def shuffled(net, x):
    halves = net(
        "Reshape", x, net("Concat", net("Shape", x, end=1), [2, 4], net("Shape", x, start=2), axis=0)
    )
    return net("Reshape", net("Transpose", halves, perm=[0, 2, 1, 3, 4]), net("Shape", x))


def normalized_by_pixel(net, x):
    y = net("LayerNormalization", net("Transpose", x, perm=[0, 2, 3, 1]), net.normal(8))
    return net("Transpose", y, perm=[0, 3, 1, 2])


# Each keeps eight channels.
KEEP_THE_FORMAT = {
    "chain": lambda net, x: net("Mul", net("Relu", x), x),
    "max pool": lambda net, x: net("MaxPool", x, kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
    "average pool": lambda net, x: net("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
    "global pool": lambda net, x: net("Mul", x, net("GlobalAveragePool", x)),
    "channel mean": lambda net, x: net("Mul", x, net("ReduceMean", x, [1])),
    "join": lambda net, x: net("Concat", net("Slice", x, [4], [8], [1]), net.conv(x, 8, 4), axis=1),
    "repeat": lambda net, x: resized(net, x, 2, "nearest"),
    "nearest": lambda net, x: resized(net, x, 1.5, "nearest"),
    "linear": lambda net, x: resized(net, x, 1.5, "linear"),
    "zeros": lambda net, x: net("Pad", x, [0, 0, 1, 0, 0, 0, 1, 2]),
    "reflect": lambda net, x: net("Pad", x, [0, 0, 1, 2, 0, 0, 0, 1], mode="reflect"),
    "flip": lambda net, x: net("Slice", x, [-1], [-99], [3], [-1]),
    "depthwise": lambda net, x: net.conv(x, 8, 8, 3, group=8),
    "transposed": lambda net, x: net("ConvTranspose", x, net.normal(8, 8, 2, 2) / 4, strides=[2, 2]),
    "shuffle": shuffled,
    "layer norm": normalized_by_pixel,
    "instance norm": lambda net, x: net("InstanceNormalization", x, *net.normal(2, 8)),
}
NEED_PLANES = {
    "softmax": lambda net, x: net("Softmax", x),
    "row sums": lambda net, x: net("Add", x, net("ReduceSum", x, [3])),
    "swap": lambda net, x: net("Transpose", x, perm=[0, 1, 3, 2]),
    "flatten": lambda net, x: net("Reshape", net("Relu", net("Flatten", x)), net("Shape", x)),
}


def between_convolutions(name):
    net = Net()
    return net.model(IMAGES, net.conv((KEEP_THE_FORMAT | NEED_PLANES)[name](net, net.conv("x", 8, 8)), 8, 8))


def random_network(seed):
    """Some values have several readers, and some are outputs too."""
    dice, net = Dice(seed), Net(seed=seed)
    layers = [*KEEP_THE_FORMAT.values(), *NEED_PLANES.values(), *[lambda net, x: net.conv(x, 8, 8)] * 8]
    values = [net.conv("x", 8, 8)]
    for _ in range(5):
        values.append(dice.pick(*layers)(net, dice.pick(*values[-2:])))
    return net.model(IMAGES, *{values[-1], values[-2], dice.pick(*values)})


def assert_matches(model, shapes, dtype=np.float32, tolerance=1e-4):
    ours, oracle = session(model, CUDA), oracle_session(model)
    for shape in shapes:
        feeds = {"x": Dice(0).normal(*shape, dtype=dtype)}
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), rtol=tolerance, atol=tolerance)


def steps_in_c_order(model, feeds):
    with mock.patch.object(pipeline, "MemoryFormats", lambda *_: MemoryFormats((), ())):
        return lowered(model, feeds).steps


@pytest.mark.parametrize("name", KEEP_THE_FORMAT)
def test_only_the_first_convolution_reads_planes(name):
    model, feeds = between_convolutions(name), {"x": np.zeros(SHAPES[1], np.float32)}
    lowering = lowered(model, feeds)
    assert gathering(lowering) == [0]
    assert len(lowering.steps) <= len(steps_in_c_order(model, feeds))


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(5, 150))]
)
def test_no_format_costs_a_launch(seed):
    model, feeds = random_network(seed), {"x": np.zeros(SHAPES[seed % 2], np.float32)}
    assert len(lowered(model, feeds).steps) <= len(steps_in_c_order(model, feeds))


@pytest.mark.sweep
@pytest.mark.parametrize("name", KEEP_THE_FORMAT | NEED_PLANES)
def test_each_layer_between_convolutions(name):
    assert_matches(between_convolutions(name), SHAPES)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(8))
def test_random_networks(seed):
    assert_matches(random_network(seed), SHAPES[:3])


def as_tensorflow_exports(net):
    def conv(x):
        return net("Transpose", net.conv(net("Transpose", x, perm=[0, 3, 1, 2]), 8, 8, 3), perm=[0, 2, 3, 1])

    return conv(conv("x"))


def with_nhwc_conv(net):
    def conv(x):
        return net("NhwcConv", x, net.normal(8, 3, 3, 8), domain=MICROSOFT)

    return conv(conv("x"))


@pytest.mark.parametrize("build", [as_tensorflow_exports, with_nhwc_conv])
def test_a_model_with_channels_last_copies_nothing(build):
    net = Net()
    lowering = lowered(
        net.model((None, None, None, 8), build(net)), {"x": np.zeros((2, 6, 7, 8), np.float32)}
    )
    assert len(lowering.steps) == len(launches(lowering, "implicit_gemm")) == 2
    assert gathering(lowering) == []


@pytest.mark.sweep
def test_a_model_with_channels_last_is_right():
    net = Net()
    assert_matches(net.model((None, None, None, 8), as_tensorflow_exports(net)), [(2, 6, 7, 8), (3, 1, 5, 8)])


def audio_stem():
    """Two convolutions, whose frames a transformer then takes."""
    net = Net()
    x = net("Relu", net.conv(net("Relu", net.conv("x", 8, 16, 3, rank=1)), 16, 16, 3, 2, rank=1))
    frames = net("LayerNormalization", net("Transpose", x, perm=[0, 2, 1]), net.normal(16))
    return net.model((None, 8, None), frames)


def test_frames_of_audio_reach_a_norm_without_a_copy():
    lowering = lowered(audio_stem(), {"x": np.zeros((2, 8, 50), np.float32)})
    assert [step.kernel.name for step in lowering.steps] == ["implicit_gemm", "implicit_gemm", "normalize"]
    assert gathering(lowering) == [0]


@pytest.mark.sweep
def test_an_audio_stem_is_right():
    assert_matches(audio_stem(), [(2, 8, 50), (1, 8, 1), (3, 8, 131)])


@pytest.mark.parametrize(
    ("op_type", "kernel"),
    [
        ("AveragePool", 3),
        pytest.param("AveragePool", 11, marks=pytest.mark.sweep),
        pytest.param("MaxPool", 3, marks=pytest.mark.sweep),
        pytest.param("MaxPool", 5, marks=pytest.mark.sweep),
    ],
)
def test_a_pool_reads_vectors_and_takes_the_chain_after_it(op_type, kernel):
    net = Net()
    pooled = net(op_type, net.conv("x", 8, 8), kernel_shape=[kernel] * 2, pads=[kernel // 2] * 4)
    model = net.model(IMAGES, net.conv(net("Relu", net.batch_norm(pooled, 8)), 8, 8))
    assert_matches(model, [(2, 8, 4, 13)])
    lowering = lowered(model, {"x": np.zeros((2, 8, 4, 13), np.float32)})
    assert "VECTORIZED = true" in lowering.steps[1].kernel.source and len(lowering.steps) == 3


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_mobile_network_has_a_launch_for_each_layer(dtype):
    lowering = lowered(mobilenet(dtype), {"x": np.zeros((1, 3, 224, 224), dtype)})
    assert gathering(lowering) == [0]
    assert len(launches(lowering, "depthwise_conv")) == 2
    assert len(lowering.steps) == 9 + 3  # the pool's sum, its quotient, and the gate's product


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 5e-3), (np.float32, 1e-4)])
def test_a_mobile_network_is_right(dtype, tolerance):
    """At the last size, several blocks share each of the global pool's sums."""
    shapes = [(1, 3, 9, 22), (2, 3, 12, 7), (1, 3, 90, 70)]
    assert_matches(mobilenet(dtype), shapes, dtype, tolerance)


def test_a_chain_and_the_padding_of_two_axes_are_written_once():
    net = Net()
    model = net.model(IMAGES, net("Pad", net("Relu", "x"), np.int64([0, 0, 1, 2, 0, 0, 0, 1])))
    assert_matches(model, SHAPES[:2])
    assert len(lowered(model, {"x": np.zeros(SHAPES[1], np.float32)}).steps) == 1 + 2  # and two borders


@pytest.mark.sweep
def test_a_dense_block_copies_nothing():
    net = Net()
    x = net.conv("x", 8, 8)
    for channels in (8, 16, 24):
        x = net("Concat", x, net.conv(x, channels, 8, 3), axis=1)
    model = net.model(IMAGES, net.conv(x, 32, 8))
    assert_matches(model, SHAPES)
    assert len(lowered(model, {"x": np.zeros(SHAPES[1], np.float32)}).steps) == 5
