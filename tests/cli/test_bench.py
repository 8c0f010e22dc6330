"""`gpurt bench`'s profiles, sweeps and plots."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

import gpurt
from gpurt.cli import bench, peaks
from gpurt.cli.bench import latency, profile
from gpurt.cli.terminal import CommandError
from gpurt.roofline import DevicePeaks
from tests.support import CPU, CUDA, parse_model

LAYER = """g (float[n, 16] x, float[16, k] w, float[k] b) => (y) {
    [project] m = MatMul(x, w)  [shift] a = Add(m, b)  [gate] r = Relu(a)  [shares] y = Softmax(r) }"""

PLUGIN = """
import gpurt
registry = gpurt.CustomRegistry()
@registry.operator("com.example", "Twice")
def twice(x):
    print("no part of the JSON")
    return 2 * x
"""


@pytest.fixture(autouse=True)
def model(tmp_path):
    onnx.save(parse_model(LAYER), tmp_path / "m.onnx")


@pytest.fixture
def in_this_process(monkeypatch):
    for module in (bench, latency):
        monkeypatch.setattr(module, "in_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(peaks, "_UNCACHED_SHAPE", (64, 64))
    monkeypatch.setattr(peaks, "_GEMM_SIZE", 64)


def step(microseconds, node, kernel, op_types=("MatMul", "Relu"), **cost):
    details = {"provider": CUDA, "step": kernel, "nodes": [node, "gate"], "op_types": list(op_types)}
    return {"cat": "Node", "dur": microseconds, "args": details | {"family": "GEMM"} | cost}


def test_the_shares_of_a_planted_trace():
    def run(scale):
        work = {"bytes": 2000, "flops": 40_000, "arithmetic": "float16"}
        first = [step(8 * scale, "a", "cublasLtMatmul", **work), step(2 * scale, "a", "map")]
        end = {"cat": "Session", "name": "model_run", "dur": 50 * scale}
        return [*first, step(30 * scale, "b", "wgmma_gemm", **work), end]

    device = DevicePeaks("card", 1e9, {"float32": 1e9, "float16": 8e9})
    cut_off = run(1)[:2]
    report = profile.summarize([*run(1000), *run(1), *run(9), *run(1), *cut_off], {CUDA: device}, 1)
    assert (report["runs"], report["run_seconds"], report["step_seconds"]) == pytest.approx((3, 50e-6, 40e-6))
    slow, fast = report["nodes"]
    assert (slow["nodes"], fast["kernels"], fast["steps"]) == (["b", "gate"], ["cublasLtMatmul", "map"], 2)
    assert [fast[x] for x in ("share", "bandwidth_share", "arithmetic_share")] == pytest.approx(
        [0.25, 0.2, 0.5]
    )
    (operator,) = report["operators"]
    assert (operator["op_types"], operator["flops"]) == (["MatMul", "Relu"], 80_000)
    assert operator["arithmetic_share"] == pytest.approx(10 / 40)
    with pytest.raises(CommandError, match="more steps than a profile holds"):
        profile.summarize(cut_off, {}, 0)


def test_a_nodes_kernels_of_several_families_share_a_row():
    steps = [step(1, "a", "map", family="elementwise"), step(2, "a", "scan", family="reduction")]
    report = profile.summarize([*steps, {"cat": "Session", "name": "model_run", "dur": 5}], {}, 0)
    for (row,) in (report["nodes"], report["operators"]):
        assert (row["family"], row["kernels"], row["share"]) == ("reduction", ["map", "scan"], 1)


def test_a_step_that_skips_counted_flops_has_no_share_of_arithmetic():
    events = [step(1, "a", "attention", flops=5000), {"cat": "Session", "name": "model_run", "dur": 2}]
    (row,) = profile.summarize(events, {CUDA: DevicePeaks("card", 1e9, {"float32": 1e9})}, 0)["nodes"]
    assert row["arithmetic_share"] is None


def test_a_cpu_peak_that_was_timed_too_low_is_raised(gpurt_says, in_this_process, monkeypatch):
    monkeypatch.setattr(profile, "measure_cpu_peaks", lambda _: DevicePeaks("busy", 1e9, {"float32": 1}))
    out, _ = gpurt_says("bench m.onnx --provider cpu --dim n=12 --dim k=32 --runs 3 --alone --profile --json")
    (gemm,) = (row for row in json.loads(out)["profile"]["nodes"] if row["flops"])
    assert 0 < gemm["arithmetic_share"] <= 1


@pytest.mark.parametrize(("flag", "provider"), [("cuda", CUDA), ("cpu", CPU)])
def test_a_profile_accounts_for_every_node(gpurt_says, in_this_process, flag, provider):
    line = f"bench m.onnx --provider {flag} --dim n=12 --dim k=32 --runs 2 --alone --profile"
    report = json.loads(gpurt_says(f"{line} --json")[0])
    assert list(report) == ["shapes", "gpurt", "profile"]
    rows, (device,) = report["profile"]["nodes"], report["profile"]["peaks"].values()
    assert sorted(node for row in rows for node in row["nodes"]) == ["gate", "project", "shares", "shift"]
    assert sum(row["share"] for row in rows) == pytest.approx(1) and report["profile"]["runs"] == 2
    (gemm,) = (row for row in rows if row["flops"])
    assert (gemm["provider"], gemm["flops"]) == (provider, 2 * 12 * 16 * 32)
    rate = device["flops_per_second"]["float32"]
    assert gemm["arithmetic_share"] == pytest.approx(gemm["flops"] / gemm["seconds"] / rate)
    text, _ = gpurt_says(f"{line} --top 9 --plot roofline.svg")
    assert ("gate +1 fused" in text) == (provider == CUDA) and max(map(len, text.splitlines())) <= 100
    assert "GEMM" in ElementTree.parse("roofline.svg").getroot().itertext()


@pytest.mark.sweep
@pytest.mark.sample
def test_a_plugins_operator_is_profiled_in_the_child_process(tmp_path):
    (tmp_path / "ops.py").write_text(PLUGIN)
    model = parse_model("g (float[n] x) => (float[n] y) { [mine] y = com.example.Twice(x) }")
    model.opset_import.append(onnx.helper.make_opsetid("com.example", 1))
    onnx.save(model, tmp_path / "m.onnx")
    flags = "--plugin ops.py --provider cpu --runs 1 --alone --profile --json"
    command = [sys.executable, "-m", "gpurt", "bench", "m.onnx", *flags.split()]
    environment = os.environ | {"PYTHONPATH": str(Path(gpurt.__file__).parents[1])}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment)
    assert [row["nodes"] for row in json.loads(output)["profile"]["nodes"]] == [["mine"]]


def test_a_gpus_peaks_come_from_its_attributes():
    """The emulator's memory has 4,096 lanes at 2 GHz."""
    device = next(each for each in gpurt.get_ep_devices() if each.ep_name == CUDA)
    assert gpurt.get_gpu_peaks(device).bytes_per_second == 2 * 2e9 * 512
    with pytest.raises(gpurt.InvalidArgument, match="only a CUDA device"):
        gpurt.get_gpu_peaks(gpurt.get_ep_devices()[0])


