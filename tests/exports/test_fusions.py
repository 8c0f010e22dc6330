"""Elementwise work joins the kernel before it: through views, and with several results."""

import math

import numpy as np
import pytest

from gpurt import dims
from gpurt.backends.cuda.aot import compiling
from gpurt.backends.cuda.steps import pointers
from tests.compiled.support import embedded, load
from tests.spatial.networks import Net, launches, lowered
from tests.spatial.support import Dice
from tests.support import CPU, CUDA, MICROSOFT, assert_same, move_caches, oracle_session, session
from tests.tuning.support import open_session
from tests.variants import for_every_candidate, forcing

C = 16
IMAGES = (None, C, None, None)
SHAPES = [(1, C, 5, 7), (2, C, 3, 9), (3, C, 6, 4), (1, C, 1, 1)]
TO_LAST, TO_FIRST = {"perm": [0, 2, 3, 1]}, {"perm": [0, 3, 1, 2]}


def linear(net, x, inputs, outputs):
    return net(
        "Add", net("MatMul", x, net.normal(inputs, outputs, deviation=inputs**-0.5)), net.normal(outputs)
    )


def convnext_block(net, x, channels=C):
    y = net("Transpose", net.conv(x, channels, channels, 7, group=channels), **TO_LAST)
    y = net(
        "Gelu", linear(net, net("LayerNormalization", y, *net.normal(2, channels)), channels, 4 * channels)
    )
    y = net("Mul", linear(net, y, 4 * channels, channels), net.normal(channels))
    return net("Add", x, net("Transpose", y, **TO_FIRST))


def vocoder_block(net, x):
    for _ in range(2):
        y = net("LeakyRelu", net.conv(net("LeakyRelu", x, alpha=0.1), C, C, 3), alpha=0.1)
        x = net("Add", net.conv(y, C, C, 3), x)
    return x


def as_tokens(net, x):
    return net("Transpose", net("Reshape", x, [0, C, -1]), perm=[0, 2, 1])


def swish_of_tokens(net, x):
    """The view has two readers, and an operand is broadcast along the axes that the reshape merges."""
    y = as_tokens(net, net.conv(x, C, C))
    return net("Mul", net("Mul", y, net("Sigmoid", y)), net.normal(C))


def tokens_as_a_residual(net, x):
    y = linear(net, as_tokens(net, x), C, C)
    return net("Tanh", net("Add", x, net("Reshape", net("Transpose", y, perm=[0, 2, 1]), net("Shape", x))))


def preactivated_mlp(net, x):
    y = linear(net, as_tokens(net, x), C, C)
    return net("Add", y, linear(net, net("Tanh", y), C, C))


def three_activations(net, x):
    y = net.conv(x, C, C)
    return net("Concat", *(net.conv(net(op, y), C, C) for op in ("Tanh", "Abs", "Sigmoid")), axis=1)


def scaled_by_image(net, x):
    """Part of the chain is smaller than its result."""
    gate = net("Sigmoid", net("Reshape", net("GlobalAveragePool", x), [0, 1, C]))
    return net("Mul", as_tokens(net, net.conv(x, C, C)), gate)


def split(net, x, axis, width):
    return [net("Slice", x, [start], [start + width], [axis]) for start in (0, width)]


def geglu(net, x):
    value, gate = split(net, linear(net, as_tokens(net, x), C, 4 * C), -1, 2 * C)
    return net("Mul", value, net("Gelu", gate))


def detector_block(net, x):
    """The halves of one tensor, a residual and a pool all end in one concat."""
    first, second = split(net, net.conv(x, C, 2 * C), 1, C)
    y = net("Add", net.conv(second, C, C, 3), second)
    pooled = net("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4)
    return net.conv(net("Concat", first, second, y, pooled, axis=1), 4 * C, C)


def unet_joint(net, x):
    """The skipped tensor has another reader, and the nearest upsampling is the one copy."""
    factors = np.float32([1, 1, 2, 2])
    skipped = net("ConvTranspose", x, net.normal(C, C, 2, 2) / 4, strides=[2, 2])
    low = net.conv(net("InstanceNormalization", skipped, *net.normal(2, C)), C, C, 3, 2)
    upsampled = [net("Resize", low, "", factors, mode=mode) for mode in ("nearest", "linear")]
    return net.conv(net("Concat", *upsampled, skipped, axis=1), 3 * C, C)


def joined_twice(net, x):
    y, narrow = net.conv(x, C, C), net.conv(x, C, 3)
    z = net.conv(net("Concat", y, y, narrow, x, net.conv(x, C, 5), axis=1), 3 * C + 8, C)
    return net.conv(net("Concat", z, y, axis=1), 2 * C, C)


def padded_and_trimmed(net, x):
    y = net.conv(net("Pad", x, [0, 0, 5, 0, 0, 0, 2, 4]), C, C, 3, 2)
    return net("Tanh", net("Slice", y, [0, 0], [-2, -1], [2, 3]))


def padded_with_ones(net, x):
    return net.conv(net("Pad", x, [0, 0, 1, 0, 0, 0, 0, 0], net.dtype(1)), C, C, 3, group=C)


# With the elementwise and concat kernels that each still needs.
BLOCKS = {
    convnext_block: 0,
    vocoder_block: 0,
    swish_of_tokens: 0,
    tokens_as_a_residual: 0,
    preactivated_mlp: 0,
    three_activations: 1,
    scaled_by_image: 1,  # the pool's quotient
    geglu: 0,
    detector_block: 0,
    unet_joint: 2,  # and the instance norm's
    joined_twice: 2,
    padded_and_trimmed: 0,
    padded_with_ones: 1,
}
for_each_block = pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.__name__)


