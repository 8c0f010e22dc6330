"""`gpurt check --against SOURCE` ranks layers by the error that they add, and its advice works."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from gpurt.cli.check import piece_runner
from gpurt.cli.error_metric import mean_error
from tests.cli.check.models import change_weights, edit, rename_tensors, save, save_mlp
from tests.support import oracle_session

LINE = "m.onnx --against source.onnx -i x.npy"


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._batches = iter([{"h0": np.load("x.npy")}])

    def get_next(self):
        return next(self._batches, None)


def static(form):
    def quantize(**options):
        kind = quantization.QuantType.QUInt8
        options |= {"quant_format": form, "activation_type": kind, "weight_type": kind}
        quantization.quantize_static("source.onnx", "m.onnx", Calibration(), **options)

    return quantize


def dynamic(**options):
    quantization.quantize_dynamic(
        "source.onnx", "m.onnx", weight_type=quantization.QuantType.QUInt8, **options
    )


def blockwise(**options):
    quantizer = MatMulNBitsQuantizer(onnx.load("source.onnx"), bits=8, block_size=32, **options)
    quantizer.process()
    quantizer.model.save_model_to_file("m.onnx")


QUANTIZERS = {
    "dynamic": dynamic,
    "qdq": static(quantization.QuantFormat.QDQ),
    "qoperator": static(quantization.QuantFormat.QOperator),
    "blockwise": blockwise,
}


def anonymize(graph):
    names = [name for node in graph.node for name in node.output] + [graph.input[0].name]
    rename_tensors(graph, {name: f"t{index}" for index, name in enumerate(names)})
    for node in graph.node:
        node.name = ""


@pytest.mark.parametrize(
    ("tool", "gemm"), [*((tool, False) for tool in QUANTIZERS), ("dynamic", True), ("qdq", True)]
)
def test_the_bad_layer_stands_first_and_the_advice_cures_it(check, tool, gemm):
    save_mlp(outlier=100, gemm=gemm)
    QUANTIZERS[tool]()
    report = check(LINE, status=1)
    first, second = report["layers"][:2]
    assert first["name"] == "fc1" and first["added"] > 10 * second["added"]
    assert all(row["total"] > 0.1 for row in report["layers"] if row["name"] in ("fc2", "fc3"))
    QUANTIZERS[tool](nodes_to_exclude=report["nodes_to_exclude"])
    assert check(LINE)["errors"]["h4"] < 0.05


@pytest.mark.parametrize("tool", QUANTIZERS)
def test_layers_are_paired_when_no_name_is_shared(check, tool):
    save_mlp(outlier=100)
    QUANTIZERS[tool]()
    edit("m.onnx", "m.onnx", anonymize)
    layers = check(LINE, status=1)["layers"]
    assert layers[0]["name"] == "fc1" and layers[0]["added"] > 10 * layers[1]["added"]
    assert {"fc0", "fc2", "fc3"} <= {row["name"] for row in layers}


def test_the_errors_are_those_that_onnxruntime_gives(check, monkeypatch):
    save_mlp()
    edit("source.onnx", "m.onnx", lambda graph: change_weights(graph, w2=lambda w: w * np.float32(1.5)))
    actual, expected = (
        oracle_session(x).run(None, {"h0": np.load("x.npy")})[0] for x in ("m.onnx", "source.onnx")
    )
    error = np.abs(actual - expected).sum() / np.abs(expected).sum()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    report = check(LINE, status=1)
    first, *rest = report["layers"]
    assert (first["name"], first["added"]) == ("fc2", pytest.approx(0.5, rel=1e-4))
    assert [report["errors"]["h4"], first["output_error"]] == pytest.approx([error, error], rel=1e-4)
    assert not any(row["added"] for row in rest)
    assert check(f"{LINE} --tolerance 1")["agrees"]


def permute_units(graph):
    change_weights(graph, w1=lambda w: w[:, ::-1], b1=lambda b: b[::-1], w2=lambda w: w[::-1])


def shift_names(graph):
    rename_tensors(graph, {f"{kind}{n}": f"{kind}{(n + 1) % 4}" for kind in "ma" for n in range(4)})


@pytest.mark.parametrize("change", [permute_units, shift_names])
def test_a_name_that_has_another_meaning_is_not_blamed(check, change):
    save_mlp()
    edit("source.onnx", "m.onnx", change)
    edit("m.onnx", "m.onnx", lambda graph: change_weights(graph, w0=lambda w: w * np.float32(1.02)))
    first, second = check(LINE, status=1)["layers"][:2]
    assert "fc0" in first["nodes"] and first["added"] < 0.03 and second["added"] < 1e-5


def test_types_and_shapes_may_differ(check):
    table = np.float32(np.arange(8).reshape(2, 4))
    text = "g ({}[n] i) => (y) {{ t = Gather(table, i)  {} }}"
    save(text.format("int64", "u = Neg(t)  y = Sin(u)"), "source.onnx", table=table)
    save(text.format("int32", "u = Transpose(t)  v = Transpose(u)  w = Neg(v)  y = Sin(w)"), table=table)
    report = check("m.onnx --against source.onnx")
    assert report["errors"] == {"y": 0} and [row["tensor"] for row in report["layers"]] == ["t", "u", "y"]


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_a_sound_float16_model_passes(check, keep_io_types):
    save_mlp()
    onnx.save(convert_float_to_float16(onnx.load("source.onnx"), keep_io_types=keep_io_types), "m.onnx")
    report = check(LINE)
    assert report["precision"] == "float16" and len(report["layers"]) == 12
    assert 0 < report["layers"][0]["added"] < 0.002 and not report["node_block_list"]


def test_an_overflow_fails_even_if_hidden_and_the_advice_cures_it(check):
    def convert(**options):
        model = OnnxModel(onnx.load("source.onnx"))
        model.convert_float_to_float16(**options)
        model.save_model_to_file("m.onnx")

    nodes = "[square] s = Mul(x, x)  [mean] m = ReduceMean(s)  [root] r = Sqrt(m)  [scale] y = Div(x, r)"
    save(f"g (float[4] x) => (float[4] y) {{ {nodes} }}", "source.onnx")
    np.save("x.npy", np.float32([1, 2, 3, 1000]))
    convert()
    report = check(LINE, status=1)
    assert report["agrees"] and (report["layers"][0]["name"], report["layers"][0]["added"]) == (
        "square",
        None,
    )
    assert report["node_block_list"] == ["square", "mean", "root"]
    convert(node_block_list=report["node_block_list"])
    assert not check(LINE)["float16_range"]


def test_a_layer_inside_a_branch_is_named(check):
    branches = (
        "then_branch = t () => (r) { [inner] a = Mul(x, w)  r = Sin(a) },"
        "else_branch = e () => (r) { r = Abs(x) }"
    )
    for path, weight in (("source.onnx", 1), ("m.onnx", 2)):
        save(f"g (float[9] x) => (y) {{ y = If(yes) <{branches}> }}", path, yes=True, w=np.float32(weight))
    assert check("m.onnx --against source.onnx", status=1)["layers"][0]["name"] == "inner"


def test_packages_with_external_weights_are_read_a_layer_at_a_time(check, gpurt_says, monkeypatch):
    save_mlp("whole.onnx")
    for name, factor in (("source", 1), ("m", 2)):
        options = {"save_as_external_data": True, "location": f"{name}.data"}
        edit(
            "whole.onnx", f"{name}.onnx", lambda g, k=factor: change_weights(g, w3=lambda w: w * k), **options
        )
        gpurt_says(f"package build {name}.onnx -o {name}")
    counts, open_session = [], piece_runner.open_session

    def counting(arguments, options, model):
        counts.append(sum(len(each.dims) == 2 for each in onnx.load_from_string(model).graph.initializer))
        return open_session(arguments, options, model)

    monkeypatch.setattr(piece_runner, "open_session", counting)
    monkeypatch.setattr(piece_runner, "_MOST_BYTES", 4096)
    assert check("m --against source -i x.npy", status=1)["layers"][0]["name"] == "fc3"
    assert max(counts) == 1


def test_evenly_spread_error_blames_no_layer(gpurt_says):
    random = np.random.default_rng(0)
    weights = {f"w{n}": np.float32(np.linalg.qr(random.normal(size=(32, 32)))[0]) for n in range(16)}
    nodes = " ".join(f"[fc{n}] h{n + 1} = MatMul(h{n}, w{n})" for n in range(16))
    save(f"g (float[n, 32] h0) => (float[n, 32] h16) {{ {nodes} }}", "source.onnx", **weights)
    dynamic()
    out, _ = gpurt_says("check m.onnx --against source.onnx --provider cpu --tolerance 0.001", 1)
    assert "No layer stands out" in out and "give real ones with -i" in out


@pytest.mark.parametrize(
    ("against", "status", "message"),
    [
        ("nunpy", 2, "did you mean 'numpy'"),
        ("x.npy", 1, "x.npy is not an ONNX model"),
        ("two.onnx", 1, "needs inputs that m.onnx does not have: 'b'"),
        ("narrow.onnx", 1, "narrow.onnx does not run on the inputs of m.onnx"),
    ],
)
def test_a_wrong_source_is_refused(gpurt_says, against, status, message):
    save_mlp("m.onnx")
    save("g (float[n, 32] h0, float b) => (h4) { h4 = Add(h0, b) }", "two.onnx")
    save("g (float[n, 3] h0) => (h4) { h4 = Neg(h0) }", "narrow.onnx")
    assert message in gpurt_says(f"check m.onnx --against {against} --provider cpu", status)[1]


def test_a_mask_does_not_hide_the_error_beside_it():
    assert mean_error(np.float32([0, 0, -65504]), np.float32([1, -1, -3e38]), least_fill=5000) == 1
    assert mean_error(np.int64([1, 2, 3, 5]), np.int64([1, 2, 3, 4])) == 0.25


def test_a_wrong_integer_output_has_a_layer(check):
    for path, operator in (("source.onnx", "ArgMax"), ("m.onnx", "ArgMin")):
        save(f"g (float[9, 4] x) => (y) {{ a = Sin(x)  [choose] y = {operator}(a) }}", path)
    report = check("m.onnx --against source.onnx", status=1)
    assert report["errors"] == {"y": 1} and report["layers"][0]["name"] == "choose"


def test_a_classifier_that_returns_maps_is_compared(check):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 1]>'
        "g (float[1, 2] x) => (seq(map(int64, float)) y)"
        "{ s = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(s) }"
    )
    for output in model.graph.output:
        output.type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    onnx.save(model, "m.onnx")
    assert check()["agrees"] and check("m.onnx --against m.onnx")["errors"] == {"y": 0}


@pytest.mark.sweep
def test_an_option_is_judged_against_the_same_file(gpurt_says):
    save_mlp("m.onnx")
    report = json.loads(gpurt_says("check m.onnx --against m.onnx -i x.npy --option use_float16=1 --json")[0])
    first = report["layers"][0]
    assert (report["provider"], report["precision"]) == ("CUDAExecutionProvider", "float16")
    assert first["op_type"] == "MatMul" and 1e-4 < first["added"] < 1e-3
