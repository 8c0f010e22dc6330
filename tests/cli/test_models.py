"""The commands that run a model: run, bench, inspect and check."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from gpurt import prims
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.cli.bench import latency
from gpurt.cli.error_metric import error_between
from gpurt.prims import tape
from tests.support import CPU, CUDA, assert_same, oracle_session, parse_model, zoo

TEXT = """
    g (float[n, 4] x, float[n, 4] bias) => (float[n, 4] y) {
        [sum] a = Add(x, bias)
        [gate] b = Relu(a)
        [shares] c = Softmax(b)
        [twice] y = Add(c, c)
    }"""
FEEDS = {"x": np.arange(-4, 8, dtype=np.float32).reshape(3, 4), "bias": np.ones((3, 4), np.float32)}


@pytest.fixture(autouse=True)
def files(tmp_path):
    onnx.save(parse_model(TEXT), tmp_path / "m.onnx")
    np.savez(tmp_path / "feeds.npz", **FEEDS)
    (tmp_path / "data").mkdir()
    (y,) = oracle_session(parse_model(TEXT)).run(None, FEEDS)
    for name, array in zip(("input_0", "input_1", "output_0"), (*FEEDS.values(), y), strict=True):
        onnx.save_tensor(numpy_helper.from_array(array), tmp_path / f"data/{name}.pb")
    for name, array in FEEDS.items():
        np.save(tmp_path / f"{name}.npy", array)
    return y


@pytest.mark.parametrize(
    "inputs", ["-i feeds.npz", "-i x=feeds.npz -i bias.npy", "-i x.npy -i bias=data/input_1.pb", "-i data"]
)
def test_run_takes_each_kind_of_file(gpurt_says, files, inputs):
    report = json.loads(gpurt_says(f"run m.onnx {inputs} -o y.npz --provider cpu --json")[0])
    assert_same([np.load("y.npz")["y"]], [files])
    assert report["outputs"][0]["shape"] == [3, 4]
    assert report["outputs"][0]["mean"] == pytest.approx(0.5)
    assert report.get("agrees") == (True if inputs == "-i data" else None)


@pytest.mark.parametrize(
    ("kind", "saved", "file"),
    [("float", "float64", "a.npy"), ("int32", "int64", "a.npz"), ("bfloat16", "bfloat16", "a.npy")],
)
def test_run_takes_an_array_as_numpy_saves_it(gpurt_says, kind, saved, file):
    onnx.save(parse_model(f"g ({kind}[3] x) => ({kind}[3] y) {{ y = Neg(x) }}"), "n.onnx")
    (np.save if file == "a.npy" else np.savez)(file, np.array([1, 2, 3]).astype(saved))
    gpurt_says(f"run n.onnx -i {file} -o y.npz --provider cpu")
    assert np.load("y.npz")["y"].tolist() == [-1, -2, -3]


def test_run_refuses_numbers_that_do_not_fit_and_a_damaged_archive(gpurt_says):
    np.save("x.npy", np.full((3, 4), 1e300))
    assert "does not fit the input 'x'" in gpurt_says("run m.onnx -i x.npy", 1)[1]
    np.savez_compressed("x.npz", x=np.arange(4000.0))
    data = Path("x.npz").read_bytes()
    Path("x.npz").write_bytes(data[:60] + bytes([255] * 40) + data[100:])
    assert "x.npz is not" in gpurt_says("run m.onnx -i x.npz", 1)[1]


def test_test_data_may_hold_sequences_and_override_an_initializer(gpurt_says):
    text = """g (seq(float[2]) s, float[2] w) => (seq(float[2]) t) <float[2] w = {1, 1}> {
        t = SequenceInsert(s, w)
    }"""
    onnx.save(parse_model(text), "s.onnx")
    first, second = np.float32([[1, 2], [10, 20]])
    for name, value in {
        "input_0": numpy_helper.from_list([first]),
        "input_1": numpy_helper.from_array(second, "w"),
        "output_0": numpy_helper.from_list([first, second]),
    }.items():
        Path(f"data/{name}.pb").write_bytes(value.SerializeToString())
    assert json.loads(gpurt_says("run s.onnx -i data --provider cpu --json")[0])["agrees"]


def test_run_fails_on_wrong_test_data_and_keeps_an_existing_output(gpurt_says, files):
    onnx.save_tensor(numpy_helper.from_array(1.01 * files), "data/output_0.pb")
    assert "y DIFFERS from the test data" in gpurt_says("run m.onnx -i data", 1)[0]
    assert "--overwrite" in gpurt_says("run m.onnx -o feeds.npz", 1)[1]
    assert set(np.load("feeds.npz")) == {"x", "bias"}


def test_random_inputs_follow_the_seed_and_the_sizes_given(gpurt_says):
    def summary(options):
        return json.loads(gpurt_says(f"run m.onnx --provider cpu --json {options}")[0])["outputs"][0]

    assert summary("--dim n=5") == summary("--shape x=5x4 --seed 0") != summary("--dim n=5 --seed 1")
    assert (summary("")["shape"], summary("-i x.npy")["shape"]) == ([1, 4], [3, 4])


def test_run_takes_a_package_and_writes_a_profile(gpurt_says):
    gpurt_says("package build m.onnx -o pkg")
    report = json.loads(gpurt_says("run pkg -i data --profile p --json")[0])
    assert (report["provider"], report["agrees"]) == (CUDA, True)
    assert any(event["cat"] == "Kernel" for event in json.loads(Path(report["profile"]).read_bytes()))


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("run missing.onnx", 1, "missing.onnx"),
        ("run x.npy", 1, "x.npy"),
        ("run m.onnx -i m.onnx", 1, "not a .npy, .npz or .pb file of plain arrays: the magic string"),
        ("run m.onnx -i absent.npy", 1, "absent.npy"),
        ("run m.onnx -i data/output_0.pb", 1, "say which input"),
        ("run m.onnx -i z=x.npy", 1, "'z'"),
        ("run m.onnx -i .", 1, "input_0.pb"),
        ("run m.onnx --dim m=2", 1, "no named size 'm'; it has 'n'"),
        ("run m.onnx --dim n=-1", 2, "whole number"),
        ("run m.onnx --dim n=4611686018427387904", 1, "cannot have the shape"),
        ("run m.onnx --shape x=3,5", 1, "dimension 1"),
        ("run m.onnx -o nowhere/y.npz", 1, "nowhere"),
        ("run m.onnx --option use_tf32=maybe", 1, "use_tf32"),
        ("bench m.onnx --runs 0", 2, "whole number"),
        ("inspect m.onnx --kernel 99", 1, "no step 99"),
        ("inspect m.onnx --provider cpu --kernel 1", 1, "not one of gpurt's CUDA kernels"),
        ("check m.onnx --provider cpu --against numpy", 1, "with itself"),
        ("run m.onnx -o absent/y.npz", 1, "folder absent does not exist"),
        ("check m.onnx --tolerance nan", 2, "--tolerance"),
        ("run m.onnx -i data -i data", 1, "gives the input 'x' again"),
        ("run m.onnx -i z=feeds.npz", 1, "no array for the input 'z'"),
        ("run m.onnx -o y.npy", 1, ".npz"),
        ("check m.onnx --threads 99999999999", 2, "more than 4,096"),
        ("cache empty", 2, "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line(gpurt_says, line, status, cause):
    _, err = gpurt_says(line, status)
    assert err.startswith("gpurt: error: ") and err.count("\n") == 1 and cause in err


@pytest.mark.parametrize("command", ["run -o y.npz", "inspect --nodes", "check"])
def test_names_are_shown_as_text(gpurt_says, command):
    model, name = parse_model(TEXT), "../\x1b[31m[bold]\n\u202e"
    model.graph.node[-1].name = model.graph.node[-1].output[0] = model.graph.output[0].name = name
    onnx.save(model, "m.onnx")
    out, _ = gpurt_says(f"{command} m.onnx --provider cpu")
    assert r"../\x1b[31m[bold]\n\u202e" in out and out.replace("\n", "").isprintable()
    assert "y.npz" not in command or "/" not in "".join(np.load("y.npz"))


def test_bench_sets_gpurt_beside_onnxruntime(gpurt_says):
    report = json.loads(gpurt_says("bench m.onnx --provider cpu --runs 7 --dim n=2 --json")[0])
    assert report["shapes"] == {"x": [2, 4], "bias": [2, 4]}
    for figures in (report["gpurt"], report["onnxruntime"]):
        assert (figures["provider"], figures["runs"]) == (CPU, 7)
        assert 0 < figures["p50_ms"] <= figures["p90_ms"] <= figures["p99_ms"]


@pytest.mark.parametrize(
    ("milliseconds", "columns", "advice"),
    [
        ({"": 1}, [], None),
        ({"": 4, "use_tf32": 2}, ["gpurt, use_tf32=1"], "use_tf32=1` closes"),
        (
            {"": 9, "use_tf32": 5, "use_float16": 1},
            ["gpurt, use_tf32=1", "gpurt, use_float16=1"],
            "use_float16=1` closes",
        ),
        (
            {"": 9, "use_tf32": 5, "use_float16": 5},
            ["gpurt, use_tf32=1", "gpurt, use_float16=1"],
            "No option",
        ),
    ],
)
def test_bench_times_onnxruntime_as_it_comes_and_what_closes_a_gap(
    gpurt_says, monkeypatch, milliseconds, columns, advice
):
    """With planted times: onnxruntime-gpu takes 6 ms, or 2 with its default of TF32."""

    def planted(function, arguments, *rest):
        if function is latency._time_onnxruntime:
            return {"provider": CUDA, "p50_ms": 6 if rest[-1].get("use_tf32") == "0" else 2}
        feeds, figures = function(arguments)
        return feeds, figures | {"p50_ms": milliseconds["".join(dict(arguments.option))]}

    monkeypatch.setattr(latency, "in_new_process", planted)
    onnx.save(parse_model("g (float[2, 4, 4] x) => (y) { y = MatMul(x, x) }"), "gemm.onnx")
    report = json.loads(gpurt_says("bench gemm.onnx --runs 1 --json")[0])
    assert advice in report.pop("advice") if advice else "advice" not in report
    assert list(report) == ["shapes", "gpurt", "onnxruntime", "onnxruntime by default", *columns]


def test_inspect_shows_fusions_and_a_kernel_that_compiles(gpurt_says):
    from gpurt.backends.cuda.driver.compiler import compile_source

    (plan,) = json.loads(gpurt_says("inspect m.onnx --json")[0])["plans"]
    assert plan["steps"][0]["nodes"] == ["Relu node 'gate'", "Add node 'sum'"]
    assert f"{CUDA} runs 4 nodes\n  2 Add, 1 Relu, 1 Softmax" in gpurt_says("inspect m.onnx --steps")[0]
    source, _ = gpurt_says("inspect m.onnx --kernel 1")
    assert '#include "' not in source and compile_source(source, 90).cubin
    assert json.loads(gpurt_says("inspect m.onnx --kernel 1 --json")[0]) == {"source": source[:-1]}


def test_inspect_says_why_a_node_is_on_the_cpu_though_it_cannot_run(gpurt_says):
    onnx.save(parse_model("g (string[2] s) => (string[2] t) { [join] t = StringConcat(s, s) }"), "s.onnx")
    out, err = gpurt_says("inspect s.onnx --steps")
    assert f"StringConcat 'join'; not on {CUDA}: " in out and "no plan to show" in err
    np.save("s.npy", np.array(["a", "b"]))
    assert f"Ran on {CPU}" in gpurt_says("run s.onnx -i s.npy")[0]


@pytest.mark.parametrize("against", ["onnxruntime", "numpy"])
def test_check_names_the_node_of_a_faulty_kernel(gpurt_says, monkeypatch, against):
    assert json.loads(gpurt_says(f"check m.onnx --against {against} --json")[0])["agrees"]
    make = CudaKernel.of

    def faulty(file, name, *rest, **constants):
        kernel = make(file, name, *rest, **constants)
        if "softmax" not in file:
            return kernel
        return CudaKernel(name, kernel.whole_source.replace("exp(", "exp(0.5f * "))

    monkeypatch.setattr(CudaKernel, "of", faulty)
    out, _ = gpurt_says(f"check m.onnx -i feeds.npz --against {against}", 1)
    assert "The first node that differs is Softmax 'shares'" in out


def test_check_follows_the_data_through_nodes_that_are_out_of_order(gpurt_says, monkeypatch):
    text = "g (float[9] x) => (y) { y = Neg(b)  b = Abs(a)  [wrong] a = Erf(n)  n = Neg(x) }"
    onnx.save(parse_model(text), "u.onnx")
    elementwise = prims.elementwise
    monkeypatch.setattr(prims, "elementwise", lambda op, *xs: elementwise(op.replace("erf", "tanh"), *xs))
    culprit = json.loads(gpurt_says("check u.onnx --provider cpu --json", 1)[0])["first_difference"]
    assert (culprit["name"], culprit["index"]) == ("wrong", 2)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ("--option use_tf32=1", 0.0625),
        ("--option use_tf32=1 --provider cpu", 0.001),
        ("--option use_ep_level_unified_stream=1", 0.001),
    ],
)
def test_only_a_lower_precision_widens_the_tolerance(gpurt_says, options, tolerance):
    assert json.loads(gpurt_says(f"check m.onnx {options} --json")[0])["tolerance"] == tolerance


@pytest.mark.models
@pytest.mark.sample
def test_check_finds_a_fault_planted_in_one_node_of_minilm(gpurt_says, monkeypatch):
    line = f"check {zoo.minilm()} --provider cpu --dim sequence_length=9 --json"
    assert json.loads(gpurt_says(line)[0])["agrees"]
    (victim,) = [node.name for node in onnx.load(zoo.minilm()).graph.node if node.op_type == "Erf"][3:4]
    elementwise = prims.elementwise

    def faulty(op, *operands):
        is_victim = op == "erf" and repr(victim) in tape.current_tape().origin
        return elementwise("tanh" if is_victim else op, *operands)

    monkeypatch.setattr(prims, "elementwise", faulty)
    assert json.loads(gpurt_says(line, 1)[0])["first_difference"]["name"] == victim


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, np.nan, np.inf], [1.0, np.nan, np.inf], 0),
        ([1.0, 0.0], [1.0, np.nan], np.inf),
        ([2**53 + 1], [2**53], np.inf),
        ([1.5, -3e38], [1.0, -3e38], 0.25),
        ([0.5], [0.0], 0.5),
        ([[1.0]], [1.0], np.inf),
    ],
)
def test_the_error_between_results(actual, expected, error):
    assert error_between(np.array(actual), np.array(expected)) == error


def test_check_takes_a_package(gpurt_says):
    model = parse_model("g (float[512] x) => (float[512] y) { y = Add(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.arange(512, dtype=np.float32), "w"))
    onnx.save(model, "weighted.onnx")
    gpurt_says("package build weighted.onnx -o pkg")
    report = json.loads(gpurt_says("check pkg --provider cpu --json")[0])
    assert (report["against"], report["agrees"]) == ("onnxruntime", True)