def after_a_convolution(block, dtype):
    net = Net(dtype)
    return net.model(IMAGES, block(net, net.conv("x", C, C)))


def with_own_gemms():
    return forcing("gemm", lambda candidate: candidate.variant.name != "cublaslt")


def assert_matches(block, dtype, tolerance, shapes=SHAPES, opened=None):
    """onnxruntime computes in float32, from the same weights."""
    model, oracle = after_a_convolution(block, dtype), after_a_convolution(block, np.float32)
    ours = opened(model) if opened else session(model, CUDA)
    for shape in shapes:
        x = Dice(0).normal(*shape, dtype=np.float16)
        x[2:] = np.nan
        (expected,) = oracle_session(oracle).run(None, {"x": x.astype(np.float32)})
        assert_same(ours.run(None, {"x": x.astype(dtype)}), [expected.astype(dtype)], tolerance, tolerance)


@for_each_block
def test_no_chain_is_a_pass_of_its_own(block):
    with with_own_gemms():
        lowering = lowered(after_a_convolution(block, np.float16), {"x": np.zeros(SHAPES[0], np.float16)})
    assert len(launches(lowering, "map") + launches(lowering, "concat")) == BLOCKS[block]


@pytest.mark.sweep
@for_each_block
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-2), (np.float32, 1e-4)])
def test_fused_blocks_are_right(block, dtype, tolerance):
    assert_matches(block, dtype, tolerance)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "block"),
    [
        ("gemm", preactivated_mlp),
        ("gemm", tokens_as_a_residual),
        ("conv", vocoder_block),
        ("gemm", geglu),
        ("conv", detector_block),
    ],
)
def test_every_variant_runs_such_an_epilogue(family, block):
    for_every_candidate(family, lambda: assert_matches(block, np.float16, 2e-2, SHAPES[::2]))


@pytest.mark.sweep
@pytest.mark.parametrize("block", [tokens_as_a_residual, preactivated_mlp, detector_block, vocoder_block])
def test_the_tuner_finds_that_all_candidates_agree(block, monkeypatch, tmp_path):
    move_caches(monkeypatch, tmp_path, "tuning")
    ours = open_session(after_a_convolution(block, np.float16), tuning="exhaustive")
    ours.run(None, {"x": Dice(0).normal(*SHAPES[0], dtype=np.float16)})
    choices = ours.explain().plans[0].choices
    assert any(choice.microseconds for choice in choices)
    assert not [choice.rejected for choice in choices if choice.rejected]


@pytest.mark.parametrize("block", [padded_and_trimmed, padded_with_ones, detector_block])
def test_the_rewrites_that_numpy_shares(block):
    assert_matches(block, np.float32, 1e-4, opened=lambda model: session(model, CPU))


@pytest.mark.sweep
def test_a_compiled_model_without_the_fused_kernel_still_gives_each_result(monkeypatch):
    listed = compiling.list_kernels

    def with_one_result(*arguments):
        kernels = listed(*arguments)
        return kernels._replace(sources={each for each in kernels.sources if "result1" not in each})

    monkeypatch.setattr(compiling, "list_kernels", with_one_result)
    net = Net()
    y = net("Abs", net.conv("x", C, C))
    model = net.model(SHAPES[0], y, net("Tanh", y))
    ours, feeds = load(embedded(model)), {"x": Dice(0).normal(*SHAPES[0])}
    assert_same(ours.run(None, feeds), oracle_session(model).run(None, feeds), atol=1e-5)
    assert [step.partition("<")[0] for step in ours.explain().plans[0].steps[1:]] == ["map", "map"]


@pytest.mark.parametrize("rows", [2, pytest.param(40, marks=pytest.mark.sweep)])
def test_a_gate_is_split_from_quantized_weights(rows):
    net, blocks = Net(), (4 * C, 2)
    values, zeros = (net.rng.integers(256, size=size, dtype=np.uint8) for size in ((*blocks, 16), blocks[0]))
    sizes = {"K": 64, "N": 4 * C, "bits": 4, "block_size": 32}
    y = net("MatMulNBits", "x", values, net.normal(8 * C) / 16, zeros, domain=MICROSOFT, **sizes)
    value, gate = split(net, y, -1, 2 * C)
    model, feeds = (
        net.model((None, 64), net("Mul", value, net("Tanh", gate))),
        {"x": Dice(0).normal(rows, 64)},
    )
    ours = session(model, CUDA)
    assert_same(ours.run(None, feeds), oracle_session(model).run(None, feeds), rtol=1e-4, atol=1e-4)
    assert "matrices=2" in ours.explain().plans[0].choices[0].problem


@pytest.mark.parametrize("blocks", [1, 3])
def test_a_convnext_block_writes_seven_times_its_input(blocks):
    net, shape, x = Net(np.float16), (1, 96, 56, 56), "x"
    for _ in range(blocks):
        x = convnext_block(net, x, 96)
    steps = lowered(net.model(shape, x), {"x": np.zeros(shape, np.float16)}).steps
    written = sum(
        dims.upper_bound(each.buffer.nbytes) for step in steps for each in pointers(step) if each.writes
    )
    assert written <= blocks * 7 * 2 * math.prod(shape)
