"""Whether CUDA works on a GPU, and if not, why and what cures it."""

import functools
import importlib
import os
from dataclasses import dataclass

from gpurt.backends.cuda import architectures
from gpurt.backends.cuda.driver import forks, hardware
from gpurt.backends.cuda.driver.hardware import VISIBLE_DEVICES, Gpu
from gpurt.ep.devices import OrtDeviceEpIncompatibilityReason as Reason

_OLDEST_ARCHITECTURE = 75  # CUDA 13 dropped the GPUs before Turing
_INSTALL_DRIVER = "install NVIDIA's driver 580 or later (on Ubuntu, `sudo apt install nvidia-driver-580`)"


@dataclass(frozen=True)
class Problem:
    cause: str
    cure: str
    reason: Reason  # NONE if the user hid the GPU, and so needs no warning

    def __str__(self) -> str:
        return f"{self.cause}. Cure: {self.cure}"


@functools.cache
def problem_with(gpu: Gpu) -> Problem | None:
    """The problem to cure first: no driver helps a GPU that is too old, and no library helps a bad driver."""
    return _hidden(gpu) or _too_old(gpu) or _unseen(gpu) or _missing_library() or _too_new(gpu)


def _hidden(gpu: Gpu) -> Problem | None:
    visible = os.environ.get(VISIBLE_DEVICES)
    if visible is None or gpu.ordinal is not None:
        return None
    # Otherwise the variable is to blame only if CUDA works: a broken CUDA sees no GPU, whatever it says.
    hides_all = not visible.strip() or visible.startswith("-")
    if not hides_all and (_driver_problem() or _missing_cupy()):
        return None
    cause = f"{VISIBLE_DEVICES}={visible!r} hides the {gpu.name}"
    return Problem(cause, f"run `unset {VISIBLE_DEVICES}`", Reason.NONE)


def _too_old(gpu: Gpu) -> Problem | None:
    if gpu.architecture is None or gpu.architecture >= _OLDEST_ARCHITECTURE:
        return None
    return Problem(
        f"The {gpu.name} is sm_{gpu.architecture}, and gpurt needs sm_{_OLDEST_ARCHITECTURE} or later",
        f"use a newer GPU, and hide this one with `export {VISIBLE_DEVICES}={_newer_devices()}`",
        Reason.DEVICE_INCOMPATIBLE,
    )


def _newer_devices() -> str:
    """The value of CUDA_VISIBLE_DEVICES that keeps only the GPUs that are new enough."""
    visible = os.environ.get(VISIBLE_DEVICES)
    return ",".join(
        visible.split(",")[gpu.ordinal].strip() if visible else str(gpu.ordinal)
        for gpu in hardware.gpus()
        if gpu.ordinal is not None and (gpu.architecture or 0) >= _OLDEST_ARCHITECTURE
    )


def _unseen(gpu: Gpu) -> Problem | None:
    if gpu.ordinal is not None:
        return None
    passed_over = Problem(
        f"The driver does not offer the {gpu.name} at {gpu.pci_bus_id} to CUDA",
        "find the reason with `nvidia-smi` and `sudo dmesg | grep NVRM`",
        Reason.DRIVER_INCOMPATIBLE,
    )
    return _driver_problem() or _missing_cupy() or passed_over


def _driver_problem() -> Problem | None:
    cuda, nvml = hardware.cuda_report(), hardware.nvml_report()
    if cuda.gpus:
        return None
    # CUDA has the last word, since a compatibility package can make it newer than the driver.
    version = nvml.cuda_version if _missing_cupy() else cuda.cuda_version
    if 0 < version < (needed := architectures.installed_cuda()):
        versions = map(architectures.dotted_version, (version, needed))
        cause = "The NVIDIA driver supports CUDA {}, and gpurt needs {}".format(*versions)
        keeping_it = f"run `pip uninstall cupy-cuda13x` and {_install('cuda12')}; or " * (version >= 12000)
        return Problem(cause, keeping_it + _INSTALL_DRIVER, Reason.DRIVER_INCOMPATIBLE)
    if cuda.failure and cuda.failure.startswith("cudaErrorInitializationError"):
        cause = f"CUDA does not start ({cuda.failure}), as in a process forked from one that had started it"
        return Problem(cause, forks.CURE, Reason.DRIVER_INCOMPATIBLE)
    if failure := cuda.failure or nvml.failure:
        cure = "load it with `sudo modprobe nvidia_uvm`, or after an upgrade restart with `sudo reboot`"
        return Problem(f"The NVIDIA driver does not start ({failure})", cure, Reason.DRIVER_INCOMPATIBLE)
    if not version:
        cure = f"{_INSTALL_DRIVER}; a container needs the host's, so start it with `docker run --gpus all`"
        return Problem("No NVIDIA driver was found", cure, Reason.DRIVER_INCOMPATIBLE)
    return None


@functools.cache
def _missing_cupy() -> Problem | None:
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        return _missing("CuPy cannot be imported", error)
    return None


def missing_compiler() -> Problem | None:
    try:
        from gpurt.backends.cuda.driver import compiler

        compiler.load_library()
    except (ImportError, OSError, RuntimeError) as error:
        return _missing("NVRTC, the kernel compiler, cannot be loaded", error)
    try:
        compiler.header_folder()
    except (OSError, RuntimeError) as error:
        return _missing("CUDA's headers are missing", error)
    return None


@functools.cache
def _missing_library() -> Problem | None:
    if problem := missing_compiler():
        return problem
    try:
        from gpurt.backends.cuda.driver import cublaslt

        cublaslt.library()
    except (ImportError, OSError, RuntimeError) as error:
        return _missing("cuBLASLt cannot be loaded", error)
    return None


def _too_new(gpu: Gpu) -> Problem | None:
    from gpurt.backends.cuda.driver import compiler

    architecture = gpu.architecture or 0
    if architectures.is_known_to_nvrtc(architecture) or architecture in compiler.supported_architectures():
        return None
    upgrade = 'run `pip install --upgrade "cuda-toolkit[nvrtc,cudart,cublas]<14"`'
    return Problem(
        f"The installed NVRTC cannot compile for the {gpu.name} (sm_{gpu.architecture})",
        upgrade if _extra() == "cuda" else f"run `pip uninstall cupy-cuda12x` and {_install('cuda')}",
        Reason.DEVICE_INCOMPATIBLE,
    )


def _missing(cause: str, error: Exception) -> Problem:
    # CuPy frames its message in lines of equals signs.
    lines = (line.strip() for line in str(error).splitlines() if line.strip("= "))
    return Problem(
        f"{cause} ({next(lines, type(error).__name__)})",
        f"run {_install(_extra())}",
        Reason.MISSING_DEPENDENCY,
    )


def _extra() -> str:
    return "cuda12" if architectures.installed_cuda() == 12000 else "cuda"


def _install(extra: str) -> str:
    return f'`pip install ".[{extra}]"` in gpurt\'s checkout'
