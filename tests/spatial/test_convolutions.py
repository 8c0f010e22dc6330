import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import gpurt
from gpurt import errors
from tests import emulator
from tests.spatial.support import BOTH, Dice, compare, correlate, seeds
from tests.support import (
    CPU,
    CUDA,
    MICROSOFT,
    assert_same,
    make_model,
    oracle_session,
    run,
    session,
    single_node,
)

SWEEP = pytest.mark.sweep
BF16 = ml_dtypes.bfloat16


def random_layer(dice, transposed):
    rank, group = dice.pick(1, 2, 2, 3), dice.pick(1, 1, 2, 3)
    inputs, outputs = dice.pick(1, 3, 9, 20), dice.pick(1, 2, 5, 19)
    kernel = dice.ints(1, 4 if rank < 3 else 2, rank)
    attributes = {"group": group, "strides": dice.ints(1, 3, rank)}
    auto_pad = dice.pick(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad:
        attributes["auto_pad"] = auto_pad
    else:
        attributes |= {"pads": dice.ints(0, 2, 2 * rank), "dilations": dice.ints(1, 3, rank)}
    shape = (group * inputs, outputs) if transposed else (group * outputs, inputs)
    weights, bias = dice.normal(*shape, *kernel), dice.pick(None, dice.normal(group * outputs))
    least = [5 if transposed else (taps - 1) * 3 + 1 for taps in kernel]
    images = [
        dice.normal(dice.int(1, 3), group * inputs, *(low + dice.int(0, 12 // rank) for low in least))
        for _ in range(3)
    ]
    return [(x, weights, bias) for x in images], attributes | {"constant": dice.pick((), (1, 2))}


@seeds(50, 16)
def test_conv(provider, seed):
    runs, attributes = random_layer(Dice(seed), transposed=False)
    compare(provider, "Conv", runs, atol=1e-4, **attributes)


@seeds(50, 16)
def test_conv_transpose(provider, seed):
    dice = Dice(seed)
    runs, attributes = random_layer(dice, transposed=True)
    if "auto_pad" not in attributes:
        attributes["output_padding"] = [dice.int(0, stride - 1) for stride in attributes["strides"]]
    elif "SAME" in attributes["auto_pad"]:  # onnxruntime's result is short where the stride passes the kernel
        attributes["strides"] = list(map(min, attributes["strides"], runs[0][1].shape[2:]))
    compare(provider, "ConvTranspose", runs, atol=1e-4, **attributes)


@BOTH
@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("output_shape", [(9, 10), (8, 7), (10, 11)], ids=str)
def test_output_shape_sets_the_pads(provider, auto_pad, output_shape):
    dice = Dice(0)
    inputs = dice.normal(1, 3, 4, 4), dice.normal(3, 4, 3, 4)
    compare(provider, "ConvTranspose", [inputs], strides=[2, 2], output_shape=output_shape, auto_pad=auto_pad)


@BOTH
def test_four_spatial_axes(provider):
    dice, attributes = Dice(0), {"strides": [1, 2, 1, 2], "pads": [1, 0, 0, 1, 0, 1, 1, 0]}
    inputs = dice.normal(2, 3, 3, 4, 3, 5), dice.normal(4, 3, 2, 2, 1, 3)
    expected = correlate(*inputs, **attributes).astype(np.float32)
    compare(provider, "Conv", [inputs], oracle=lambda *_: [expected], **attributes)


@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs", "group"),
    [
        pytest.param(np.float16, 70, 130, 1),
        pytest.param(np.float32, 38, 70, 1, marks=SWEEP),
        pytest.param(np.float16, 1, 2, 6),
        pytest.param(np.float16, 3, 40, 2, marks=SWEEP),
        pytest.param(BF16, 41, 24, 1, marks=SWEEP),
        pytest.param(BF16, 1, 1, 5, marks=SWEEP),
        pytest.param(np.float64, 5, 7, 2, marks=SWEEP),
    ],
)
def test_each_type_is_rounded_once(provider, dtype, inputs, outputs, group):
    """The deep layers have so few tiles that they use split-K."""
    dice, attributes = Dice(0), {"group": group, "pads": [1, 1, 1, 1]}
    weights, bias = (
        dice.normal(group * outputs, inputs, 3, 3, dtype=dtype),
        dice.normal(group * outputs, dtype=dtype),
    )
    runs = [
        (dice.normal(n, group * inputs, *plane, dtype=dtype), weights, bias)
        for n, *plane in [(1, 7, 7), (3, 5, 9), (2, 4, 11)]
    ]
    compare(
        provider,
        "Conv",
        runs,
        oracle=lambda *arrays: [correlate(*arrays, **attributes).astype(dtype)],
        rtol=2 * float(ml_dtypes.finfo(dtype).eps),
        atol=1e-12 if dtype == np.float64 else 1e-4,
        constant=(1, 2),
        opset=22,
        **attributes,
    )


@BOTH
@pytest.mark.parametrize("outputs", [1, 8])
def test_half_precision_sums_pass_its_range(provider, outputs):
    x = np.repeat(np.float16([200, -200, 1]), 16).reshape(1, 48, 1, 1)
    (y,) = run(*single_node("Conv", x, np.full((outputs, 48, 1, 1), 300, np.float16)), provider)
    assert y.ravel().tolist() == [4800] * outputs


@BOTH
@pytest.mark.parametrize("outputs", [1, 5])
def test_integer_sums_are_exact(provider, outputs):
    rng = np.random.default_rng(0)
    x, weights = (
        rng.integers(200, 256, (2, 90, 5, 4), np.uint8),
        rng.integers(100, 128, (outputs, 90, 3, 3), np.int8),
    )
    expected = correlate(x, weights, pads=[1] * 4).astype(np.int32)
    assert expected.max() > 2**24
    compare(provider, "ConvInteger", [(x, weights)], oracle=lambda *_: [expected], pads=[1] * 4)


@pytest.mark.parametrize("group", [1, pytest.param(12, marks=SWEEP)])
def test_an_infinity_reaches_only_its_own_patch_of_a_transposed_convolution(provider, group):
    x, weights = Dice(0).normal(1, 12, 40), Dice(1).uniform(1, 2, 12, 12 // group, 7)
    x[0, :, 20] = np.inf
    compare(provider, "ConvTranspose", [(x, weights)], strides=[4], pads=[2, 1], group=group)


@BOTH
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_empty_tensors(provider, op_type):
    bias = np.float32([1, 2, 3])
    (y,) = run(*single_node(op_type, np.ones((0, 3, 4), "f"), np.ones((3, 3, 1), "f"), bias), provider)
    assert y.shape == (0, 3, 4)
    weights = np.ones((3, 0, 1) if op_type == "Conv" else (0, 3, 1), "f")
    (y,) = run(*single_node(op_type, np.ones((1, 0, 2), "f"), weights, bias), provider)
    assert y.tolist() == [[[1, 1], [2, 2], [3, 3]]]


def residual_block():
    dice = Dice(0)
    constants = {
        "w": dice.normal(8, 8, 3, 3),
        "v": dice.normal(8, 8, 1, 1),
        "variance": dice.uniform(1, 2, 8),
    }
    constants |= {name: dice.normal(8) for name in ("scale", "bias", "mean")}
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
        helper.make_node("BatchNormalization", ["a", "scale", "bias", "mean", "variance"], ["b"]),
        helper.make_node("Conv", ["x", "v", "bias"], ["shortcut"]),
        helper.make_node("Add", ["b", "shortcut"], ["c"]),
        helper.make_node("Relu", ["c"], ["y"]),
    ]
    return make_model(nodes, {"x": dice.normal(1, 8, 4, 4)}, ["y"], constants)


def test_a_residual_block(provider):
    ours, theirs = session(residual_block(), provider), oracle_session(residual_block())
    for shape in [(1, 8, 6, 6), (2, 8, 9, 13), (3, 8, 5, 10), (3, 8, 7, 12), (3, 8, 7, 12)]:
        feeds = {"x": Dice(1).normal(*shape)}
        assert_same(ours.run(None, feeds), theirs.run(None, feeds), atol=1e-4)


@pytest.mark.emulated
def test_the_norm_the_residual_and_the_activation_cost_no_launch():
    ours = session(residual_block(), CUDA)
    with emulator.measure() as measured:
        ours.run(None, {"x": Dice(0).normal(1, 8, 6, 6)})
    assert measured.kernel_launches == 2


@pytest.mark.emulated
@SWEEP
def test_a_stride_adds_no_mmas_to_a_transposed_convolution():
    x, weights = Dice(0).normal(1, 32, 127, dtype=np.float16), Dice(1).normal(32, 32, 8, dtype=np.float16)
    with emulator.measure() as measured:
        run(*single_node("ConvTranspose", x, weights, strides=[4], constant=[1]), CUDA)
    assert measured.mma_instructions * 16 * 8 * 16 == 128 * weights.size


@BOTH
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.1]),
        ("HardSigmoid", [0.3, 0.4]),
        ("Clip", [-1.0, 2.0]),
    ],
)
def test_fused_conv(provider, activation, parameters):
    dice = Dice(0)
    inputs = dice.normal(2, 3, 5, 5), dice.normal(4, 3, 2, 2), dice.normal(4), dice.normal(2, 4, 4, 4)
    attributes = {"activation_params": parameters} if parameters else {}
    compare(provider, "FusedConv", [inputs], domain=MICROSOFT, activation=activation, **attributes)


