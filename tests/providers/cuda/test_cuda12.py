"""The `cuda12` extra, in an environment of its own, on an emulated driver that is too old for CUDA 13."""

import hashlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import zoo

ROOT = Path(__file__).parents[3]
TEST_TOOLS = ["matplotlib", "onnx==1.24.*", "onnxruntime", "pytest", "ziglang"]

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def python():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    requirements = [*project["dependencies"], *extras["cuda12"], *extras["llm"], *TEST_TOOLS]

    def install(folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, *requirements], check=True)

    digest = hashlib.sha256(repr(requirements).encode()).hexdigest()[:8]
    return zoo.built_once(f"cuda12-{digest}", install) / "bin/python"


def on_an_old_driver(python, *arguments):
    command = [python, "-m", "tests.emulator", "--driver", "old", *arguments]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_the_doctor_finds_the_gpu_usable(python):
    report = on_an_old_driver(python, "-m", "gpurt", "doctor", "--json")
    assert '"cupy-cuda12x": "' in report and '"ok": true' in report


def test_decoders_encoders_and_convolutions_give_right_answers(python, tmp_path):
    cases = [
        "decoder-float16-shared-BNHS",
        "decoder-int4-shared-BNSH",
        "encoder-float32",
        "resnet-float16-x8",
    ]
    report = on_an_old_driver(python, "-m", "bench.gpu", "--out", tmp_path, "--filter", *cases)
    assert "5 of gpurt's 5 cases gave right answers" in report


def test_a_compiled_model_asks_for_no_newer_driver(python, tmp_path):
    from tests.support.packages import write_model

    write_model(tmp_path / "m.onnx", 1)
    assert "cuda=12000" in on_an_old_driver(python, "-m", "gpurt", "compile", tmp_path / "m.onnx")
    report = on_an_old_driver(python, "-m", "gpurt", "run", tmp_path / "m_ctx.onnx", "--provider", "cuda")
    assert "CUDAExecutionProvider" in report
