"""`--plugin` brings custom operators and providers to every command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import gpurt
from gpurt.api import plugin_loader
from tests.llm.checkpoints import write_checkpoint

EXAMPLES = Path(gpurt.__file__).parents[1] / "docs/examples"
MODEL = """<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
example (float[n] x) => (float[n] y) {
    doubled = Add(x, x)
    y = com.example.Softsign<softness=2.0>(doubled)
}"""
X = np.float32([-3, 0, 1])
EXPECTED = X / (1 + abs(X))
HEAD = "import gpurt\nregistry = gpurt.CustomRegistry()\n"
OPERATOR = '@registry.operator("com.example", "Softsign")\ndef softsign(x, *, softness: float):\n'
SOFTSIGN = f"{HEAD}{OPERATOR}    return x / (softness + abs(x))\n"


@pytest.fixture(autouse=True)
def files(gpurt_says, monkeypatch):
    """Writes the model and the example plugins, and unloads whatever the test loads."""
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.save("x.npy", X)
    shutil.copy(EXAMPLES / "custom_operator.py", "ops.py")
    shutil.copy(EXAMPLES / "plugin_provider.py", "toy.py")
    monkeypatch.setattr(plugin_loader, "_registries", [])
    monkeypatch.setattr(plugin_loader, "_loaded", loaded := {})
    yield
    for name, plugin in loaded.items():
        if plugin.providers:
            gpurt.unregister_execution_provider_library(name)


def run_model(gpurt_says, flags, model="model.onnx"):
    report = json.loads(gpurt_says(f"run {model} -i x.npy -o y.npz --overwrite --json {flags}")[0])
    np.testing.assert_allclose(np.load("y.npz")["y"], EXPECTED, rtol=1e-6)
    return report["provider"]


@pytest.mark.parametrize("name", ["toy", "ToyExecutionProvider"])
def test_operators_and_a_provider_from_files(gpurt_says, name):
    flags = f"--plugin ops.py --plugin toy.py --plugin ./ops.py --provider {name}"
    assert run_model(gpurt_says, flags) == "ToyExecutionProvider"


def test_one_file_holds_operators_and_a_provider(gpurt_says):
    Path("both.py").write_text(Path("toy.py").read_text() + SOFTSIGN)
    assert run_model(gpurt_says, "--plugin both.py --provider toy") == "ToyExecutionProvider"
    assert run_model(gpurt_says, "--plugin both.py --provider cpu") == "CPUExecutionProvider"


def test_a_plugins_provider_gets_the_options(gpurt_says):
    spying = Path("toy.py").read_text().replace("return ToyEp()", "return print(info.options) or ToyEp()")
    Path("toy.py").write_text(spying)
    out, err = gpurt_says("run model.onnx --plugin ops.py --plugin toy.py --provider toy --option a=1 --json")
    assert "{'a': '1'}" in err and json.loads(out)


def test_a_module_is_found_on_the_path_and_not_in_the_current_folder(gpurt_says, monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    Path("my_ops.py").write_text(SOFTSIGN)
    assert "by its path: ./my_ops.py" in gpurt_says("run model.onnx --plugin my_ops", 1)[1]
    monkeypatch.syspath_prepend(Path.cwd())
    run_model(gpurt_says, "--plugin my_ops --provider cpu")
    del sys.modules["my_ops"]


def test_a_registry_that_was_merged_into_another_is_no_duplicate(gpurt_says):
    Path("ops.py").write_text(f"{SOFTSIGN}everything = gpurt.CustomRegistry()\neverything.update(registry)\n")
    run_model(gpurt_says, "--plugin ops.py --provider cpu")


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("\ndef broken(:\n", "bad.py, line 2: SyntaxError"),
        ("import json\n\njson.loads('')", "bad.py, line 3: JSONDecodeError"),
        (
            "import ops",
            "bad.py, line 1: ModuleNotFoundError: No module named 'ops'. To import the files beside",
        ),
        ("raise SystemExit(2)", "bad.py, line 1: SystemExit: 2. Put its script under"),
        (HEAD, "holds nothing to load"),
        (f"{HEAD}{OPERATOR}    return x.nope\n", "has no attribute 'nope' (bad.py, line 5)"),
    ],
)
def test_a_faulty_plugin_is_named_with_its_line(gpurt_says, monkeypatch, source, error):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    Path("bad.py").write_text(source)
    assert error in gpurt_says("run model.onnx --provider cpu --plugin bad.py", 1)[1]


@pytest.mark.parametrize(
    ("plugin", "error"),
    [
        ("gone.py", "gone.py does not exist"),
        ("libops.so", "not C libraries"),
        ("twin.py", "registered already"),
    ],
)
def test_a_plugin_that_cannot_be_loaded(gpurt_says, plugin, error):
    Path("twin.py").write_text(Path("ops.py").read_text())
    assert error in gpurt_says(f"run model.onnx --plugin ops.py --plugin {plugin}", 1)[1]


def test_doctor_lists_what_the_plugins_hold(gpurt_says, monkeypatch):
    monkeypatch.setattr(gpurt, "get_hardware_devices", list)
    report = json.loads(gpurt_says("doctor --plugin ops.py --plugin toy.py --json")[0])
    found = [(each["operators"], each["providers"]) for each in report["plugins"]]
    assert found == [(["com.example::Softsign"], {}), ([], {"ToyExecutionProvider": 1})]


def test_a_plugins_provider_compiles(gpurt_says):
    hook = "    def get_ep_context(self, graph, compiled):\n        return plugins.EpContext(b'code')\n\n"
    Path("toy.py").write_text(
        Path("toy.py").read_text().replace("    def compile(", f"{hook}    def compile(")
    )
    gpurt_says("compile model.onnx --embed --plugin ops.py --plugin toy.py --provider toy")
    assert [node.op_type for node in onnx.load("model_ctx.onnx").graph.node] == ["EPContext", "Softsign"]


def test_a_package_needs_the_plugin_and_does_not_name_it(gpurt_says):
    gpurt_says("package build model.onnx -o built --plugin ops.py")
    gpurt_says("package verify built --plugin ops.py")
    run_model(gpurt_says, "--plugin ops.py --provider cpu", "built")
    plugin_loader._registries.clear()
    assert "--plugin FILE" in gpurt_says("package verify built", 1)[1]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "line",
    [
        "inspect model.onnx",
        "tune model.onnx",
        "compile model.onnx --arch sm_90",
        "package build model.onnx -o built --arch sm_90",
        "bench model.onnx --alone --runs 1 --plugin toy.py --provider toy",
    ],
)
def test_the_other_commands(gpurt_says, line):
    assert json.loads(gpurt_says(f"{line} --plugin ops.py --json")[0])


@pytest.mark.sweep
def test_exec_passes_plugins_to_the_program_and_its_children(tmp_path):
    Path("app.py").write_text(
        "import os, subprocess, sys\n"
        "if len(sys.argv) == 1:\n"
        "    paths = map(os.path.abspath, ('app.py', 'model.onnx'))\n"
        "    sys.exit(subprocess.call([sys.executable, *paths], cwd='..'))\n"
        "import onnxruntime\n"
        "session = onnxruntime.InferenceSession(sys.argv[1], None, ['ToyExecutionProvider'])\n"
        "print(session.get_providers()[0], *session.run(None, {'x': [1]})[0])\n"
    )
    command = [sys.executable, "-m", "gpurt", "exec", "--plugin", "ops.py", "--plugin", "toy.py", "app.py"]
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES.parents[1])}
    assert subprocess.check_output(command, text=True, env=environment) == "ToyExecutionProvider 0.5\n"


@pytest.mark.sweep
def test_ray_workers_load_the_plugins(gpurt_says, monkeypatch, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"x": X}), "in.parquet")
    (installed := tmp_path / "installed").mkdir()
    Path("ops.py").rename(installed / "batch_ops.py")
    Path("batch_ops.py").write_text("raise RuntimeError('the current folder is not on the path')")
    monkeypatch.setattr(sys, "path", [str(installed), *filter(None, sys.path)])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(installed), str(EXAMPLES.parents[1])]))
    flags = "--plugin batch_ops --plugin toy.py --provider toy --workers 1"
    out, err = gpurt_says(f"batch model.onnx in.parquet out.parquet {flags}")
    assert "3 rows on ToyExecutionProvider" in out and "rows/s" not in err
    np.testing.assert_allclose(pq.read_table("out.parquet")["y"], EXPECTED, rtol=1e-6)


@pytest.mark.sweep
def test_a_language_model_runs_on_a_plugins_provider(gpurt_says, tmp_path, monkeypatch):
    monkeypatch.setenv("GPURT_CACHE_DIR", str(tmp_path / "cache"))
    line = f"generate {write_checkpoint(tmp_path / 'model')} Hi --max-tokens 4 --json --plugin toy.py"
    toy, cpu = (json.loads(gpurt_says(f"{line} --provider {name}")[0]) for name in ("toy", "cpu"))
    assert toy["provider"] == "ToyExecutionProvider" and toy["tokens"] == cpu["tokens"]
