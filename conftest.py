"""Markers and provider fixtures, for `tests/` and `bench/`.

CUDA tests run on the real GPU where there is one, and otherwise on the emulated one.
"""

import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests import emulator

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MARKERS = {
    "models": "downloads or builds a real model; needs the `oracles` extra",
    "oracles": "compares with PyTorch, transformers, Triton or CuTe; needs the `oracles` extra",
    "sweep": "a long sweep",
    "sample": "one of the marked tests that CI runs",
    "emulated": "reads the emulator's counts or plants a fault, so it is left out on a real GPU",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored
    # Kernels stay compiled from one run to the next, but not in the user's own cache.
    cache = config.cache.mkdir("gpurt") if hasattr(config, "cache") else Path(tempfile.mkdtemp())
    os.environ.setdefault("GPURT_CACHE_DIR", str(cache))
    os.environ.setdefault("GPURT_TUNING", "0")  # tests name the kernels that they expect, on a real GPU too
    if not emulator.real_gpu_present():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it hid the real GPUs, and would hide these too
        emulator.install(gpus=2)


def pytest_collection_modifyitems(config, items):
    if not emulator.installed():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("emulated")])
        items[:] = [item for item in items if not item.get_closest_marker("emulated")]


def pytest_terminal_summary(terminalreporter):
    """Prints the counts that tests and benchmarks give to `record_property`."""
    reports = [report for report in terminalreporter.getreports("passed") if report.user_properties]
    if reports:
        terminalreporter.section("figures")
    for report in reports:
        figures = ", ".join(f"{name} {round(value, 3):,}" for name, value in report.user_properties)
        terminalreporter.line(f"{report.head_line}: {figures}")


@pytest.fixture
def record_property(record_property):
    """xdist cannot send numpy's numbers between its processes."""
    return lambda name, value: record_property(name, np.asarray(value).item())


@pytest.fixture(params=[CPU, CUDA], ids=["cpu", "cuda"])
def provider(request):
    return request.param


@pytest.fixture
def device(provider):
    """The provider's own memory, as `OrtValue` and `IOBinding` name it."""
    return "cuda" if provider == CUDA else "cpu"


@pytest.fixture(autouse=True)
def _no_unclaimed_faults():
    yield
    assert emulator.take_faults() == []
