"""Peak memory to load and run a 2 GB float32 model. Python itself counts."""

import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import pytest

from bench.peak_memory import ARCHITECTURE
from gpurt.llm.writer import write_seeded_model
from gpurt.llm.writer.onnx_file import DATA_FILE


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest would keep its own for several runs
        path = write_seeded_model(name, ARCHITECTURE, "float32")
        onnx.save(onnx.load(path), Path(name, "single-file.onnx"))
        path.rename(Path(name, "external-weights.onnx"))
        yield Path(name)


@pytest.mark.parametrize("storage", ["external-weights", "single-file"])
def test_peak_memory(request, record_property, runtime, folder, storage):
    command = [sys.executable, "-m", "bench.peak_memory", runtime.__name__, folder / f"{storage}.onnx"]
    peak = int(
        subprocess.run(command, cwd=request.config.rootpath, stdout=subprocess.PIPE, check=True).stdout
    )
    weights = (folder / DATA_FILE).stat().st_size
    assert peak > weights, "a peak below the weights cannot have counted them"
    record_property("peak MB", peak / 1e6)
    record_property("times the weights", peak / weights)
