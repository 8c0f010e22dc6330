"""`gpurt inspect`'s summary. Each piece of advice is followed, and must make its finding go away."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import gpurt
from gpurt.cli.layout import columns_of, format_quantity, format_seconds
from gpurt.runtime import placeholders
from tests.support import CPU, CUDA, declare, parse_model, present_architecture, single_node

ATTENTION = """
g (float16[b, 8, s, {size}] q, float16[b, 8, {size}, s] k, float16[b, 8, s, {size}] v) => ({outputs}) {{
    scores = MatMul(q, k)
    weights = Softmax(scores)
    [mix] y = MatMul(weights, v)
}}"""
COUNTED = """g (float[n] x) => (y) {
    same = Equal(x, x)  ones = Cast<to = 7>(same)  n = ReduceSum(ones)  y = Reshape(x, n) }"""
NON_ZERO = (
    "g (float[n] x) => (y) { r = Relu(x)  [find] at = NonZero(r)  picked = Gather(x, at)  y = Neg(picked) }"
)


@pytest.fixture
def summary_of(gpurt_says):
    def inspect(model, flags="--arch sm_90"):
        onnx.save(parse_model(model) if isinstance(model, str) else model, "m.onnx")
        lines = gpurt_says(f"inspect m.onnx {flags}")[0].splitlines()
        assert len(lines) <= 40 and max(map(columns_of, lines)) <= 100, "\n".join(lines)
        summary = json.loads(gpurt_says(f"inspect m.onnx {flags} --json")[0])["summary"]
        return summary | {"text": "\n".join(lines), "found": {x["kind"]: x for x in summary["findings"]}}

    return inspect


def model_of(nodes, inputs, outputs, constants=None):
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in (constants or {}).items()]
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def linear(rows, size, dtype=np.float32):
    nodes, weights = [helper.make_node("MatMul", ["x", "w"], ["y"])], np.ones((size, size), dtype)
    return model_of(nodes, [declare("x", dtype, [rows, size])], [declare("y", dtype)], {"w": weights})


def test_the_totals_of_a_linear_layer(summary_of):
    summary = summary_of(linear(64, 256))
    assert summary["weights"] == [{"type": "float32", "elements": 256 * 256, "bytes": 4 * 256 * 256}]
    assert summary["placement"] == [{"provider": CUDA, "nodes": 1, "groups": 1}]
    assert summary["input_bytes"] == summary["output_bytes"] == 4 * 64 * 256
    (gemm,) = summary["families"]
    assert (gemm["family"], gemm["flops"], gemm["bytes"]) == ("GEMM", 2 * 64 * 256**2, 4 * 256 * (256 + 128))
    assert summary["memory"][0]["weight_bytes"] >= 4 * 256 * 256
    assert "65.5k float32 (262 kB)" in summary["text"]


def test_packed_weights_count_as_the_values_that_they_hold(summary_of):
    operands = np.ones((1, 64), np.float16), np.zeros((8, 2, 16), np.uint8), np.ones((8, 2), np.float16)
    sizes = {"K": 64, "N": 8, "bits": 4, "block_size": 32}
    model, _ = single_node("MatMulNBits", *operands, constant=[1, 2], domain="com.microsoft", **sizes)
    assert [tuple(each.values()) for each in summary_of(model)["weights"]] == [
        ("int4", 512, 256),
        ("float16", 16, 32),
    ]


@pytest.mark.parametrize("letters", ["層の名前\n\x1b[2J", pytest.param("layer", marks=pytest.mark.sweep)])
def test_any_model_fits_the_screen(summary_of, letters):
    nodes, inputs, outputs = [], [], []
    for index in range(30):
        name = letters * 40 + "xyz"[index % 3] * index
        x, text, number, at, y = (f"{part}{name}" for part in ("past", "text", "number", "at", "present"))
        inputs.append(declare(x, np.float32, [f"{name} rows", 1, 1]))
        outputs += [declare(y, np.float32, [None] * 3), declare(at, np.int64)]
        nodes += [
            helper.make_node("Cast", [x], [text], text, to=onnx.TensorProto.STRING),
            helper.make_node("Cast", [text], [number], number, to=onnx.TensorProto.FLOAT),
            helper.make_node(("Softmax", "Relu", "ReduceSum")[index % 3], [number], [y], y),
            helper.make_node("NonZero", [y], [at], at),
        ]
    summary = summary_of(model_of(nodes, inputs, outputs))
    assert {"cpu_fallback", "graph_break", "copied_cache"} <= summary["found"].keys()
    assert "and 27 more" in summary["text"] and "What costs most" in summary["text"]
    assert "\x1b" not in summary["text"]


def test_a_decoders_caches_take_one_row_and_get_advice(summary_of):
    names = [f"{layer}.{part}" for layer in range(30) for part in ("key", "value")]
    nodes = [helper.make_node("Concat", [f"past.{x}", "new"], [f"present.{x}"], axis=1) for x in names]
    inputs = [
        declare("new", np.float16, [2, 1, 8]),
        *(declare(f"past.{x}", np.float16, [2, "n", 8]) for x in names),
    ]
    outputs = [declare(f"present.{x}", np.float16, [2, "m", 8]) for x in names]
    summary = summary_of(model_of(nodes, inputs, outputs), "--arch sm_90 --dim n=100")
    assert re.search(r"past\.\*\.\* \(60\) +float16\[2, n, 8\]", summary["text"])
    finding = summary["found"]["copied_cache"]
    assert (
        f"60 KV cache tensors to the GPU and back: {format_quantity(60 * 201 * 32, 'B')}"
        in finding["problem"]
    )
    assert "GroupQueryAttention" in finding["advice"]


def test_a_fallback_in_the_middle_is_counted_and_can_be_cut_off(summary_of):
    text = """g (float[1000] x) => (float[1000] y) <float[1000] back> {
        a = Neg(x)  words = Cast<to = 8>(a)  back = Cast<to = 1>(words)  y = Relu(back) }"""
    summary = summary_of(text)
    assert summary["placement"] == [
        {"provider": CUDA, "nodes": 2, "groups": 2},
        {"provider": CPU, "nodes": 2, "groups": 1},
    ]
    problem = summary["found"]["cpu_fallback"]["problem"]
    assert "2 nodes on the CPU (2 Cast), with 2 switches of device and up to 8 kB copied" in problem
    onnx.utils.extract_model("m.onnx", "cut.onnx", ["back"], ["y"])
    assert "cpu_fallback" not in summary_of(onnx.load("cut.onnx"))["found"]


@pytest.mark.parametrize("has_cuda_kernel", [False, True])
def test_a_custom_operator_falls_back_until_it_has_a_cuda_kernel(summary_of, monkeypatch, has_cuda_kernel):
    registry, options = gpurt.CustomRegistry(), gpurt.SessionOptions
    registry.operator("com.example", "Twice", cuda=has_cuda_kernel)(lambda x: 2 * x)

    def with_registry():
        made = options()
        made.register_custom_registry(registry)
        return made

    monkeypatch.setattr(gpurt, "SessionOptions", with_registry)
    model = parse_model(
        "g (float[4] x) => (y) <float[4] b> { a = Neg(x)  b = com.example.Twice(a)  y = Abs(b) }"
    )
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    found = summary_of(model)["found"]
    assert (
        "cpu_fallback" not in found if has_cuda_kernel else "CUDA kernel" in found["cpu_fallback"]["advice"]
    )


@pytest.mark.parametrize(
    ("slow", "advice", "cured"),
    [
        (NON_ZERO, "Where", "g (float[n] x) => (y) { r = Relu(x)  c = Cast<to = 9>(r)  y = Where(c, x, r) }"),
        (
            "g (float[n] x) => (y) { s = ReduceSum(x)  c = Cast<to = 9>(s)  y = If(c) <then_branch = "
            "t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Abs(x) }> }",
            "Pass it in",
            "g (float[n] x, bool c) => (y) { y = If(c) <then_branch = "
            "t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Abs(x) }> }",
        ),
        (
            COUNTED,
            "Shape",
            "g (float[n] x) => (y) { n = Shape(x)  y = Reshape(x, n) }",
        ),
    ],
)
def test_graph_breaks_and_their_cures(summary_of, slow, advice, cured):
    summary = summary_of(slow, "--arch sm_90 --dim n=40")
    assert advice in summary["found"]["graph_break"]["advice"]
    assert len(summary["caveats"]) == 1 and "placeholder" in summary["caveats"][0]
    assert "graph_break" not in summary_of(cured, "--arch sm_90 --dim n=40")["found"]


def test_a_dry_run_ends_a_loop_on_data_and_counts_its_body_once(summary_of, monkeypatch):
    monkeypatch.setattr(placeholders, "_MOST_RUNS", 64)
    text = """g (float[n] x) => (y) { go = Constant<value = bool {1}>()  [repeat] y = Loop("", go, x) <body =
        b (int64 i, bool c, float[n] v) => (bool more, float[n] w) {
            w = Softmax(v)  top = ReduceMax<keepdims = 0>(w)  more = Cast<to = 9>(top) }> }"""
    summary = summary_of(text, "--arch sm_90 --dim n=100000")
    assert "Loop 'repeat'" in summary["found"]["graph_break"]["problem"] and summary["estimated_seconds"]
    assert [each["bytes"] for each in summary["families"] if each["family"] == "softmax"] == [800_000]
    assert "counted once" in summary["text"]
    assert "at most 64 iterations" in summary_of(text, "--arch sm_90 --dim n=4")["caveats"][-1]


def test_a_dry_run_that_its_placeholders_stop_reports_what_it_has(summary_of):
    summary = summary_of(COUNTED, "--arch sm_90 --dim n=100000")
    assert "placeholder" in summary["caveats"][0] and "stopped early: Reshape" in summary["caveats"][1]


@pytest.mark.parametrize(
    ("size", "outputs", "advice"), [(64, "y, weights", "output_attentions"), (320, "y", "up to 256")]
)
def test_unfused_attention_and_its_cures(summary_of, size, outputs, advice):
    flags = "--arch sm_90 --dim s=512"
    slow = summary_of(ATTENTION.format(size=size, outputs=outputs), flags)
    finding = slow["found"]["unfused_attention"]
    assert "MatMul 'mix'" in finding["problem"] and advice in finding["advice"] and finding["seconds"] > 0
    cured = summary_of(ATTENTION.format(size=min(size, 256), outputs="y"), flags)
    assert {each["family"] for each in cured["families"]} - {"layout copy"} == {"attention"}
    assert "unfused_attention" not in cured["found"]


def test_the_precision_options_save_what_was_promised(summary_of):
    def gemm_seconds(summary):
        return sum(each["estimated_seconds"] for each in summary["families"] if each["family"] == "GEMM")

    model = linear(2048, 1024)
    plain = summary_of(model)
    advice, saving = (plain["found"]["float32"][key] for key in ("advice", "seconds"))
    half, tf32 = (summary_of(model, f"--arch sm_90 --option use_{x}=1") for x in ("float16", "tf32"))
    assert "use_float16=1" in advice and "float32" not in half["found"]
    assert gemm_seconds(plain) - gemm_seconds(half) == pytest.approx(saving, rel=0.1)
    assert f"saves {format_seconds(gemm_seconds(plain) - gemm_seconds(tf32))}" in advice
    assert "use_tf32" not in tf32["found"]["float32"]["advice"]
    assert "use_tf32" not in summary_of(model, "--arch sm_75")["found"]["float32"]["advice"]


def test_large_transfers_weight_reads_and_layout_copies(summary_of):
    assert (
        "MatMulNBits"
        in summary_of(linear(1, 2048, np.float16), "--arch sm_75")["found"]["weight_reads"]["advice"]
    )
    found = summary_of("g (float[1000, 1000] x) => (y) { [flip] y = Transpose(x) }")["found"]
    assert found.keys() == {"host_transfer", "layout_copy"}
    assert "8 MB" in found["host_transfer"]["problem"] and "8 MB" in found["layout_copy"]["problem"]


def test_a_qdq_layer_that_runs_in_float32_and_its_cure(summary_of):
    def layer(axis):
        nodes = [
            helper.make_node("DequantizeLinear", ["x", "x_scale"], ["a"]),
            helper.make_node("DequantizeLinear", ["w", "w_scales"], ["b"], axis=axis),
            helper.make_node("MatMul", ["a", "b"], ["y"], "dense"),
        ]
        scales = np.linspace(1, 2, 64, dtype=np.float32)
        constants = {
            "x_scale": np.array(0.5, np.float32),
            "w": np.ones((64, 64), np.int8),
            "w_scales": scales,
        }
        return model_of(nodes, [declare("x", np.int8, [32, 64])], [declare("y", np.float32)], constants)

    assert "MatMul 'dense'" in summary_of(layer(0))["found"]["dequantized"]["problem"]
    assert "dequantized" not in summary_of(layer(1))["found"]


def test_weights_that_each_run_expands(summary_of):
    operands = np.ones((64, 4096), np.float16), np.ones(4096 * 2048, np.uint8), np.ones(4096 * 64, np.float16)
    sizes = {"K": 4096, "N": 4096, "block_size": 64, "quant_type": 1}
    model, _ = single_node("MatMulBnb4", *operands, constant=[1, 2], domain="com.microsoft", **sizes)
    assert (
        "MatMulNBits"
        in summary_of(model, "--arch sm_90 --shape x0=64,4096")["found"]["expanded_weights"]["advice"]
    )


@pytest.mark.sweep
def test_a_compiled_model_is_not_told_to_pass_an_option(gpurt_says):
    onnx.save(linear(2048, 1024), "m.onnx")
    gpurt_says("compile m.onnx --arch sm_80")
    findings = json.loads(gpurt_says("inspect m_ctx.onnx --arch sm_80 --json")[0])["summary"]["findings"]
    (advice,) = (each["advice"] for each in findings if each["kind"] == "float32")
    assert "compile its source" in advice


def test_sizes_that_were_not_given_draw_a_caveat(summary_of):
    text = "g (float[n, length] x) => (y) { y = Softmax(x) }"
    assert "taken as 1" in summary_of(text)["text"]
    assert "taken as 1" not in summary_of(text, "--arch sm_90 --dim length=9")["text"]


def test_small_kernels_get_a_sweep_to_try(summary_of):
    text = "g (float[n, 8] x) => (y) { a = Softmax(x)  b = Softmax<axis = 0>(a)  y = Softmax(b) }"
    assert (
        "--dim n=4,32,128" in summary_of(text, "--arch sm_90 --dim n=4")["found"]["small_kernels"]["advice"]
    )
    assert "small_kernels" not in summary_of(text, "--arch sm_90 --dim n=1000000")["found"]


@pytest.mark.parametrize("text", [NON_ZERO, ATTENTION.format(size=16, outputs="y").replace("b,", "1,")])
def test_a_dry_run_has_the_steps_of_a_real_one(gpurt_says, text):
    onnx.save(parse_model(text), "m.onnx")
    flags = "--dim n=40" if text is NON_ZERO else "--dim s=4"
    real, dry = (
        json.loads(gpurt_says(f"inspect m.onnx {flags} --json {more}")[0])
        for more in ("", f"--arch {present_architecture()}")
    )
    assert [x["steps"] for x in dry["plans"]] == [x["steps"] for x in real["plans"]]
    assert dry["summary"]["families"][0]["steps"] == real["summary"]["families"][0]["steps"]
    assert real["summary"]["device"].startswith("Emulated") and not real["summary"]["is_dry_run"]


@pytest.mark.sweep
@pytest.mark.sample
def test_a_dry_run_needs_no_cuda_library(tmp_path):
    onnx.save(linear(64, 256, np.float16), tmp_path / "m.onnx")
    script = """if True:
        import sys
        sys.modules.update(cupy=None, cuda=None)
        from gpurt.cli import main
        sys.exit(main(["inspect", sys.argv[1], "--arch", "sm_90", "--steps"]))"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "m.onnx"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "") and f"Plan on {CUDA}" in result.stdout