def test_a_sweep_covers_each_combination(gpurt_says, in_this_process):
    line = "bench m.onnx --provider cpu --dim n=1,8 --dim k=2,4,2 --runs 1"
    points = json.loads(gpurt_says(f"{line} --json")[0])["sweep"]
    assert [tuple(each["sizes"].values()) for each in points] == [(1, 2), (1, 4), (8, 2), (8, 4)]
    assert [each["shapes"]["w"] for each in points] == [[16, 2], [16, 4]] * 2
    assert all(each["onnxruntime"]["p50_ms"] > 0 for each in points)
    heading, *rows = gpurt_says(line)[0].splitlines()
    assert heading.split()[:2] == ["n", "k"] and "speed-up" in heading and len(rows) == 4


def test_the_sweep_that_inspect_suggests_moves_all_batch_axes(gpurt_says, in_this_process):
    text = "g (float[a, 8] x, float[b, 8] z) => (y) { c = Concat<axis = 1>(x, z)  y = Softmax(c) }"
    onnx.save(parse_model(text), "m.onnx")
    (finding,) = json.loads(gpurt_says("inspect m.onnx --arch sm_90 --json")[0])["summary"]["findings"]
    command = finding["advice"].split("`")[1].removeprefix("gpurt ")
    points = json.loads(gpurt_says(f"{command} m.onnx --provider cpu --runs 1 --alone --json")[0])["sweep"]
    assert [each["shapes"] for each in points] == [{"x": [n, 8], "z": [n, 8]} for n in (1, 8, 32)]


def test_a_size_that_a_given_input_fixes_is_not_swept(gpurt_says, in_this_process):
    """Each row would time the same input, and claim a throughput that grows with the size."""
    out, err = gpurt_says("bench m.onnx --provider cpu --shape x=1,16 --dim n=1,8 --runs 1 --alone", 1)
    assert out.splitlines()[-1].split() == ["8", "failed"] and "--dim cannot make it 8" in err


def test_a_sweep_goes_on_past_a_size_that_fails(gpurt_says, in_this_process):
    onnx.save(parse_model("g (float[n] x, float[4] b) => (y) { y = Add(x, b) }"), "m.onnx")
    out, err = gpurt_says("bench m.onnx --provider cpu --dim n=1,3,4 --runs 1 --alone --plot s.png", 1)
    assert [line.split()[1] == "failed" for line in out.splitlines()[1:]] == [False, True, False]
    assert "error: at n=3: " in err and Path("s.png").read_bytes().startswith(b"\x89PNG")
    assert "no named size 'm'" in gpurt_says("bench m.onnx --dim m=1,2", 1)[1]


def test_a_models_names_stay_text_in_a_plot(gpurt_says, in_this_process):
    model, name = parse_model(LAYER), r"$\oops{<b>$"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    onnx.save(model, "m.onnx")
    gpurt_says(f"bench m.onnx --provider cpu --dim '{name}=0,2' --dim k=2,3 --runs 1 --alone --plot s.svg")
    texts = set(ElementTree.parse("s.svg").getroot().itertext())
    assert {name, "gpurt, k=3"} <= texts and not any("mathdefault" in text for text in texts)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--plot p.png", "add --dim NAME=1,8,32 or --profile"),
        ("--profile --plot p.txt", ".png, .svg, .pdf"),
        ("--profile --plot absent/p.png", "create its folder"),
    ],
)
def test_a_plot_that_cannot_be_drawn_is_refused_before_any_timing(gpurt_says, flags, message):
    _, err = gpurt_says(f"bench m.onnx {flags}", 1)
    assert message in err and "Timing" not in err


def test_a_plot_names_the_extra_that_it_needs(gpurt_says, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "gpurt.cli.bench.plots", raising=False)
    monkeypatch.delattr(bench, "plots", raising=False)
    assert '".[plot]"' in gpurt_says("bench m.onnx --profile --plot p.png", 1)[1]
