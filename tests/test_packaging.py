"""A wheel and a git URL each install, and run outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.sweep, pytest.mark.sample]

ROOT = Path(__file__).parent.parent
PROGRAM = """
import gpurt, onnx.parser
text = '<ir_version: 10, opset_import: ["": 21]> g (float x) => (float y) { y = Neg(x) }'
session = gpurt.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
print(gpurt.__file__, session.get_providers()[0], session.run(None, {"x": 2.0})[0])
"""


def run(*command, **keywords):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **keywords).stdout


def test_a_git_url_installs_with_no_cupy_and_runs_on_numpy(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(python, "-m", "pip", "install", "--quiet", f"git+{ROOT.as_uri()}")
    location, provider, result = run(python, "-c", PROGRAM, cwd=tmp_path).split()
    assert Path(location).is_relative_to(tmp_path / "env")
    assert (provider, result) == ("CPUExecutionProvider", "-2.0")
    generate = subprocess.run(
        [tmp_path / "env/bin/gpurt", "generate", "a", "b"], capture_output=True, text=True
    )
    assert generate.returncode != 0 and "[llm]" in generate.stderr


def test_a_wheel_carries_its_kernels(tmp_path):
    pip = (sys.executable, "-m", "pip", "--quiet")
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    site = tmp_path / "site"
    run(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    assert not (site / "kernels").exists()

    (site / "tests").symlink_to(ROOT / "tests")  # for the emulator
    (site / "program.py").write_text(PROGRAM)
    environment = os.environ | {"GPURT_CACHE_DIR": str(tmp_path / "cache")}
    output = run(sys.executable, "-m", "tests.emulator", "program.py", cwd=site, env=environment)
    assert output.split() == [str(site / "gpurt/__init__.py"), "CUDAExecutionProvider", "-2.0"]
