"""Convolutions and matmuls of 8-bit values run on integer tensor cores, one kernel for each layer."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from gpurt.backends.cuda.steps import WeightBuffer, pointers
from tests import emulator, sass
from tests.builds import build
from tests.emulator import processes
from tests.quantization.support import (
    assert_nearly_the_same_integers,
    cuda_in_sweeps,
    random_integers,
    scales,
)
from tests.quantization.test_models import Samples, onnxruntime_session
from tests.spatial.networks import Net, gathering, launches, lowered, played, resnet
from tests.spatial.support import correlate
from tests.support import CPU, CUDA, import_onnxruntime, make_model, session
from tests.variants import for_every_candidate


def channels_last_conv_integer(x_zero, weights, w_zero, **attributes):
    net = Net(x_zero.dtype)
    y = net("ConvInteger", net("Transpose", "x", perm=[0, 3, 1, 2]), weights, x_zero, w_zero, **attributes)
    return net.model([None] * 4, y)


def centered(values, zero):
    return values.astype(np.float64) - np.reshape(zero, (-1, 1, 1, 1))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("x_type", "w_type", "inputs", "outputs", "group"),
    [
        ("uint8", "int8", 80, 136, 1),
        pytest.param("int8", "int8", 32, 20, 2, marks=pytest.mark.sample),
        ("int8", "uint8", 3, 24, 1),
        ("uint8", "uint8", 21, 8, 1),
        ("int8", "int8", 32, 32, 32),
        ("uint8", "int8", 6, 9, 3),
    ],
)
def test_every_candidate_pads_with_the_zero_point(x_type, w_type, inputs, outputs, group):
    rng, window = np.random.default_rng(0), {"pads": [1, 2, 0, 1], "strides": [1, 2], "group": group}
    x, weights = (
        random_integers(rng, x_type, 2, inputs, 7, 19),
        random_integers(rng, w_type, outputs, inputs // group, 3, 3),
    )
    x_zero = np.array(-77 if x_type == "int8" else 201, x_type)
    model = channels_last_conv_integer(x_zero, weights, np.zeros((), w_type), **window)
    expected = correlate(centered(x, x_zero), weights, **window)

    def check():
        np.testing.assert_array_equal(
            session(model, CUDA).run(None, {"x": np.moveaxis(x, 1, -1).copy()})[0], expected
        )

    for_every_candidate("conv", check)


@cuda_in_sweeps
@pytest.mark.parametrize(("group", "inputs"), [(1, 16), (2, 32), (16, 16), (1, 640)])
def test_weights_with_zero_points(provider, group, inputs):
    """The longest sums are past float32's integers."""
    rng = np.random.default_rng(0)
    x, weights = (
        random_integers(rng, "uint8", 2, inputs, 4, 5),
        random_integers(rng, "uint8", 16, inputs // group, 3, 3),
    )
    x_zero, w_zero = np.uint8(9), random_integers(rng, "uint8", 16)
    model = channels_last_conv_integer(x_zero, weights, w_zero, pads=[1] * 4, group=group)
    (y,) = session(model, provider).run(None, {"x": np.moveaxis(x, 1, -1).copy()})
    expected = correlate(centered(x, x_zero), centered(weights, w_zero), pads=[1] * 4, group=group)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.sweep
def test_every_matmul_candidate():
    rng, net = np.random.default_rng(0), Net(np.uint8)
    x, weights = random_integers(rng, "uint8", 2, 35, 1072), random_integers(rng, "int8", 1072, 70)
    model = net.model([None, None, 1072], net("MatMulInteger", "x", weights, np.uint8(3)))

    def check():
        np.testing.assert_array_equal(session(model, CUDA).run(None, {"x": x})[0], (x - 3.0) @ weights)

    assert any(each.config and each.config.split_k > 1 for each in for_every_candidate("int8_gemm", check))


@pytest.mark.sweep
@pytest.mark.emulated
def test_sm_75_which_has_a_shorter_mma():
    script = """
from tests.quantization import test_qdq as tests

tests.test_every_candidate_pads_with_the_zero_point("uint8", "int8", 32, 20, 1)
"""
    finished = processes.run_on("--arch sm_75", script)
    assert finished.returncode == 0, finished.stderr


def qdq_layer(inputs=16, *, weight_axis=0, size=3):
    """With its expected result, before rounding, in float64."""
    rng, net = np.random.default_rng(0), Net(np.uint8)
    x, weights = (
        random_integers(rng, "uint8", 1, inputs, 5, 6),
        random_integers(rng, "int8", 16, inputs, size, size),
    )
    x_scale, w_scale, bias = scales(rng), scales(rng, 16), rng.integers(-9999, 9999, 16, np.int32)
    y = net(
        "Conv",
        net("DequantizeLinear", "x", x_scale, np.uint8(140)),
        net("DequantizeLinear", weights, w_scale, axis=weight_axis),
        net("DequantizeLinear", bias, x_scale * w_scale, axis=0),
        pads=[1] * 4,
    )
    model = net.model([None] * 4, net("QuantizeLinear", net("Relu", y), np.float32(0.5), np.int8(-100)))
    real = weights * w_scale.astype(np.float64).reshape(-1, *[1] * (3 - weight_axis))
    y = correlate((x - 140.0) * x_scale, real, pads=[1] * 4) + (bias * x_scale * w_scale)[:, None, None]
    return model, {"x": x}, np.minimum(np.maximum(y, 0) / 0.5 - 100, 127)


@pytest.mark.parametrize("provider", [CPU, CUDA])
def test_a_layer_is_rounded_as_float64_says(provider):
    model, feeds, expected = qdq_layer()
    (y,) = session(model, provider).run(None, feeds)
    assert np.abs(y - expected).max() <= 0.5001
    assert len(np.unique(y)) > 50


@pytest.mark.emulated
def test_a_layer_is_one_launch_on_tensor_cores():
    model, feeds, _ = qdq_layer()
    with emulator.measure() as measured:
        session(model, CUDA).run(None, feeds)
    assert measured.kernel_launches == 1
    assert measured.mma_instructions > 0


@pytest.mark.parametrize(
    ("layer", "reason"),
    [({"weight_axis": 1}, "varies within a sum"), ({"inputs": 33_040, "size": 1}, "could overflow")],
)
def test_it_stays_in_float32_where_integers_would_differ(layer, reason):
    model, feeds, expected = qdq_layer(**layer)
    assert np.abs(session(model, CPU).run(None, feeds)[0] - expected).max() <= 0.51
    assert any(reason in note for note in lowered(model, feeds).plan.notes)


@pytest.mark.parametrize(("scale", "zero"), [(0.25, np.uint8(7)), (0.3, np.uint8(7)), (0.25, np.int8(7))])
def test_pools_and_joins_between_quantizers_move_bytes(scale, zero):
    x, net = random_integers(np.random.default_rng(0), "uint8", 1, 2, 4, 6), Net(np.uint8)
    first, second = (net("DequantizeLinear", "x", np.float32(each), np.uint8(7)) for each in (0.25, 0.125))
    pooled = net("MaxPool", net("Concat", first, second, axis=1), kernel_shape=[2, 2], strides=[2, 2])
    y = net("QuantizeLinear", net("Transpose", pooled, perm=[0, 2, 3, 1]), np.float32(scale), zero)
    model = net.model([None] * 4, y)
    real = np.concatenate([(x - 7.0) * 0.25, (x - 7.0) * 0.125], 1).reshape(1, 4, 2, 2, 3, 2).max((3, 5))
    steps = np.rint(np.moveaxis(real, 1, -1).astype(np.float32) / np.float32(scale)) + 7
    expected = steps.clip(np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)
    np.testing.assert_array_equal(session(model, CPU).run(None, {"x": x})[0], expected)
    (pool,) = launches(lowered(model, {"x": x}), "pool")
    assert f"using T = {zero.dtype.kind}8;" in pool.kernel.source


def dequantized(net, x, scale=0.05):
    """Through int8, with a zero point."""
    parameters = np.float32(scale), np.int8(-9)
    return net("DequantizeLinear", net("QuantizeLinear", x, *parameters), *parameters)


@cuda_in_sweeps
def test_squeeze_and_excitation_and_a_shared_dequantization(provider):
    rng, net = np.random.default_rng(0), Net()

    def conv(x):
        weights = net("DequantizeLinear", random_integers(rng, "int8", 16, 16, 1, 1), np.float32(1 / 256))
        return dequantized(net, net("Conv", x, weights))

    y = conv(dequantized(net, "x"))
    gate = conv(dequantized(net, net("GlobalAveragePool", "x"), 0.01))
    outputs = [net("QuantizeLinear", each, np.float32(0.03)) for each in (net("Mul", y, gate), net("Abs", y))]
    model, feeds = net.model([None] * 4, *outputs), {"x": net.normal(2, 16, 5, 3)}
    expected = ReferenceEvaluator(model).run(None, feeds)
    for ours, theirs in zip(session(model, provider).run(None, feeds), expected, strict=True):
        assert_nearly_the_same_integers(ours, theirs)
    layers = launches(lowered(model, feeds), "implicit_gemm")
    assert layers
    for layer in layers:
        assert "Strided<i8, 3> result" in layer.kernel.source


@pytest.mark.parametrize(
    ("a_type", "b_type"), [("uint8", "int8"), pytest.param("int8", "uint8", marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize("provider", [CPU, CUDA])
def test_attention_scores_with_zero_points_are_one_kernel(provider, a_type, b_type):
    rng = np.random.default_rng(0)
    feeds = {"q": random_integers(rng, a_type, 2, 70, 3, 72), "k": random_integers(rng, b_type, 2, 33, 3, 72)}
    zeros = {"q_zero": np.array(-100).astype(a_type), "k_zero": np.array(-77).astype(b_type)}
    nodes = [
        helper.make_node("Transpose", ["q"], ["a"], perm=[0, 2, 1, 3]),
        helper.make_node("Transpose", ["k"], ["b"], perm=[0, 2, 3, 1]),
        helper.make_node("MatMulInteger", ["a", "b", *zeros], ["y"]),
    ]
    model = make_model(nodes, feeds, ["y"], zeros)
    q, k = (feeds[name].astype(np.float64) - zeros[f"{name}_zero"] for name in "qk")
    np.testing.assert_array_equal(
        session(model, provider).run(None, feeds)[0], np.einsum("bshd,bthd->bhst", q, k)
    )
    assert len(lowered(model, feeds).steps) == 1


def quantized_resnet(path, activations, *, per_channel=True, **sizes):
    import_onnxruntime()
    from onnxruntime import quantization

    model = onnx.version_converter.convert_version(resnet(np.float32, is_folded=True, **sizes), 21)
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 3, 24, 20), np.float32)}
    kind = getattr(quantization.QuantType, activations)
    quantization.quantize_static(model, path, Samples([feeds]), per_channel=per_channel, activation_type=kind)
    return onnx.load(path), feeds


@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
def test_a_resnet_keeps_bytes_between_its_layers(activations, tmp_path):
    model, feeds = quantized_resnet(tmp_path / "model.onnx", activations, width=16, stages=(2, 1))
    lowering = lowered(model, feeds)
    names = [step.name for step in lowering.steps]
    assert names[:14] == ["map", "implicit_gemm", "pool", *["implicit_gemm"] * 11]
    assert gathering(lowering) == [0]
    written = [re.findall(r"Strided<(\w+), \d> result", step.kernel.source) for step in lowering.steps[3:13]]
    assert written == [["u8" if activations == "QUInt8" else "i8"]] * 10
    buffers = {pointer.buffer for step in lowering.steps for pointer in pointers(step)}
    stored = sum(buffer.nbytes for buffer in buffers if isinstance(buffer, WeightBuffer))
    assert stored < 1.4 * sum(len(tensor.raw_data) for tensor in model.graph.initializer)


@cuda_in_sweeps
@pytest.mark.parametrize(("activations", "per_channel"), [("QUInt8", True), ("QInt8", False)])
def test_a_resnet_agrees_with_onnxruntime(provider, activations, per_channel, tmp_path):
    path = str(tmp_path / "model.onnx")
    _, feeds = quantized_resnet(path, activations, per_channel=per_channel, width=16, stages=(2, 1))
    (ours,), (theirs,) = (
        each.run(None, feeds)
        for each in (session(path, provider), onnxruntime_session(path, "ORT_DISABLE_ALL"))
    )
    assert np.abs(ours - theirs).max() < 2.5 * np.ptp(theirs) / 255


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [80, 90])
def test_a_resnet_builds_for_integer_tensor_cores_without_spills(architecture, tmp_path):
    model, _ = quantized_resnet(tmp_path / "model.onnx", "QUInt8", stages=(1, 1))
    feeds = {"x": np.zeros((32, 3, 224, 224), np.float32)}
    build(model, feeds, architecture, "conv/")
    layer = launches(lowered(model, feeds, played(architecture)), "implicit_gemm")[2]
    assert "IMMA.16832.U8.S8" in sass.opcodes(layer.kernel.source, architecture)
