import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.emulator.accounting import TOTALS


@pytest.fixture
def run(request, tmp_path):
    def run(*arguments, emulated=True):
        emulator = ["-m", "tests.emulator"] * emulated
        command = [sys.executable, *emulator, "-m", "bench.gpu", "--out", tmp_path, *arguments]
        environment = os.environ | ({} if emulated else {"CUDA_VISIBLE_DEVICES": ""})
        return subprocess.run(
            command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True
        )

    return run


def results_in(folder):
    return json.loads((folder / "report.json").read_text())["results"]


def test_without_a_gpu_it_names_the_emulator(run):
    process = run(emulated=False)
    assert process.returncode == 1
    assert "python -m tests.emulator -m bench.gpu" in process.stderr


def test_a_filter_that_matches_nothing_lists_the_cases(run):
    process = run("--filter", "nothing")
    assert process.returncode == 1
    assert "decode/llama-int4 gpurt" in process.stderr


def test_checks_that_did_not_run_are_a_failure(run, tmp_path):
    assert run("--filter", "encoder-float16", "--deadline", "0").returncode == 1
    outcomes = [(result["name"], result["status"]) for result in results_in(tmp_path)]
    assert outcomes == [("check/encoder-float16", "not run"), ("copy", "not run")]


@pytest.mark.sweep
@pytest.mark.sample
def test_on_the_emulator_every_case_passes_with_counts_and_no_times(run, tmp_path):
    temporary = Path(tempfile.gettempdir())
    earlier = set(temporary.glob("gpurt-bench-*"))
    process = run()
    assert set(temporary.glob("gpurt-bench-*")) <= earlier
    assert process.returncode == 0, process.stdout + process.stderr
    figures = {result["name"]: result["figures"] for result in results_in(tmp_path)}
    groups = {name.partition("/")[0] for name in figures}
    assert groups == {"check", "copy", "attention", "prompt", "decode", "generate", "network", "gemm"}
    assert figures["decode/llama-float16"]["graph_launches"] == 1
    assert all(figures[name]["wgmma_instructions"] for name in ("attention/prefill-260", "prompt/llama-int4"))
    for text in (process.stdout, (tmp_path / "report.md").read_text("utf-8")):
        assert "kernel_launches" in text
    reported = {figure for case in figures.values() for figure in case}
    assert reported <= {*TOTALS, "error", "cases", "tokens", "GPU"}
