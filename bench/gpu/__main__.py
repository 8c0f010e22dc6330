"""Checks gpurt's answers on a GPU, then times it beside PyTorch and onnxruntime-gpu."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import signal
import sys
import tempfile
import time
from pathlib import Path

import gpurt
from bench.gpu.cases import PRECOMPILING, REFERENCE, all_cases
from bench.gpu.harness import Case, run_cases
from bench.gpu.report import COPY, Report, one_line
from bench.gpu.sizes import FULL, TINY
from tests import emulator

_DEADLINE_SECONDS = 510  # leaves half a minute of the nine to start up and to delete the models
_EMULATED_SECONDS = 3600  # there, time goes by the host's load and is only a guard against hangs
_MOST_WORKERS = 16
_PACKAGES = ("cupy-cuda12x", "cupy-cuda13x", "numpy", "onnx", "onnxruntime", "onnxruntime-gpu", "torch")
_NO_GPU = """No NVIDIA GPU is visible. To run the same cases at tiny sizes on the emulated one:

    python -m tests.emulator -m bench.gpu --out DIR"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="gets report.json, report.md and report.svg")
    add(
        "--filter",
        nargs="+",
        default=[""],
        metavar="TEXT",
        help='run the cases whose "NAME RUNTIME" contains any of these; copy bandwidth is always measured',
    )
    add("--deadline", type=float, metavar="SECONDS", help=f"default: {_DEADLINE_SECONDS} on a real GPU")
    return parser.parse_args()


def installed_versions() -> dict[str, str]:
    versions = {"gpurt": gpurt.__version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def run(cases: list[Case], report: Report, deadline: float, at_once: int) -> None:
    with contextlib.closing(run_cases(cases, deadline, at_once)) as results:
        for result in results:
            if result.runtime not in (REFERENCE, PRECOMPILING) or result.status != "ok":
                report.add(result)
                print(one_line(result), flush=True)


def main() -> int | str:
    arguments = parse_arguments()
    is_emulated = emulator.installed()
    if not (is_emulated or emulator.real_gpu_present()):
        return _NO_GPU
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the clean-up runs
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the workers, which would otherwise crowd each other out
    versions = installed_versions()
    with tempfile.TemporaryDirectory(prefix="gpurt-bench-") as scratch:
        sizes, peers = (TINY, {}) if is_emulated else (FULL, versions)
        cases = all_cases(sizes, Path(scratch), peers)
        wanted = [case for case in cases if any(text in str(case) for text in arguments.filter)]
        if not wanted:
            return "No case matches the filter. These are the cases:\n" + "\n".join(map(str, cases))
        chosen = [case for case in cases if case in wanted or case.name == COPY]
        report = Report(arguments.out, {"GPU": "emulated" if is_emulated else "real", **versions})
        seconds = _EMULATED_SECONDS if is_emulated else _DEADLINE_SECONDS
        deadline = time.monotonic() + (seconds if arguments.deadline is None else arguments.deadline)
        if is_emulated:
            chosen = [dataclasses.replace(case, timeout=seconds) for case in chosen]
        run(
            [case for case in chosen if not case.exclusive],
            report,
            deadline,
            min(os.cpu_count() or 1, _MOST_WORKERS),
        )
        run([case for case in chosen if case.exclusive], report, deadline, at_once=1)
    report.plot()
    print(f"\n{report.summary()}", *map(one_line, report.failures), sep="\n")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
