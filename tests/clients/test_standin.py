"""`install_as_onnxruntime` and `gpurt exec`. Each needs a new process, so most are left out of plain runs."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import gpurt
from gpurt.cli import main
from tests.clients.environments import without_onnxruntime
from tests.support import CUDA, import_onnxruntime, parse_model

CHECKOUT = Path(__file__).parents[2]
EXEC = [sys.executable, "-m", "gpurt", "exec"]
EMULATE = [sys.executable, "-m", "tests.emulator"]
AS_CLIENTS_LOOK = """
import importlib.metadata, importlib.util, sys
import gpurt
assert "onnxruntime" not in sys.modules
gpurt.install_as_onnxruntime()
gpurt.install_as_onnxruntime()
assert importlib.util.find_spec("onnxruntime")
from onnxruntime.capi._pybind_state import SessionOptions, get_hardware_devices
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NotImplemented
import onnxruntime, onnxruntime.backend
assert importlib.util.find_spec("onnxruntime")
assert not importlib.util.find_spec("onnxruntime.capi._ld_preload")
assert onnxruntime.InferenceSession is gpurt.InferenceSession and InvalidArgument is gpurt.InvalidArgument
assert onnxruntime.capi.onnxruntime_inference_collection.OrtValue is gpurt.OrtValue
assert onnxruntime.backend.supports_device("CPU")
assert onnxruntime.__version__ == onnxruntime.get_version_string() == "1.32.0" != gpurt.__version__
assert importlib.metadata.version("onnxruntime").startswith("1.")
assert [each.name for each in importlib.metadata.distributions(name="onnxruntime")] == ["onnxruntime"]
from gpurt.cli.sessions import import_onnxruntime
assert import_onnxruntime() is None
"""


def run(folder, *command, path=(), **keywords):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, CHECKOUT]))}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, **keywords)


def printed(folder, *command, **keywords):
    result = run(folder, *command, **keywords)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.sweep
@pytest.mark.sample
def test_beside_onnxruntime_the_runtime_is_gpurt_and_the_tools_are_its_own(tmp_path):
    tools = "from onnxruntime.quantization import quantize_dynamic\nprint(quantize_dynamic.__module__)"
    assert printed(tmp_path, sys.executable, "-c", AS_CLIENTS_LOOK + tools) == [
        "onnxruntime.quantization.quantize"
    ]


@pytest.mark.sweep
def test_it_works_without_onnxruntime(tmp_path):
    python = without_onnxruntime(sys.executable, tmp_path / "environment")
    assert "No module named 'onnxruntime'" in run(tmp_path, python, "-c", "import gpurt, onnxruntime").stderr
    rest = """
from onnxruntime.transformers.io_binding_helper import TypeHelper
print(*(TypeHelper.ort_type_to_numpy_type(f"tensor({name})").__name__ for name in ("float", "int64")))
assert not importlib.util.find_spec("onnxruntime.quantization")
assert not list(importlib.metadata.distributions(name="onnxruntime", path=list(sys.path)))  # as pip asks
"""
    assert printed(tmp_path, python, "-c", AS_CLIENTS_LOOK + rest) == ["float32", "int64"]


def test_it_is_too_late_once_onnxruntime_is_imported():
    real, finders = import_onnxruntime(), list(sys.meta_path)
    with pytest.raises(RuntimeError, match="imported already"):
        gpurt.install_as_onnxruntime()
    assert sys.meta_path == finders and real.InferenceSession is not gpurt.InferenceSession


def test_exec_passes_on_arguments_input_and_status_and_imports_nothing(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('customized')\nmark = 'mine'")
    (tmp_path / "program.py").write_text(
        "import sys, sitecustomize\n"
        "print(__name__, sitecustomize.mark, input(), 'numpy' in sys.modules, *sys.argv)\n"
        "sys.exit(7)"
    )
    words = ["program.py", "--help", "-m", "--", "--version"]
    result = run(tmp_path, *EXEC, *words, path=[tmp_path / "site"], input="typed")
    assert result.stdout.split() == ["customized"] * 2 + ["__main__", "mine", "typed", "False", *words]
    assert result.returncode == 7


def test_exec_runs_an_executable_by_its_path(tmp_path):
    assert printed(tmp_path, *EXEC, sys.executable, "-c", "print(6 * 7)") == ["42"]


@pytest.mark.sweep
def test_exec_reaches_child_processes(tmp_path):
    (tmp_path / "program.py").write_text(
        """
import multiprocessing, os, subprocess, sys

def report():
    import onnxruntime
    print(onnxruntime.InferenceSession.__module__.partition(".")[0], flush=True)

if __name__ == "__main__":
    for method in ("spawn", "forkserver"):
        process = multiprocessing.get_context(method).Process(target=report)
        process.start()
        process.join()
    for environment in (None, {"PYTHONPATH": os.pathsep.join(sys.path)}):
        subprocess.run([sys.executable, "-c", "import program; program.report()"], env=environment)
    import gpurt
    gpurt.install_as_onnxruntime()
    report()
"""
    )
    assert printed(tmp_path, *EXEC, "-m", "program") == ["gpurt"] * 5


@pytest.mark.sweep
def test_exec_runs_a_command_on_the_path_which_gets_the_signals(tmp_path):
    command = tmp_path / "waiter"
    command.write_text(f"#!{sys.executable}\nprint('waiting', flush=True)\ninput()")
    command.chmod(0o755)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PATH": str(tmp_path)}
    with subprocess.Popen([*EXEC, "waiter"], cwd=CHECKOUT, env=environment, **pipes) as process:
        assert process.stdout.readline() == "waiting\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize("command", [[*EMULATE, *EXEC[1:]], [*EXEC, *EMULATE[1:]]], ids=["inside", "around"])
def test_exec_and_the_emulator_keep_each_other_working(tmp_path, command):
    (tmp_path / "program.py").write_text("import onnxruntime as o; print(o.get_available_providers()[0])")
    assert printed(tmp_path, *command, "program.py") == [CUDA]


@pytest.mark.sweep
def test_bench_and_check_do_not_take_gpurt_for_onnxruntime(tmp_path):
    onnx.save(parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    check = run(tmp_path, *EXEC, "-m", "gpurt", "check", "model.onnx", "--against", "onnxruntime")
    assert check.returncode == 1 and "onnxruntime" in check.stderr
    bench = run(tmp_path, *EXEC, "-m", "gpurt", "bench", "model.onnx", "--runs", "1", "--json", check=True)
    assert list(json.loads(bench.stdout)) == ["shapes", "gpurt"]


def test_mistakes_get_one_line(capsys):
    assert main(["exec", "no-such-script.py"]) == 1
    assert capsys.readouterr().err == "gpurt: error: there is no script or command 'no-such-script.py'\n"
    with pytest.raises(SystemExit, match="2"):
        main(["exec", "-m"])
    assert "name a script" in capsys.readouterr().err
