"""Fixtures that time gpurt against onnxruntime."""

import functools
import gc
import os
import time

import numpy as np
import pytest

import gpurt
from bench.decoding import open_session
from bench.turns import SECONDS_TO_PARK, begin_turn, time_turn
from tests.support import import_onnxruntime

_BLAS_SETTINGS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_TURNS = 31

collect_ignore = ["tests"]  # `pytest bench` runs only benchmarks, and plain `pytest` only these tests of them


def pytest_terminal_summary(terminalreporter):
    has_benchmarks = any(
        each.nodeid.startswith("bench/test_") for each in terminalreporter.getreports("passed")
    )
    if has_benchmarks and (settings := [name for name in _BLAS_SETTINGS if name in os.environ]):
        terminalreporter.line(f"Unset {' and '.join(settings)} to time numpy's own choice of kernels.")


@pytest.fixture(params=["gpurt", "onnxruntime"])
def runtime(request):
    """Each runtime's module in turn, once the threads of the last benchmark are asleep or gone."""
    gc.collect()
    time.sleep(SECONDS_TO_PARK)
    return gpurt if request.param == "gpurt" else import_onnxruntime()


@pytest.fixture
def runtimes():
    return gpurt, import_onnxruntime()


@pytest.fixture
def compare(benchmark, record_property):
    """Benchmarks `run` in turns with `baseline`, and returns its last result.

    It fails if the ratio of their times exceeds `limit` in three quarters of the turns.
    """

    def compare(run, baseline, *, warm_up=2, name="onnxruntime", limit=None):
        baseline_times = []

        def before_each_round():
            baseline_times.append(time_turn(baseline, warm_up))
            begin_turn(run, warm_up)

        result = benchmark.pedantic(run, setup=before_each_round, rounds=_TURNS)
        if benchmark.enabled:
            times = np.array(benchmark.stats["data"])
            del baseline_times[len(times) :]  # profiling adds a round
            low, ratio, high = np.percentile(times / baseline_times, [25, 50, 75])
            figures = {"ms": 1000 * np.median(times), f"{name} ms": 1000 * np.median(baseline_times)}
            figures |= {"ratio": ratio, "lower quartile": low, "upper quartile": high}
            benchmark.extra_info.update(figures)
            for figure in figures.items():
                record_property(*figure)
            assert limit is None or low <= limit, f"{ratio:.2f} times the time of {name}, over {limit}"
        return result

    return compare


@pytest.fixture
def compare_runs(compare, runtimes):
    """Benchmarks a model's `run()` on the CPU in turns with onnxruntime's. Returns gpurt's last outputs."""

    def compare_runs(path, feeds, warm_up, limit=None):
        sessions = (open_session(runtime, path, "cpu") for runtime in runtimes)
        runs = (functools.partial(each.run, None, feeds) for each in sessions)
        return compare(*runs, warm_up=warm_up, limit=limit)

    return compare_runs