def test_a_dry_run_prints_a_kernel_and_refuses_the_cpu(gpurt_says):
    onnx.save(parse_model(NON_ZERO), "m.onnx")
    assert "__global__" in gpurt_says("inspect m.onnx --arch sm_80 --kernel 1")[0]
    assert "leave out --provider" in gpurt_says("inspect m.onnx --arch sm_80 --provider cpu", 1)[1]
    assert "sm_90" in gpurt_says("inspect m.onnx --arch h100", 1)[1]


def test_a_session_with_no_gpu_points_to_arch(summary_of):
    summary = summary_of(linear(64, 256), "--provider cpu")
    assert "--arch sm_90" in summary["text"] and summary["families"][0]["flops"] == 2 * 64 * 256**2
    assert summary["memory"] == [
        {"provider": CPU, "weight_bytes": 4 * 256**2, "intermediate_bytes": 4 * 64 * 256}
    ]


def test_typical_peaks_are_those_of_the_data_sheets():
    sheets = {"sm_75": 65, "sm_80": 312, "sm_86": 125, "sm_90": 989, "sm_120": 504}
    for architecture, teraflops in sheets.items():
        peaks = gpurt.get_gpu_peaks(gpurt.get_virtual_device(architecture))
        assert peaks.flops_per_second["float16"] == pytest.approx(teraflops * 1e12, rel=0.01)


def test_quantities_keep_three_digits():
    assert [format_quantity(n, "B") for n in (0, 999, 999_999, 1_234_567)] == [
        "0 B",
        "999 B",
        "1 MB",
        "1.23 MB",
    ]
    assert list(map(format_seconds, (2e-6, 0.0009999, 0.01234, 75))) == ["2 µs", "1 ms", "12.3 ms", "75 s"]
