"""Without an extra, whatever needs it says how to install it."""

import re
import subprocess
import sys

import pytest

from tests.support import parse_model


@pytest.mark.parametrize(
    ("extra", "absent"), [("llm", "huggingface_hub"), ("ray", "pyarrow"), ("serve", "starlette")]
)
def test_an_import_names_the_extra(extra, absent):
    script = f"import sys; sys.modules[{absent!r}] = None; import gpurt.{extra}"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert re.search(rf'{absent}.*pip install "\.\[{extra}\]"', said.splitlines()[-1])


def test_a_job_without_ray_names_the_extra(monkeypatch):
    from gpurt.ray.cluster import connected

    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[ray\]"'), connected(None):
        pass


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize(
    "words", ["compile m.onnx", "compile m.onnx --arch sm_89", "run m.onnx --provider cuda"]
)
def test_a_command_that_needs_cuda_names_the_extra(tmp_path, words):
    (tmp_path / "m.onnx").write_bytes(parse_model("g (float[2] x) => (y) { y = Neg(x) }").SerializeToString())
    script = (
        "import sys; from tests import emulator; emulator.install()\n"
        "sys.modules.update(cupy=None, cuda=None)\n"
        "import os; os.chdir(sys.argv[1]); from gpurt.cli import main; main(sys.argv[2:])"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path, *words.split()], capture_output=True, text=True
    )
    assert 'pip install ".[cuda]"' in done.stderr.splitlines()[-1]