@BOTH
@pytest.mark.parametrize("group", [1, 6])
def test_channels_last(provider, group):
    dice, attributes = Dice(0), {"group": group, "strides": [2, 1], "pads": [1, 0, 1, 1]}
    weights = dice.normal(6, 3, 2, 6 // group)

    def oracle(*operands):
        y = correlate(*(np.moveaxis(each, -1, 1) for each in operands), **attributes)
        return [np.moveaxis(y, 1, -1).astype(np.float32)]

    runs = [(dice.normal(2, side, 6, 6), weights) for side in (4, 7, 5)]
    compare(provider, "NhwcConv", runs, oracle=oracle, domain=MICROSOFT, constant=[1], **attributes)


@pytest.mark.parametrize(
    ("weights", "attributes", "message"),
    [
        ((4, 3, 3), {}, "do not fit"),
        ((3, 2, 3), {"group": 2}, "do not fit"),
        ((4, 4, 3), {"group": 0}, "group must be"),
        ((4, 4, 0), {}, "kernel's shape must be at least 1"),
        ((4, 4, 9), {}, "does not fit"),
        ((4, 4, 3), {"kernel_shape": [2]}, "kernel_shape"),
        ((4, 4, 3), {"strides": [0]}, "strides must be"),
        ((4, 4, 3), {"dilations": [1, 1]}, "dilations must have"),
        ((4, 4, 3), {"pads": [-1, 0]}, "pads must be"),
        ((4, 4, 3), {"pads": [2**40, 0]}, "longer than"),
        ((4, 4, 3), {"auto_pad": "SAME"}, "auto_pad"),
    ],
)
def test_bad_nodes_are_refused(weights, attributes, message):
    with pytest.raises((errors.InvalidArgument, errors.NotImplemented), match=message):
        run(*single_node("Conv", np.ones((1, 4, 5), "f"), np.ones(weights, "f"), **attributes), CPU)


@SWEEP
@pytest.mark.parametrize(("op_type", "outputs"), [("Conv", 4), ("Conv", 1), ("MaxPool", None)])
def test_channels_that_lie_far_apart(op_type, outputs):
    """Three channels of a huge image, the only ones that are ever touched, reach past 2^31 elements."""
    step, dice = 2**24 + 1, Dice(0)
    x = dice.rng.integers(-3, 4, (1, 3, 64)).astype(np.float16)
    image = gpurt.OrtValue.ortvalue_from_shape_and_type([1, 2 * step + 1, 64], np.float16, "cuda")
    fill = session(single_node("Identity", x[0, 0])[0], CUDA)
    binding = fill.io_binding()
    for index, row in enumerate(x[0]):
        binding.bind_cpu_input("x0", row)
        binding.bind_output(
            "y0", "cuda", 0, row.dtype, row.shape, image.data_ptr() + index * step * row.nbytes
        )
        fill.run_with_iobinding(binding)
    constants = {
        name: np.int64([value]) for name, value in {"zero": 0, "end": 2**40, "one": 1, "step": step}.items()
    }
    if outputs:
        constants["w"] = dice.rng.integers(-3, 4, (outputs, 3, 2)).astype(np.float16)
    nodes = [
        helper.make_node("Slice", ["x", "zero", "end", "one", "step"], ["far"]),
        helper.make_node(op_type, ["far", "w"] if outputs else ["far"], ["y"], kernel_shape=[2]),
    ]
    (y,) = run(make_model(nodes, {"x": x}, ["y"], constants), {"x": image}, CUDA)
    np.testing.assert_array_equal(
        y, correlate(x, constants["w"]) if outputs else np.maximum(x[..., 1:], x[..., :-1])
    )


@BOTH
@pytest.mark.parametrize(
    "attributes", [{"pads": [2, 1, 0, 3]}, {"dilations": [2, 2]}, {"strides": [2, 2]}], ids=str
)
def test_depthwise(provider, attributes):
    dice = Dice(0)
    weights = dice.normal(5, 1, 3, 5)
    runs = [(dice.normal(2, 5, *plane), weights) for plane in [(7, 19), (5, 9), (6, 70)]]
    runs[0][0][0, 1, 3, 0] = np.inf
    compare(provider, "Conv", runs, group=5, constant=[1], **attributes)
