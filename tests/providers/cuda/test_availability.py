"""What a user is told where CUDA does not work. `tests/cli/test_doctor.py` plays the whole machines."""

import dataclasses
import sys

import pytest

from gpurt.backends.cuda.driver import availability, compiler, cublaslt, hardware
from gpurt.backends.cuda.driver.hardware import DriverReport, Gpu

SEEN = Gpu("H100", "0000:1a:00.0", 0x2330, 90, 80 << 30, ordinal=0)
UNSEEN = dataclasses.replace(SEEN, pci_bus_id="0000:1b:00.0", ordinal=None)
DRIVER, DEVICE, DEPENDENCY = 1, 2, 4


@pytest.fixture
def diagnose(monkeypatch):
    """Finds a GPU's problem afresh, given what CUDA and NVML report. `cuda=None` is a missing CuPy."""

    def forget():
        for cached in (availability.problem_with, availability._missing_cupy, availability._missing_library):
            cached.cache_clear()

    def diagnose(gpu, cuda=DriverReport((SEEN,), 13000), nvml=DriverReport(), visible=None):  # noqa: B008
        with monkeypatch.context() as patch:
            patch.setattr(hardware, "cuda_report", lambda: cuda or DriverReport())
            patch.setattr(hardware, "nvml_report", lambda: nvml)
            patch.setattr(hardware, "gpus", lambda: cuda.gpus)
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            if visible is not None:
                patch.setenv("CUDA_VISIBLE_DEVICES", visible)
            if cuda is None:
                patch.setitem(sys.modules, "cupy", None)
            forget()
            return availability.problem_with(gpu)

    yield diagnose
    forget()


def test_a_working_gpu_has_no_problem(diagnose):
    assert diagnose(SEEN) is None


def test_a_compatibility_package_makes_up_for_an_old_driver(diagnose):
    assert diagnose(SEEN, nvml=DriverReport(cuda_version=12020)) is None


@pytest.mark.parametrize(
    ("module", "function", "cause"),
    [
        (compiler, "load_library", "NVRTC, the kernel compiler, cannot be loaded"),
        (compiler, "header_folder", "CUDA's headers are missing"),
        (cublaslt, "library", "cuBLASLt cannot be loaded"),
    ],
)
def test_each_missing_library_is_named(diagnose, monkeypatch, module, function, cause):
    def fail():
        raise RuntimeError("\n=====\nnot found\nlooked everywhere")

    monkeypatch.setattr(module, function, fail)
    problem = diagnose(SEEN)
    assert str(problem) == f'{cause} (not found). Cure: run `pip install ".[cuda]"` in gpurt\'s checkout'
    assert problem.reason == DEPENDENCY


@pytest.mark.parametrize(
    ("cuda", "nvml", "cause", "reason"),
    [
        (None, DriverReport(cuda_version=13000), "CuPy cannot be imported", DEPENDENCY),
        (None, DriverReport(cuda_version=12040), "supports CUDA 12.4", DRIVER),
        (None, DriverReport(failure="Driver Not Loaded"), "does not start (Driver Not Loaded)", DRIVER),
        (None, DriverReport(), "No NVIDIA driver", DRIVER),
        (DriverReport(), DriverReport(cuda_version=13000), "No NVIDIA driver", DRIVER),
        (
            DriverReport(cuda_version=13000),
            DriverReport(failure="Driver Not Loaded"),
            "does not start",
            DRIVER,
        ),
    ],
)
@pytest.mark.parametrize("visible", [None, "0"])
def test_cuda_visible_devices_is_not_blamed_for_another_problem(diagnose, cuda, nvml, cause, reason, visible):
    problem = diagnose(UNSEEN, cuda, nvml, visible)
    assert cause in problem.cause
    assert problem.reason == reason


@pytest.mark.parametrize(
    ("cuda", "visible"),
    [(DriverReport((SEEN,), 13000), "0"), (DriverReport(cuda_version=13000), "9"), (None, ""), (None, "-1")],
)
def test_hiding_a_gpu_is_deliberate_whatever_else_ails_it(diagnose, cuda, visible):
    problem = diagnose(dataclasses.replace(UNSEEN, architecture=61), cuda, visible=visible)
    assert problem.reason == 0
    assert "unset CUDA_VISIBLE_DEVICES" in problem.cure


def test_a_gpu_that_a_working_driver_passes_over(diagnose):
    problem = diagnose(UNSEEN)
    assert (problem.cause, problem.reason) == (
        "The driver does not offer the H100 at 0000:1b:00.0 to CUDA",
        DRIVER,
    )


@pytest.mark.parametrize(("visible", "kept"), [(None, "0"), ("3,2", "3")])
def test_the_cure_for_an_old_gpu_keeps_the_others(diagnose, visible, kept):
    old = dataclasses.replace(UNSEEN, architecture=70, ordinal=1)
    problem = diagnose(old, DriverReport((SEEN, old), 13000), visible=visible)
    assert problem.reason == DEVICE
    assert f"`export CUDA_VISIBLE_DEVICES={kept}`" in problem.cure


def test_a_gpu_that_is_newer_than_nvrtc(diagnose):
    problem = diagnose(dataclasses.replace(SEEN, architecture=200))
    assert (problem.cause, problem.reason) == (
        "The installed NVRTC cannot compile for the H100 (sm_200)",
        DEVICE,
    )
    assert "pip install --upgrade" in problem.cure
