"""Models in float16 and in dynamic int8 on the CPU, each against gpurt's own time in float32."""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper

import gpurt
from bench import turns
from bench.decoding import open_session
from tests.support import import_onnxruntime, make_model, oracle_session, zoo

LIMITS = {"float16": 1.3, "int8": 1.4}

pytestmark = pytest.mark.benchmark(group="Narrow types")


def image(side):
    return np.random.default_rng(0).standard_normal((1, 3, side, side), np.float32)


def convolutional(side, layers):
    """Returns a classifier and its feeds. A layer is its channels, kernel side, stride and groups."""
    rng, nodes, weights, x, channels = np.random.default_rng(0), [], {}, "x", 3
    for index, (outputs, kernel, stride, groups) in enumerate(layers):
        w, b, sums, y = (f"{name}{index}" for name in "wbsy")
        filters = rng.standard_normal((outputs, channels // groups, kernel, kernel), np.float32)
        weights |= {w: filters * (2 / filters[0].size) ** 0.5, b: np.full(outputs, 0.1, np.float32)}
        geometry = {"pads": [kernel // 2] * 4, "strides": [stride] * 2, "group": groups}
        nodes += (
            helper.make_node("Conv", [x, w, b], [sums], **geometry),
            helper.make_node("Relu", [sums], [y]),
        )
        x, channels = y, outputs
    nodes.append(helper.make_node("GlobalAveragePool", [x], ["y"]))
    feeds = {"x": image(side)}
    return onnx.shape_inference.infer_shapes(make_model(nodes, feeds, ["y"], weights)), feeds


def small_cnn():
    return convolutional(64, [(32, 3, 1, 1), (64, 3, 2, 1), (128, 3, 2, 1)])


def mobilenet():
    """MobileNet v1's layers: depthwise and pointwise in turn, so there is little arithmetic per value."""
    layers, channels = [(32, 3, 2, 1)], 32
    for outputs, stride in [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5]:
        layers += (channels, 3, stride, channels), (outputs, 1, 1, 1)
        channels = outputs
    return convolutional(224, layers)


def resnet():
    return onnx.load(zoo.resnet()), {"pixel_values": image(224)}


def minilm(batch, tokens):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, tokens))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return onnx.load(zoo.minilm()), feeds


MODELS = {
    "small_cnn": small_cnn,
    "mobilenet": mobilenet,
    "resnet": resnet,
    "minilm_1x16": functools.partial(minilm, 1, 16),
    "minilm_2x128": functools.partial(minilm, 2, 128),
}


def convert(source, target, precision):
    """Writes the model in a narrow type, with onnxruntime's tools. Inputs and outputs stay float32."""
    import_onnxruntime()
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.float16 import convert_float_to_float16

    if precision == "float16":
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)
    else:
        quantize_dynamic(source, target, weight_type=QuantType.QUInt8)


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("name", MODELS)
def test_over_float32(compare, benchmark, tmp_path, monkeypatch, name, precision):
    monkeypatch.setattr(turns, "SECONDS_TO_PARK", 0)  # both sessions use the same threads
    (model, feeds), narrow, wide = MODELS[name](), tmp_path / "narrow.onnx", tmp_path / "wide.onnx"
    onnx.save(model, wide)
    convert(wide, narrow, precision)
    runs = (functools.partial(open_session(gpurt, path, "cpu").run, None, feeds) for path in (narrow, wide))
    (result,) = compare(*runs, warm_up=1, name="float32")
    # A last bit can move a quantized value by a step, so the two agree only as well as int8 and float32 do.
    (expected,) = oracle_session(narrow).run(None, feeds)
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    assert error < {"float16": 0.01, "int8": 0.15}[precision]
    assert not benchmark.enabled or benchmark.extra_info["ratio"] <= LIMITS[precision]
