"""Diagnoses whether CUDA works on a GPU, and if not, why and how to fix it."""

import functools
import importlib
import os
from dataclasses import dataclass

from gpurt.backends.cuda import architectures
from gpurt.backends.cuda.driver import forks, hardware
from gpurt.backends.cuda.driver.hardware import VISIBLE_DEVICES, Gpu
from gpurt.ep.devices import OrtDeviceEpIncompatibilityReason as Reason
from gpurt.extras import install_command

_OLDEST_ARCHITECTURE = 75  # CUDA 13 dropped the GPUs before Turing
_INSTALL_DRIVER = "install NVIDIA's driver 580 or later (on Ubuntu, `sudo apt install nvidia-driver-580`)"


@dataclass(frozen=True)
class CudaProblem:
    """A reason why a GPU cannot be used, with its fix."""

    cause: str
    cure: str
    reason: Reason  # NONE if the user hid the GPU, and so needs no warning

    def __str__(self) -> str:
        return f"{self.cause}. Cure: {self.cure}"


@functools.cache
def problem_with(gpu: Gpu) -> CudaProblem | None:
    """Returns the first problem to fix, or None. An old GPU comes before the driver, then libraries."""
    of_hardware = _hidden_by_user(gpu) or _gpu_too_old(gpu) or _unseen_by_cuda(gpu)
    return of_hardware or _missing_library() or _gpu_too_new_for_nvrtc(gpu)


def _hidden_by_user(gpu: Gpu) -> CudaProblem | None:
    visible = os.environ.get(VISIBLE_DEVICES)
    if visible is None or gpu.ordinal is not None:
        return None
    # Otherwise the variable is to blame only if CUDA works: a broken CUDA sees no GPU, whatever it says.
    hides_all = not visible.strip() or visible.startswith("-")
    if not hides_all and (_driver_problem() or _missing_cupy()):
        return None
    cause = f"{VISIBLE_DEVICES}={visible!r} hides the {gpu.name}"
    return CudaProblem(cause, f"run `unset {VISIBLE_DEVICES}`", Reason.NONE)


def _gpu_too_old(gpu: Gpu) -> CudaProblem | None:
    if gpu.architecture is None or gpu.architecture >= _OLDEST_ARCHITECTURE:
        return None
    return CudaProblem(
        f"The {gpu.name} is sm_{gpu.architecture}, and gpurt needs sm_{_OLDEST_ARCHITECTURE} or later",
        f"use a newer GPU, and hide this one with `export {VISIBLE_DEVICES}={_newer_devices()}`",
        Reason.DEVICE_INCOMPATIBLE,
    )


def _newer_devices() -> str:
    """Returns a value for CUDA_VISIBLE_DEVICES that keeps only the GPUs that are new enough."""
    visible = os.environ.get(VISIBLE_DEVICES)
    return ",".join(
        visible.split(",")[gpu.ordinal].strip() if visible else str(gpu.ordinal)
        for gpu in hardware.gpus()
        if gpu.ordinal is not None and (gpu.architecture or 0) >= _OLDEST_ARCHITECTURE
    )


def _unseen_by_cuda(gpu: Gpu) -> CudaProblem | None:
    """Returns why CUDA does not list a GPU that is in the machine, or None if it does."""
    if gpu.ordinal is not None:
        return None
    passed_over = CudaProblem(
        f"The driver does not offer the {gpu.name} at {gpu.pci_bus_id} to CUDA",
        "find the reason with `nvidia-smi` and `sudo dmesg | grep NVRM`",
        Reason.DRIVER_INCOMPATIBLE,
    )
    return _driver_problem() or _missing_cupy() or passed_over


def _driver_problem() -> CudaProblem | None:
    cuda, nvml = hardware.cuda_report(), hardware.nvml_report()
    if cuda.gpus:
        return None
    # CUDA has the last word, since a compatibility package can make it newer than the driver.
    version = nvml.cuda_version if _missing_cupy() else cuda.cuda_version
    if 0 < version < (needed := architectures.installed_cuda()):
        versions = map(architectures.dotted_version, (version, needed))
        cause = "The NVIDIA driver supports CUDA {}, and gpurt needs {}".format(*versions)
        switch = f"run `pip uninstall cupy-cuda13x` and {install_command('cuda12')}; or "
        cure = switch + _INSTALL_DRIVER if version >= 12000 else _INSTALL_DRIVER
        return CudaProblem(cause, cure, Reason.DRIVER_INCOMPATIBLE)
    if cuda.failure and cuda.failure.startswith("cudaErrorInitializationError"):
        cause = f"CUDA does not start ({cuda.failure}), as in a process forked from one that had started it"
        return CudaProblem(cause, forks.CURE, Reason.DRIVER_INCOMPATIBLE)
    if failure := cuda.failure or nvml.failure:
        cure = "load it with `sudo modprobe nvidia_uvm`, or after an upgrade restart with `sudo reboot`"
        return CudaProblem(f"The NVIDIA driver does not start ({failure})", cure, Reason.DRIVER_INCOMPATIBLE)
    if not version:
        cure = f"{_INSTALL_DRIVER}; a container needs the host's, so start it with `docker run --gpus all`"
        return CudaProblem("No NVIDIA driver was found", cure, Reason.DRIVER_INCOMPATIBLE)
    return None


@functools.cache
def _missing_cupy() -> CudaProblem | None:
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        return _missing_dependency("CuPy cannot be imported", error)
    return None


def missing_compiler() -> CudaProblem | None:
    """Returns the problem if NVRTC or CUDA's headers cannot be loaded."""
    try:
        from gpurt.backends.cuda.driver import compiler

        compiler.load_library()
    except (ImportError, OSError, RuntimeError) as error:
        return _missing_dependency("NVRTC, the kernel compiler, cannot be loaded", error)
    try:
        compiler.header_folder()
    except (OSError, RuntimeError) as error:
        return _missing_dependency("CUDA's headers are missing", error)
    return None


@functools.cache
def _missing_library() -> CudaProblem | None:
    """Returns the problem if NVRTC, CUDA's headers or cuBLASLt cannot be loaded."""
    if problem := missing_compiler():
        return problem
    try:
        from gpurt.backends.cuda.driver import cublaslt

        cublaslt.library()
    except (ImportError, OSError, RuntimeError) as error:
        return _missing_dependency("cuBLASLt cannot be loaded", error)
    return None


def _gpu_too_new_for_nvrtc(gpu: Gpu) -> CudaProblem | None:
    from gpurt.backends.cuda.driver import compiler

    architecture = gpu.architecture or 0
    if architectures.is_known_to_nvrtc(architecture) or architecture in compiler.supported_architectures():
        return None
    cause = f"The installed NVRTC cannot compile for the {gpu.name} (sm_{gpu.architecture})"
    upgrade = 'run `pip install --upgrade "cuda-toolkit[nvrtc,cudart,cublas]<14"`'
    switch = f"run `pip uninstall cupy-cuda12x` and {install_command('cuda')}"
    return CudaProblem(cause, upgrade if _installed_extra() == "cuda" else switch, Reason.DEVICE_INCOMPATIBLE)


def _missing_dependency(cause: str, error: Exception) -> CudaProblem:
    # CuPy frames its message in lines of equals signs.
    lines = (line.strip() for line in str(error).splitlines() if line.strip("= "))
    detail, cure = next(lines, type(error).__name__), f"run {install_command(_installed_extra())}"
    return CudaProblem(f"{cause} ({detail})", cure, Reason.MISSING_DEPENDENCY)


def _installed_extra() -> str:
    return "cuda12" if architectures.installed_cuda() == 12000 else "cuda"
