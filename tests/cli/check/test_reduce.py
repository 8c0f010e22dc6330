"""`gpurt check --reduce` writes a small bug report whose command reproduces a planted fault."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import gpurt
from gpurt import prims
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.cli.check import bug_report, reduce_failure, reducer
from tests.cli.check.models import edit, save, save_mlp
from tests.cli.check.test_sources import QUANTIZERS

CHAIN = (
    "a = MatMul(x, w)  b = Tanh(a)  c = Neg(b)  d = Erf(c)  e = Add(d, b)  f = Softmax(e)  y = MatMul(f, w)"
)
WEIGHT = np.random.default_rng(0).normal(0, 0.2, (32, 32)).astype(np.float32)


def save_chain(nodes=CHAIN, **weights):
    save(f"g (float[n, 32] x) => (float[n, 32] y) {{ {nodes} }}", w=WEIGHT, **weights)


def operators(report):
    return [node["op_type"] for node in report["reduced"]["nodes"]]


@pytest.fixture
def no_children(monkeypatch):
    """Saves the second that a process takes to start, where nothing crashes."""
    monkeypatch.setattr(reduce_failure, "in_a_child", lambda function, *arguments: function(*arguments))


@pytest.fixture
def reproduce(gpurt_says, monkeypatch):
    """Runs a report's command in a folder that has only the report's files."""

    def run(report, status=1):
        os.mkdir("elsewhere")
        for name in report["reduced"]["files"]:
            shutil.move(name, "elsewhere")
        monkeypatch.chdir("elsewhere")
        return "".join(gpurt_says(report["reduced"]["command"].removeprefix("gpurt "), status))

    return run


@pytest.mark.usefixtures("no_children")
class TestInThisProcess:
    def test_a_wrong_node_is_all_that_is_left(self, check, skew, reproduce, gpurt_says):
        save_chain()
        skew("erf", 1.1)
        report = check("m.onnx --reduce bug.onnx", status=1)
        assert operators(report) == ["Erf"] and "DIFFERS" in reproduce(report)
        onnx.checker.check_model("bug.onnx", full_check=True)
        assert "DIFFERS from the test data" in gpurt_says("run bug.onnx -i bug_data --provider cpu", 1)[0]
        skew("erf", 1 / 1.1)
        gpurt_says("run bug.onnx -i bug_data --provider cpu")

    def test_a_search_that_stops_early_still_gives_a_report(self, check, skew, monkeypatch, reproduce):
        save_chain()
        skew("erf", 1.1)
        monkeypatch.setattr(reducer, "_MOST_TRIALS", 2)
        report = check("m.onnx --reduce bug.onnx", status=1)
        assert 1 < len(operators(report)) < 7 and "DIFFERS" in reproduce(report)

    def test_a_tie_is_not_taken_for_the_fault(self, check, skew):
        nodes = "a = Erf(x)  c = Div(a, step)  b = Floor(c)  y = Sin(b)"
        save(f"g (float[40000] x) => (y) {{ {nodes} }}", step=np.float32(0.01))
        skew("erf", 1.0002)
        skew("sin", 1.1)
        assert operators(check("m.onnx --reduce bug.onnx", status=1)) == ["Sin"]

    def test_a_fault_inside_a_loop_is_taken_out_of_it(self, check, skew):
        body = "b (int64 i, bool go, float[4] s) => (go, t) { e = Erf(s)  t = Neg(e) }"
        save(f'g (float[4] x) => (y) {{ y = Loop(three, "", x) <body = {body}> }}', three=np.int64(3))
        skew("erf", 1.1)
        assert operators(check("m.onnx --reduce bug.onnx", status=1)) == ["Erf"]

    def test_an_error_is_reduced_with_its_external_weights(self, check, monkeypatch, reproduce):
        save_chain("a = Tanh(x)  b = Mul(a, v)  c = Neg(b)  y = MatMul(c, w)", v=WEIGHT[0])
        edit("m.onnx", "m.onnx", id, save_as_external_data=True, size_threshold=0)
        elementwise = prims.elementwise
        monkeypatch.setattr(
            prims, "elementwise", lambda op, *xs: 1 / 0 if op == "multiply" else elementwise(op, *xs)
        )
        report = check("m.onnx --reduce bug.onnx", status=1)
        assert report["failure"]["kind"] == "error" and operators(report) == ["Mul"]
        assert "division by zero" in reproduce(report) and Path("bug_data/output_0.pb").exists()

    def test_weights_too_large_for_one_file_get_their_own(self, check, monkeypatch, reproduce):
        save_mlp(outlier=100)
        QUANTIZERS["blockwise"]()
        monkeypatch.setattr(bug_report, "_MOST_EMBEDDED_BYTES", 0)
        report = check("m.onnx --against source.onnx -i x.npy --reduce bug.onnx", status=1)
        assert "bug_source.onnx.data" in report["reduced"]["files"] and "fc1" in reproduce(report)

    def test_a_model_that_does_not_load_is_reduced(self, check, reproduce):
        save_chain(CHAIN.replace("Erf", "com.microsoft.Unheard"))
        model = onnx.load("m.onnx")
        model.opset_import.add(domain="com.microsoft", version=1)
        onnx.save(model, "m.onnx")
        report = check("m.onnx --reduce bug.onnx", status=1)
        assert operators(report) == ["Unheard"] and "Unheard" in reproduce(report)

    @pytest.mark.parametrize("tool", ["dynamic", "qdq", "qoperator"])
    def test_the_worst_layer_is_cut_out_of_both_models(self, check, reproduce, tool):
        save_mlp(outlier=100)
        QUANTIZERS[tool]()
        report = check("m.onnx --against source.onnx -i x.npy --reduce bug.onnx", status=1)
        assert "fc1" in reproduce(report)
        assert [node.name for node in onnx.load("bug_source.onnx").graph.node] == ["fc1"]

    def test_a_fault_that_does_not_recur_leaves_no_files(self, check, monkeypatch):
        save_chain()
        run, errors = gpurt.InferenceSession.run, iter([0, 0, 0, 0, 0, 1])
        monkeypatch.setattr(gpurt.InferenceSession, "run", lambda *x: [y + next(errors, 0) for y in run(*x)])
        assert check("m.onnx --reduce bug.onnx", status=1)["reduced"] is None
        assert os.listdir() == ["m.onnx"]

    def test_a_sound_model_leaves_no_files(self, check):
        save_chain()
        assert check("m.onnx --reduce bug.onnx")["reduced"] is None and os.listdir() == ["m.onnx"]

    @pytest.mark.sweep
    @pytest.mark.emulated
    def test_a_wrong_kernel_is_reduced(self, gpurt_says, monkeypatch, reproduce):
        make = CudaKernel.of

        def faulty(file, name, *rest, **constants):
            kernel = make(file, name, *rest, **constants)
            return (
                CudaKernel(name, kernel.whole_source.replace("exp(", "exp(0.5f * "))
                if "softmax" in file
                else kernel
            )

        save_chain()
        monkeypatch.setattr(CudaKernel, "of", faulty)
        report = json.loads(gpurt_says("check m.onnx --option use_tf32=0 --reduce bug.onnx --json", 1)[0])
        assert operators(report) == ["Softmax"] and "--option use_tf32=0" in report["reduced"]["command"]
        assert "The first node that differs is Softmax" in reproduce(report)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("m.onnx", "m.onnx exists"),
        ("link.onnx", "link.onnx exists"),
        ("mine.onnx", "mine_data exists"),
        ("bug.zip", "such as bug.onnx"),
        ("absent/bug.onnx", "does not exist"),
    ],
)
def test_no_file_is_replaced(gpurt_says, name, message):
    save_chain()
    os.mkdir("mine_data")
    os.symlink("nowhere", "link.onnx")
    assert message in gpurt_says(f"check m.onnx --reduce {name}", 1)[1]


PROVIDER = """
import os, signal
import numpy as np
from gpurt import plugins

class Ep(plugins.Ep):
    def get_capability(self, graph, support):
        kinds = {{node.op_type: node for node in graph.nodes}}
        if kinds.keys() >= {{"Neg", "Erf"}}:
            support.add_nodes_to_fuse([kinds["Neg"], kinds["Erf"]])

    def compile(self, graphs):
        return [lambda x: {result} for graph in graphs]

class Factory(plugins.EpFactory):
    name = "FusingExecutionProvider"

    def create_ep(self, devices, info):
        return Ep()

def create_ep_factories():
    return [Factory()]
"""
OPERATOR = """
import gpurt
registry = gpurt.CustomRegistry()

@registry.operator("com.example", "Square", cuda=True)
def square(x):
    return x * x if type(x).__module__ == "numpy" else {on_cuda}
"""


def run_process(line, status, launcher=()):
    """A plugin stays loaded, so it gets a process of its own."""
    environment = os.environ | {"PYTHONPATH": str(Path(gpurt.__file__).parents[1])}
    command = [sys.executable, *launcher, "-m", *shlex.split(line)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout or done.stderr


@pytest.mark.sweep
@pytest.mark.usefixtures("gpurt_says")
class TestWithPlugins:
    @pytest.mark.parametrize(
        ("result", "status"),
        [
            pytest.param("-np.tanh(x)", 1, marks=pytest.mark.sample),
            ("os.kill(os.getpid(), signal.SIGKILL)", -9),
        ],
    )
    def test_a_fault_that_needs_a_fusion_keeps_its_nodes(self, result, status):
        save_chain()
        Path("fusing.py").write_text(PROVIDER.format(result=result))
        line = "gpurt check m.onnx --plugin fusing.py --provider fusing --reduce bug.onnx --json"
        report = json.loads(run_process(line, 1))
        assert operators(report) == ["Neg", "Erf"]
        run_process(report["reduced"]["command"], status)

    @pytest.mark.parametrize(
        ("on_cuda", "words"), [("x + x", "differs is Square"), ("x[9, 9]", "too many indices")]
    )
    def test_a_custom_operator_is_checked_against_its_numpy_form(self, on_cuda, words):
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 21, "com.example": 1]>'
            "g (float[4] x) => (y) { a = Abs(x)  b = com.example.Square(a)  y = Add(a, b) }"
        )
        onnx.save(model, "m.onnx")
        Path("square.py").write_text(OPERATOR.format(on_cuda=on_cuda))
        line = "gpurt check m.onnx --plugin square.py --json"
        assert json.loads(run_process(f"{line} --provider cpu", 0))["against"] == "onnxruntime"
        emulated = ("-m", "tests.emulator")
        report = json.loads(run_process(f"{line} --reduce bug.onnx", 1, emulated))
        assert operators(report) == ["Square"] and Path("bug_data/output_0.pb").exists()
        assert words in run_process(report["reduced"]["command"], 1, emulated)
